"""L2's kernel, compiled and emulated, against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax._ops.l2 import xla
from tests import oracle
from tests.gpu.calls import describe
from tests.ptx.checks import check_l2, cotangent, run_l2


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        # The last thread block has spare threads in each of these.
        ((169, 256), 1, jnp.float32),
        ((75, 96), 1, jnp.bfloat16),
        ((147, 96), 1, jnp.float16),
        ((2, 96, 169), 1, jnp.float32),
        ((2, 64, 196), 1, jnp.bfloat16),
        ((2, 8, 8, 72), (1, 2), jnp.float16),
        # The channels do not divide among the threads.
        ((5, 1000), 1, jnp.float32),
        ((300, 3), 1, jnp.float32),
        ((2, 1000, 25), 1, jnp.bfloat16),
        # The most channels.
        ((3, 8192), 1, jnp.bfloat16),
    ],
)
def test_against_the_oracle(run, shape, axis, dtype):
    check_l2(run, oracle.random(shape, dtype), axis=axis)


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes(run, seed):
    rng = np.random.default_rng(seed)
    outer, channels, pixels = rng.integers(1, (3, 200, 90)).tolist()
    shape = (outer, channels, pixels) if seed % 2 else (pixels, channels)
    x = oracle.random(shape, rng.choice(["float32", "bfloat16"]))
    check_l2(run, x, axis=1)


@pytest.mark.parametrize("epsilon", [0.0, 1e-12])
def test_every_magnitude_keeps_its_digits(run, epsilon):
    magnitudes = np.float32([1e-35, 1e-25, 1e-14, 1e-10, 1, 1e13, 1e25, 1e32])[:, None]
    x = oracle.random((8, 16)) * magnitudes
    g = cotangent(x)
    results = run_l2(run, x, g, epsilon=epsilon)
    for actual, expected in zip(results, oracle.l2_all(x, g, epsilon=epsilon), strict=True):
        for row in range(len(x)):
            oracle.assert_close(actual[row], expected[row])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_zeros_nan_and_inf_are_as_in_xla(run, dtype):
    x = oracle.random((16, 8), dtype)
    x[0] = 0
    x[1, 2] = np.nan
    x[2, 3] = np.inf
    x[3] = 6e4
    g = cotangent(x)

    @functools.partial(jax.jit, static_argnames="target")
    def with_xla(op, x, g, target):
        y, residuals = xla.forward(op, x, save=True, target=target)
        _, dx = xla.backward(op, x, residuals, g, wrt=frozenset(), target=target)
        return y, *residuals, dx

    op = describe(lrnjax.l2_normalize, x)
    expected = with_xla(op, np.float32(x), np.float32(g), run.target)
    for actual, value in zip(run_l2(run, x, g), expected, strict=True):
        rounded = np.asarray(value).astype(actual.dtype)
        np.testing.assert_allclose(actual, rounded, rtol=2e-3 if dtype == jnp.float16 else 1e-4)
