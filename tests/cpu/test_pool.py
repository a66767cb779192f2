"""The block's CPU kernels: each instruction set, layout, tiling and geometry."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.cpu.test_kernels import isa, on_cpu  # noqa: F401

pytestmark = pytest.mark.usefixtures("needs_native")
block = functools.partial(lrnjax.local_response_norm_pool, implementation="native")


def step(**kwargs):
    """y from a plain call, then y, dx and dbias from a training step."""

    def run(x, bias, g):
        y, vjp = jax.vjp(lambda x, bias: block(x, bias=bias, **kwargs), x, bias)
        return block(x, bias=bias, **kwargs), y, *vjp(g)

    return jax.jit(run)


def check(x, use_bias=True, **kwargs):
    kwargs = {"alpha": 3.0, "relu": True, "axis": -1} | kwargs
    wide = np.float64 if x.dtype == np.float64 else np.float32
    bias = oracle.random((x.shape[kwargs["axis"]],), wide, seed=1) if use_bias else None
    g = oracle.random(jax.eval_shape(functools.partial(block, **kwargs), x).shape, x.dtype, seed=2)
    plain, y, dx, dbias = step(**kwargs)(x, bias, g)
    expected = oracle.lrn_pool_all(x, g, bias=bias, **kwargs)
    np.testing.assert_array_equal(np.asarray(plain, wide), np.asarray(y, wide))
    oracle.assert_close(y, expected[0])
    oracle.assert_close(dx, expected[1])
    if use_bias:
        oracle.assert_close(dbias, expected[2])


ONE_AXIS = {"window_shape": (4,), "strides": (3,), "padding": "SAME"}
CASES = {
    "AlexNet": ((3, 19, 21, 96), {}),
    "one image, split among threads": ((1, 30, 29, 81), {"ceil_mode": True}),
    "rows too long for the cache": ((1, 4, 300, 230), {"padding": "SAME", "size": 2}),
    "a pixel larger than a chunk": ((2, 4, 5, 801), {"size": 8, "before": 1}),
    "a window of several packs": ((2, 5, 5, 210), {"size": 151}),
    "several pixels in a vector": ((40, 9, 70, 3), {"window_shape": (2, 2), "relu": False}),
    "inputs in no window": ((2, 14, 13, 17), {"window_shape": (2, 1), "strides": (5, 3)}),
    "inputs in many windows": (
        (7, 6, 33),
        {"window_shape": (5, 4), "strides": (1, 1), "beta": 0.4},
    ),
    "winners above 255": ((2, 19, 20, 6), {"window_shape": (17, 18), "padding": ((9, 3), (0, 8))}),
    "one pooled axis": ((1, 1500, 50), ONE_AXIS | {"use_bias": False}),
}


@pytest.mark.parametrize("pool_first", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_every_tiling(isa, name, pool_first):  # noqa: F811
    shape, kwargs = CASES[name]
    x = oracle.random(shape)
    axis = -1 - len(kwargs.get("window_shape", (3, 3)))
    check(x, pool_first=pool_first, **kwargs)
    check(np.moveaxis(x, -1, axis), axis=axis, pool_first=pool_first, **kwargs)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float64])
def test_every_dtype(isa, x64, dtype):  # noqa: F811
    x = oracle.random((2, 23, 10, 21), dtype)
    check(x)
    check(x, axis=1, pool_first=True)


@pytest.mark.parametrize("pool_first", [False, True])
def test_the_first_maximum_or_nan_wins_and_padding_never(isa, pool_first):  # noqa: F811
    values = [-np.inf, -np.inf, -1, -0.0, 0, 2, 2, np.nan] if pool_first else [-1, -0.0, 0, 2, 2]
    x = np.random.default_rng(0).choice(np.float32(values), (3, 6, 7, 70))
    x[0], x[1, 2, 3:5] = values[0], np.nan
    kwargs = {"size": 1, "alpha": 0, "padding": ((2, 1), (1, 2)), "pool_first": pool_first}
    g = oracle.random((3, 4, 4, 70))
    _, y, dx, _ = step(**kwargs)(x, None, g)
    expected, source = oracle.max_pool(x, 1, (3, 3), (2, 2), kwargs["padding"], False)
    np.testing.assert_allclose(y, expected, rtol=1e-6)
    won = np.isin(np.arange(x.size), source).reshape(x.shape)
    np.testing.assert_array_equal(dx != 0, won if pool_first else won | np.isnan(x))


def test_each_group_has_its_own_parameters():
    x, bias = oracle.random((3, 2, 40, 30, 20)), oracle.random((3, 20), seed=1)
    alpha, g = np.float32([1, 2, 5]), oracle.random((3, 2, 19, 14, 20), seed=2)
    _, *actual = jax.jit(jax.vmap(lambda a, *args: step(alpha=a)(*args)))(alpha, x, bias, g)
    for i in range(3):
        expected = oracle.lrn_pool_all(x[i], g[i], bias=bias[i], alpha=alpha[i])
        for a, e in zip(actual, expected, strict=True):
            oracle.assert_close(a[i], e)


def test_every_run_gives_the_same_bits():
    x, bias = oracle.random((9, 40, 40, 64)), oracle.random((64,), seed=1)
    g, run = oracle.random((9, 19, 19, 64), seed=2), step(alpha=3.0, relu=True)
    assert len({b"".join(np.asarray(v).tobytes() for v in run(x, bias, g)) for _ in range(20)}) == 1


@pytest.mark.parametrize(("axis", "pool_first"), [(-1, False), (-1, True), (1, False)])
def test_temporaries_are_the_residuals_alone(axis, pool_first):
    x, bias = jax.ShapeDtypeStruct((8, 32, 32, 32), "float32"), jnp.ones(32)
    f = functools.partial(block, axis=axis, relu=True, pool_first=pool_first)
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
        block(jnp.ones((4, 4, 4, 4)), **kwargs)
