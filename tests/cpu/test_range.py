"""The CPU kernels over the whole range of their types.

`vmap` takes many magnitudes and constants through one program, and gives each its own gradients.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.cpu import wide_oracle
from tests.cpu.support import gradients, on_each_isa, statistic_of
from tests.cpu.wide_oracle import assert_right

pytestmark = pytest.mark.usefixtures("on_cpu", "x64")
FLOAT64 = ["float64"] if wide_oracle.COVERS_FLOAT64 else []

# The least and the largest of x, and of g, as powers of ten for float32.
MAGNITUDES = [
    *[((p - 1, p), (-1, 0)) for p in (-36, -27, -19, -11, -6, 1, 7, 10, 15, 19.5, 28, 38.4)],
    ((-37, 38.4), (-1, 0)),
    ((-37, 9), (-1, 0)),
    ((-22, -17), (-1, 0)),
    ((-37, 38.4), (-37, 38.4)),
    ((-37, 9), (-37, 38.4)),
    ((-9, 9), (-37, -25)),
    ((-9, 9), (25, 38.4)),
]
# alpha, beta and k
CONSTANTS = [
    (2e-5, 0.75, 1),
    (1, 0.75, 0),
    (0.2, 0.5, 0),
    (3, 0.3, 1e-20),
    (1, 1, 0),
    (1, 2.5, 1e-3),
    (0.5, -0.6, 0),
    (0, 0.75, 2),
    (1, 0, 0),
    (1e-30, 0.6, 0),
    (1e25, 0.75, 1e30),
]


def sample(shape, dtype, decades, seed):
    """Either sign, sizes spread evenly over the decades, and zeros as after a ReLU."""
    rng = np.random.default_rng(seed)
    stretch = 8 if dtype == "float64" else 1
    sizes = 10 ** (stretch * rng.uniform(*decades, shape))
    return (rng.choice([-1, 0, 0, 1], shape) * sizes).astype(jnp.dtype(dtype))


def samples(shape, g_shape, dtype, copies=1):
    """x and g, with a leading axis over `MAGNITUDES`."""
    cases = list(enumerate(MAGNITUDES * copies))
    return (
        np.stack([sample(shape, dtype, of_x, 2 * i) for i, (of_x, _) in cases]),
        np.stack([sample(g_shape, dtype, of_g, 2 * i + 1) for i, (_, of_g) in cases]),
    )


def lrn_inputs(shape, g_shape, dtype):
    """The arguments by name, and g, for all `MAGNITUDES` with all `CONSTANTS`."""
    x, g = samples(shape, g_shape, dtype, len(CONSTANTS))
    columns = np.repeat(CONSTANTS, len(MAGNITUDES), 0).T.astype(statistic_of(dtype))
    return {"x": x} | dict(zip(("alpha", "beta", "k"), columns, strict=True)), g


def check(step, inputs, g, expect):
    """`step` gives dicts of results by name, and `expect(g, **inputs)` what the oracle has."""
    cases = [{name: v[i] for name, v in inputs.items()} for i in range(len(g))]
    expected = [expect(cotangent, **case) for cotangent, case in zip(g, cases, strict=True)]
    # A power multiplies the scale's rounding error by beta.
    slack = np.maximum(1, abs(inputs["beta"])) if "k" in inputs else np.ones(len(g))
    for isa, [results] in on_each_isa(jax.vmap(step), (inputs, g)):
        for name, actual in itertools.chain(*map(dict.items, results)):
            pair = [np.stack([case[name][i] for case in expected]) for i in (0, 1)]
            shape = (-1,) + (1,) * (actual.ndim - 1)
            assert_right(actual, pair, f"{name} on {isa}", slack.reshape(shape))


@pytest.mark.parametrize(
    ("shape", "size", "axes", "dtype"),
    [
        pytest.param((6, 13), 5, (1,), "float32", id="float32"),
        pytest.param((5, 6, 3), 3, (0, 1), "bfloat16", id="bfloat16"),
        *[pytest.param((9, 5), 4, (0,), dtype, id=dtype) for dtype in FLOAT64],
    ],
)
def test_lrn(shape, size, axes, dtype):
    lrn = functools.partial(
        lrnjax.local_response_norm, size=size, axis=axes, reduction="sum", implementation="native"
    )

    def step(inputs, g):
        y, scale = lrn(**inputs, return_scale=True)
        return (
            {"y": y, "scale": scale},
            gradients(lrn, inputs, g, ["x"]),
            gradients(functools.partial(lrn, cache_scale=False), inputs, g, inputs),
        )

    def expect(g, x, **constants):
        return wide_oracle.lrn(x, g, np.ones((size,) * len(axes)), **constants, axes=axes)

    check(step, *lrn_inputs(shape, shape, dtype), expect)


@pytest.mark.parametrize(
    ("weights", "axes"), [([2, 0, 1e-6, 0.5], (1,)), ([[1, 0.2], [0, 3], [1e3, 1]], (0, 1))]
)
def test_weights(weights, axes):
    inputs, g = lrn_inputs((5, 11), (5, 11), "float32")
    inputs["weights"] = np.multiply.outer(inputs.pop("alpha"), np.float32(weights))
    divisive = functools.partial(lrnjax.divisive_norm, axis=axes, implementation="native")

    def step(inputs, g):
        return {"y": divisive(**inputs)}, gradients(divisive, inputs, g, inputs)

    check(step, inputs, g, lambda g, **case: wide_oracle.lrn(g=g, alpha=1, axes=axes, **case))


@pytest.mark.parametrize(
    ("pool_first", "dtype"),
    [(False, "float32"), (True, "float32"), *[(False, dtype) for dtype in FLOAT64]],
)
def test_the_fused_lrn_pool(pool_first, dtype):
    pool = functools.partial(
        lrnjax.local_response_norm_pool,
        size=4,
        reduction="sum",
        window_shape=(2,),
        strides=(2,),
        pool_first=pool_first,
        implementation="native",
    )
    inputs, g = lrn_inputs((5, 9), (5, 9), dtype)
    # Each window holds a pixel and its negative. If their results round to a tie, the first wins.
    pixels = abs(inputs["x"])
    inputs["x"] = np.stack([pixels, -pixels], 2).reshape(-1, 10, 9)

    def step(inputs, g):
        return (
            {"y": pool(**inputs)},
            gradients(pool, inputs, g, ["x"]),
            gradients(pool, inputs, g, inputs),
        )

    def expect(g, x, **constants):
        results = wide_oracle.lrn(x[::2], g, np.ones(4), **constants, axes=(1,))
        return results | {"x": [np.stack([v, 0 * v], 1).reshape(10, 9) for v in results["x"]]}

    check(step, inputs, g, expect)


@pytest.mark.parametrize(
    ("axis", "epsilon", "dtype"),
    [
        (1, 1e-12, "float32"),
        (0, 1e-36, "float32"),
        (0, 1e20, "bfloat16"),
        *[(1, 1e-200, dtype) for dtype in FLOAT64],
    ],
)
def test_l2(axis, epsilon, dtype):
    l2 = functools.partial(lrnjax.l2_normalize, axis=axis, epsilon=epsilon, implementation="native")

    def step(inputs, g):
        y, norm = l2(**inputs, return_norm=True)
        return {"y": y, "norm": norm}, gradients(l2, inputs, g, ["x"])

    x, g = samples((7, 9), (7, 9), dtype, copies=3)
    check(step, {"x": x}, g, lambda g, x: wide_oracle.l2(x, g, axis, epsilon))


@pytest.mark.parametrize(
    ("axis", "epsilon", "masked", "dtype"),
    [
        (2, 1e-6, False, "float32"),
        (1, 0.0, True, "float32"),
        (2, 0.0, False, "bfloat16"),
        *[(2, 0.0, True, dtype) for dtype in FLOAT64],
    ],
)
def test_grn(axis, epsilon, masked, dtype):
    mask = np.expand_dims(np.arange(9) % 5 > 0, (0, axis)) if masked else None
    grn = functools.partial(
        lrnjax.global_response_norm,
        mask=mask,
        axis=axis,
        spatial_axes=(3 - axis,),
        epsilon=epsilon,
        implementation="native",
    )

    def step(inputs, g):
        return {"y": grn(**inputs)}, gradients(grn, inputs, g, inputs)

    x, g = samples((1, 9, 9), (1, 9, 9), dtype, copies=3)
    # In the first copy the sizes differ between channels, but not within one.
    first = x[: len(MAGNITUDES)]
    first[:] = first.take([0], 4 - axis) * np.sign(first)
    gamma = oracle.random((len(x), 9), statistic_of(dtype))
    inputs = {"x": x, "gamma": gamma, "beta": 0 * gamma}

    def expect(g, x, gamma, beta):
        results = wide_oracle.grn(x, g, gamma, beta, mask, axis, epsilon)
        # The one limit: with ordinary norms the kernel returns Σ g x, which a huge g overflows.
        info = jnp.finfo(gamma.dtype)
        if results["norm"][0].max() <= 2.0 ** (info.maxexp // 4):
            overflows = abs(results["sum_gx"][0]) > info.max
            results["gamma"] = np.where(overflows, results["sum_gx"], results["gamma"])
        return results

    check(step, inputs, g, expect)
