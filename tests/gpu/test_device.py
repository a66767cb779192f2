"""The LRN and L2 kernels against the oracle, on the GPU itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lrnjax
from benchmarks.layers import LAYERS
from tests import oracle

DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
both_layouts = pytest.mark.parametrize("last", [True, False], ids=["last", "first"])


def both_ways(f, x, g, **kwargs):
    y, pull = jax.vjp(functools.partial(f, implementation="pallas", **kwargs), x)
    return y, *pull(g)


def check_lrn(x, **kwargs):
    g = oracle.random(x.shape, x.dtype, seed=1)
    y, _, dx = oracle.lrn_all(x, g, **kwargs)
    run = functools.partial(both_ways, lrnjax.local_response_norm, **kwargs)
    results = jax.jit(lambda x, g: [run(x, g, cache_scale=c) for c in (True, False)])(x, g)
    for actual_y, actual_dx in results:
        oracle.assert_close(actual_y, y)
        oracle.assert_close(actual_dx, dx)


@both_layouts
@pytest.mark.parametrize("index", [i for i, layer in enumerate(LAYERS) if not layer.within])
def test_real_layers(index, last):
    layer = LAYERS[index]
    x = oracle.random(layer.shape(3, last), DTYPES[index % 3])
    check_lrn(x, **layer.kwargs(last) | {"alpha": 2.0})


@pytest.mark.parametrize(
    ("shape", "magnitude", "kwargs"),
    [
        ((1, 3), 1, {"size": 2}),
        ((2, 5, 3), 1, {"size": 4}),
        ((4, 24, 33), 1, {"size": 12, "before": 10}),
        ((65, 40), 1e18, {"size": 11}),
        ((2, 16, 131), 1e-15, {"size": 3, "k": 0.0, "beta": 0.6}),
        ((65, 40), 1e25, {"beta": 0.5}),
        ((2, 16, 131), 1e-25, {"k": 0.0, "beta": 0.5}),
        ((65, 16), 1e8, {"size": 3, "beta": 2.0}),
    ],
)
def test_awkward_shapes_and_magnitudes(shape, magnitude, kwargs):
    check_lrn(oracle.random(shape) * np.float32(magnitude), alpha=2.0, axis=1, **kwargs)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((3, 55, 55, 96), 3, jnp.bfloat16),
        ((3, 197, 768), 2, jnp.float32),
        ((5, 8192), 1, jnp.float16),
        ((3, 5), 1, jnp.float32),
        ((3, 96, 55, 55), 1, jnp.float32),
        ((3, 512, 38, 38), 1, jnp.bfloat16),
        ((3, 256, 13, 13), 1, jnp.float16),
    ],
)
def test_l2(shape, axis, dtype):
    x, g = oracle.random(shape, dtype), oracle.random(shape, dtype, seed=1)
    if dtype != jnp.float16:  # squares that overflow, and that underflow
        x[0], x[1] = x[0].astype(float) * 1e25, x[1].astype(float) * 1e-25

    @jax.jit
    def run(x, g):
        options = {"axis": axis, "epsilon": 0.0}
        y, dx = both_ways(lrnjax.l2_normalize, x, g, **options)
        _, norm = lrnjax.l2_normalize(x, return_norm=True, implementation="pallas", **options)
        return y, norm, dx

    expected = oracle.l2_all(x, g, axis=axis, epsilon=0.0)
    for actual, wanted in zip(jax.device_get(run(x, g)), expected, strict=True):
        for image in range(len(x)):
            oracle.assert_close(actual[image], wanted[image])


@pytest.mark.parametrize(
    ("function", "reference"),
    [(lrnjax.local_response_norm, oracle.lrn_all), (lrnjax.l2_normalize, oracle.l2_all)],
    ids=["lrn", "l2"],
)
def test_sliced_operands_and_results(function, reference):
    """One image is 128 bytes more than a multiple of 256, which Mosaic's runtime needs."""
    x, g = (oracle.random((4, 15, 15, 96), seed=seed) for seed in (0, 1))

    @jax.jit
    def run(x, g):
        def step(i, ys):
            y = function(lax.dynamic_slice_in_dim(x, i, 1), implementation="pallas")
            return lax.dynamic_update_slice_in_dim(ys, y, i, 0)

        return *both_ways(function, x[1:], g[1:]), lax.fori_loop(0, len(x), step, jnp.zeros_like(x))

    y, _, dx = reference(x, g)
    for actual, expected in zip(run(x, g), (y[1:], dx[1:], y), strict=True):
        oracle.assert_close(actual, expected)


@pytest.mark.parametrize(
    "function", ["local_response_norm", "local_response_norm_pool", "l2_normalize"]
)
def test_each_kernel_passes_its_check_and_is_the_default(function):
    choice = lrnjax.choose_implementation(jnp.ones((8, 27, 27, 96)), function=function)
    assert choice.name == "pallas", choice.reason
