"""The fused LRN-pool's CPU kernels: each instruction set, layout, tiling and geometry."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.cpu.support import on_each_isa

pytestmark = pytest.mark.usefixtures("on_cpu")
lrn_pool = functools.partial(lrnjax.local_response_norm_pool, implementation="native")
EVERY_PARAMETER = ("bias", "alpha", "beta", "k")


def step(**kwargs):
    """y from a plain call, then y and the gradients of the arrays in the dict `inputs`."""

    def call(inputs):
        return lrn_pool(**inputs, **kwargs)

    def run(inputs, g):
        y, vjp = jax.vjp(call, inputs)
        return call(inputs), y, *vjp(g)

    return run


def check(x, learn=("bias",), **kwargs):
    """Checks y, and the gradients of x and of the parameters that `learn` names."""
    kwargs = {"alpha": 3.0, "beta": 0.75, "k": 1.5, "relu": True, "axis": -1} | kwargs
    wide = np.float64 if x.dtype == np.float64 else np.float32
    if "bias" in learn:
        kwargs["bias"] = oracle.random((x.shape[kwargs["axis"]],), wide, seed=1)
    # The cotangent leans, so that no parameter's gradient cancels.
    y = oracle.lrn_pool(x, **kwargs)
    g = (oracle.random(y.shape, seed=2) + 2 * np.sign(y)).astype(x.dtype)
    expected_y, expected = oracle.lrn_pool_step(x, g, **kwargs)

    inputs = {"x": x} | {name: np.asarray(kwargs.pop(name), wide) for name in learn}
    for _, [(plain, y, gradients)] in on_each_isa(step(**kwargs), (inputs, g)):
        np.testing.assert_array_equal(np.asarray(plain, wide), np.asarray(y, wide))
        oracle.assert_close(y, expected_y)
        for name in inputs:
            oracle.assert_close(gradients[name], expected[name])


ONE_AXIS = {"window_shape": (4,), "strides": (3,), "padding": "SAME"}
CASES = {
    "AlexNet": ((3, 19, 21, 96), {}),
    "one image, split among threads": ((1, 30, 29, 81), {"ceil_mode": True}),
    "rows too long for the cache": ((1, 4, 300, 230), {"padding": "SAME", "size": 2}),
    "a pixel larger than a chunk": ((2, 4, 5, 801), {"size": 8, "before": 1}),
    "a window of several packs": ((2, 5, 5, 210), {"size": 151}),
    "one window, with a huge stride": ((2, 3, 4, 5), {"strides": (2**62, 2**62)}),
    "several pixels in a vector": ((40, 9, 70, 3), {"window_shape": (2, 2), "relu": False}),
    "inputs in no window": ((2, 14, 13, 17), {"window_shape": (2, 1), "strides": (5, 3)}),
    "inputs in many windows": (
        (7, 6, 33),
        {"window_shape": (5, 4), "strides": (1, 1), "beta": 0.4},
    ),
    "one axis at a time, split among threads": (
        (1, 40, 41, 45),
        {"window_shape": (9, 7), "strides": (2, 1), "padding": ((3, 8), (6, 5))},
    ),
    "winners above 255": ((2, 19, 20, 6), {"window_shape": (17, 18), "padding": ((9, 3), (0, 8))}),
    "one pooled axis": ((1, 1500, 50), ONE_AXIS | {"learn": ("beta",)}),
    "a window larger than the input": (
        (2, 9, 11, 10),
        {"window_shape": (2000, 1001), "strides": (1, 2), "padding": "SAME"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_tiling(name):
    """Each case takes both layouts, both orders and both backward entries, paired in turn."""
    shape, kwargs = CASES[name]
    x = oracle.random(shape)
    axis = -1 - len(kwargs.get("window_shape", (3, 3)))
    turn = list(CASES).index(name)
    for channels_first in (False, True):
        pool_first = channels_first != (turn % 2 == 1)
        learn = EVERY_PARAMETER if pool_first != (turn % 4 == 3) else ("bias",)
        options = {"learn": learn, "pool_first": pool_first} | kwargs
        if channels_first:
            check(np.moveaxis(x, -1, axis), axis=axis, **options)
        else:
            check(x, **options)


@pytest.mark.parametrize(
    ("dtype", "kwargs"),
    [
        (jnp.float16, {}),
        (jnp.bfloat16, {"axis": 1, "pool_first": True, "beta": 0.625}),
        (jnp.float64, {"axis": 1}),
        (jnp.float64, {"pool_first": True, "beta": 0.625}),
    ],
)
def test_every_dtype(x64, dtype, kwargs):
    check(oracle.random((2, 23, 10, 21), dtype), EVERY_PARAMETER, **kwargs)


@pytest.mark.parametrize("pool_first", [False, True])
@pytest.mark.parametrize(("window", "stride"), [(3, 2), (5, 1)], ids=["at once", "by axes"])
def test_the_first_maximum_or_nan_wins_and_padding_never(window, stride, pool_first):
    values = [-np.inf, -np.inf, -1, -0.0, 0, 2, 2, np.nan] if pool_first else [-1, -0.0, 0, 2, 2]
    x = np.random.default_rng(0).choice(np.float32(values), (3, 6, 7, 70))
    x[0], x[1, 2, 3:5] = values[0], np.nan
    pooling = {"window_shape": (window,) * 2, "strides": (stride,) * 2, "padding": ((2, 1), (1, 2))}
    expected, source = oracle.max_pool(x, 1, *pooling.values(), False)
    kwargs = pooling | {"size": 1, "alpha": 0, "pool_first": pool_first}
    g = abs(oracle.random(expected.shape))
    won = np.isin(np.arange(x.size), source).reshape(x.shape)
    has_gradient = won if pool_first else won | np.isnan(x)
    for _, [(_, y, gradients)] in on_each_isa(step(**kwargs), ({"x": x}, g)):
        np.testing.assert_allclose(y, expected, rtol=1e-6)
        np.testing.assert_array_equal(gradients["x"] != 0, has_gradient)


@pytest.mark.parametrize("shape", [(3, 2, 40, 30, 20), (40, 1, 5, 5, 20)])
def test_each_group_has_its_own_parameters(shape):
    inputs = {
        "x": oracle.random(shape),
        "bias": oracle.random((shape[0], 20), seed=1),
        "alpha": np.linspace(1, 5, shape[0], dtype=np.float32),
    }
    g = 2 + oracle.random(jax.eval_shape(lrn_pool, inputs["x"]).shape, seed=2)
    _, y, gradients = jax.jit(jax.vmap(step()))(inputs, g)
    for i in range(shape[0]):
        expected_y, expected = oracle.lrn_pool_step(g=g[i], **{k: v[i] for k, v in inputs.items()})
        oracle.assert_close(np.asarray(y)[i], expected_y)
        for name in inputs:
            oracle.assert_close(np.asarray(gradients[name])[i], expected[name])


def test_every_run_gives_the_same_bits():
    x, bias = oracle.random((9, 40, 40, 64)), oracle.random((64,), seed=1)
    inputs = {"x": x, "bias": bias, "alpha": np.float32(3)}
    g, run = oracle.random((9, 19, 19, 64), seed=2), jax.jit(step(relu=True))
    results = [jax.tree.leaves(run(inputs, g)) for _ in range(20)]
    assert len({b"".join(np.asarray(v).tobytes() for v in result) for result in results}) == 1


@pytest.mark.parametrize(("axis", "pool_first"), [(-1, False), (-1, True), (1, False)])
def test_temporaries_are_the_residuals_alone(axis, pool_first):
    x, bias = jax.ShapeDtypeStruct((8, 32, 32, 32), "float32"), jnp.ones(32)
    f = functools.partial(lrn_pool, axis=axis, relu=True, pool_first=pool_first)
    g = jax.eval_shape(f, x)
    program = jax.jit(lambda x, bias, g: jax.vjp(lambda x, b: f(x, bias=b), x, bias)[1](g))
    used = program.lower(x, bias, g).compile().memory_analysis().temp_size_in_bytes
    assert used < g.size * (9 if pool_first else 5) + 1024  # y, a byte for each, and LRN's input


@pytest.mark.parametrize(
    ("kwargs", "reason"),
    [
        ({"window_shape": (2, 2, 2), "strides": (1, 1, 1)}, "pools over 1 or 2 axes"),
        ({"axis": 0}, "must be the last axes"),
    ],
)
def test_refusals(kwargs, reason):
    with pytest.raises(ValueError, match=reason):
        lrn_pool(jnp.ones((4, 4, 4, 4)), **kwargs)
