"""The block's kernels against the oracle, on the GPU itself. Skipped without one that runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from benchmarks.layers import POOL_LAYERS
from lrnjax._core.jax_compat import device_target
from lrnjax._gpu import devices
from tests import oracle

DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


@pytest.fixture(autouse=True)
def needs_gpu():
    target = device_target(jax.devices()[0])
    if reason := devices.refusal(jax.ShapeDtypeStruct((1,), "float32"), target):
        pytest.skip(reason)


def on_a_grid(shape, dtype, seed=0):
    """Multiples of 1/64: their sums are exact, so float32 and float64 see the same ties."""
    return (np.round(oracle.random(shape, seed=seed) * 64) / 64).astype(dtype)


def without_near_ties(g, x, bias, kwargs):
    """`g`, but 0 for a window whose winner depends on how LRN is rounded."""
    geometry = ("window_shape", "strides", "padding", "ceil_mode")
    pooling = {name: v for name, v in kwargs.items() if name in geometry}
    normalizing = {name: v for name, v in kwargs.items() if name not in geometry}
    v = oracle.lrn_pool(x, bias=bias, window_shape=(1, 1), strides=(1, 1), **normalizing)
    ramp = 1e-6 * np.arange(v.shape[1] * v.shape[2]).reshape(*v.shape[1:3], 1)
    # Tilted either way, a window gives the same mean only if the same pixel wins both times.
    up, down, level = (
        oracle.lrn_pool(v + tilt * ramp * np.abs(v), 1, alpha=0.0, **pooling) for tilt in (1, -1, 0)
    )
    return np.where(np.abs(up + down - 2 * level) > 1e-12, np.zeros_like(g), g)


def check(x, *, first=0, **kwargs):
    """Runs on `x[first:]`, which the compiled program slices for itself."""
    kwargs |= {"alpha": 2.0}
    bias = on_a_grid(x.shape[-1:], np.float32, seed=2)

    def block(x, bias):
        return lrnjax.local_response_norm_pool(x, bias=bias, implementation="pallas", **kwargs)

    def both_ways(x, bias, g):
        y, pull = jax.vjp(block, x[first:], bias)
        return y, *pull(g)

    g = oracle.random(jax.eval_shape(block, x[first:], bias).shape, x.dtype, seed=1)
    if not kwargs.get("pool_first"):
        g = without_near_ties(g, x[first:], bias, kwargs)
        assert (g != 0).mean() > 0.9
    expected = oracle.lrn_pool_all(x[first:], g, bias=bias, **kwargs)
    for actual, value in zip(jax.jit(both_ways)(x, bias, g), expected, strict=True):
        oracle.assert_close(actual, value)
    oracle.assert_close(jax.jit(block)(x[first:], bias), expected[0])  # saves nothing


@pytest.mark.parametrize("index", range(len(POOL_LAYERS)))
def test_real_blocks(index):
    block = POOL_LAYERS[index]
    check(on_a_grid(block.shape(2, True), DTYPES[index % 3]), **block.kwargs(True))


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
