"""The fused LRN-pool's kernels against the oracle, on the GPU itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from benchmarks.layers import POOL_LAYERS
from tests import oracle

DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def on_a_grid(shape, dtype, seed=0):
    """Multiples of 1/64: their sums are exact, so float32 and float64 see the same ties."""
    return (np.round(oracle.random(shape, seed=seed) * 64) / 64).astype(dtype)


def check(x, *, first=0, **kwargs):
    """Runs on `x[first:]`, which the compiled program slices for itself."""
    kwargs |= {"alpha": 2.0}
    bias = on_a_grid(x.shape[-1:], np.float32, seed=2)

    def fused(x, bias):
        return lrnjax.local_response_norm_pool(x, bias=bias, implementation="pallas", **kwargs)

    def both_ways(x, bias, g):
        y, pull = jax.vjp(fused, x[first:], bias)
        return y, *pull(g)

    g = oracle.random(jax.eval_shape(fused, x[first:], bias).shape, x.dtype, seed=1)
    if not kwargs.get("pool_first"):
        clear = oracle.has_clear_winner(1e-5, x[first:], bias=bias, **kwargs)
        assert clear.mean() > 0.9
        g = np.where(clear, g, np.zeros_like(g))
    expected = oracle.lrn_pool_all(x[first:], g, bias=bias, **kwargs)
    for actual, value in zip(jax.jit(both_ways)(x, bias, g), expected, strict=True):
        oracle.assert_close(actual, value)
    oracle.assert_close(jax.jit(fused)(x[first:], bias), expected[0])  # saves nothing


@pytest.mark.parametrize("index", range(len(POOL_LAYERS)))
def test_real_layers(index):
    layer = POOL_LAYERS[index]
    check(on_a_grid(layer.shape(2, True), DTYPES[index % 3]), **layer.kwargs(True))


def test_a_slice_that_starts_off_a_256_byte_boundary():
    check(on_a_grid((3, 55, 55, 96), jnp.float32), first=1, relu=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "kwargs"),
    [
        ((3, 32, 32, 64), jnp.bfloat16, {"padding": "SAME", "relu": True}),
        ((2, 21, 37, 80), jnp.float32, {"window_shape": (2, 2), "size": 4, "beta": 0.6}),
        ((2, 9, 70, 13), jnp.float16, {"strides": (1, 1), "padding": ((2, 1), (2, 2)), "size": 3}),
        ((1, 9, 5, 1024), jnp.float32, {"window_shape": (1, 2), "strides": (2, 3), "size": 9}),
    ],
)
def test_other_geometries(shape, dtype, kwargs):
    check(on_a_grid(shape, dtype), **kwargs)


def test_ties_nan_and_infinite_values_beside_padding():
    x = np.round(oracle.random((2, 9, 11, 32)))
    x[0, :2, :2, 5] = -np.inf
    x[0, 4, 3:5, 0] = x[1, 3, 4, 31] = np.nan
    check(x, size=3, padding=((1, 1), (1, 1)), pool_first=True)
