"""The real nets' layers and the largest arrays: each pass is one lean kernel, and is right.

LLVM specializes index arithmetic to the size of the grid, so small arrays do not run this code.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from benchmarks.counts.absent_gpu import compile_for
from benchmarks.layers import LAYERS, POOL_LAYERS
from tests import oracle
from tests.ptx import checks
from tests.ptx.full_size import assert_close, check_pool_in_part, images, run_a_few_blocks
from tests.ptx.programs import compile_lrn, only_kernel

ACROSS = [layer for layer in LAYERS if not layer.within]
BATCHES = (1, 32, 33, 256)
DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def largest_batch(*image):
    """Close to the 2**31 elements that a kernel takes, so that offsets in bytes pass 2**32."""
    return ((2**31 - 2**20) // math.prod(image), *image)


def check_lrn(name, shape, dtype, **kwargs):
    kwargs |= checks.STRONG
    kernel = only_kernel(compile_lrn(name, shape, dtype, **kwargs))
    x = images(shape, dtype)
    g = checks.cotangent(x)
    y, scale, dx = oracle.lrn_all(x, g, **kwargs)
    operands, results = {
        "forward": ([x], [y]),
        "saving": ([x], [y, scale]),
        "cached": ([x, g, np.float32(scale)], [dx]),
        "recomputing": ([x, g], [dx]),
    }[name]
    for written, expected in zip(run_a_few_blocks(kernel, operands), results, strict=True):
        assert_close(written, expected)


@pytest.mark.parametrize("last", [True, False], ids=["last", "first"])
@pytest.mark.parametrize("layer", ACROSS, ids=lambda layer: layer.name)
def test_lrn_in_real_nets(layer, last):
    # In each layout, every pass meets several layers, batch sizes and dtypes.
    turn = ACROSS.index(layer)
    name, shape = checks.LRN_PASSES[turn % 4], layer.shape(BATCHES[(turn + turn // 4) % 4], last)
    check_lrn(name, shape, DTYPES[turn % 3], **layer.kwargs(last))


@pytest.mark.parametrize(
    ("name", "image", "axis", "dtype"),
    [
        ("saving", (13, 13, 96), 3, jnp.float32),
        ("recomputing", (16, 55, 55), 1, jnp.float32),
        ("cached", (32, 13, 13), 1, jnp.bfloat16),
    ],
)
def test_lrn_on_the_largest_arrays(name, image, axis, dtype):
    check_lrn(name, largest_batch(*image), dtype, axis=axis)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((256, 55, 55, 96), -1, jnp.bfloat16),
        ((33, 197, 768), -1, jnp.float32),
        ((1000, 8192), -1, jnp.float16),
        ((256, 96, 55, 55), 1, jnp.float32),
        ((32, 512, 38, 38), 1, jnp.bfloat16),
        ((33, 256, 13, 13), 1, jnp.float16),
        (largest_batch(13, 13, 96), -1, jnp.float32),
        (largest_batch(96, 13, 13), 1, jnp.float32),
    ],
)
def test_l2(shape, axis, dtype):
    f = functools.partial(lrnjax.l2_normalize, axis=axis, implementation="pallas")
    batch = jax.ShapeDtypeStruct(shape, dtype)
    forward = only_kernel(compile_for("A100", functools.partial(f, return_norm=True), batch))
    backward = only_kernel(compile_for("A100", lambda x, g: jax.vjp(f, x)[1](g), batch, batch))
    x = images(shape, dtype)
    g = checks.cotangent(x)
    results = [*run_a_few_blocks(forward, [x]), *run_a_few_blocks(backward, [x, g])]
    for written, expected in zip(results, oracle.l2_all(x, g, axis=axis), strict=True):
        assert_close(written, expected)


def check_pool(shape, dtype, **kwargs):
    check_pool_in_part("A100", shape, dtype, **kwargs | checks.STRONG)


@pytest.mark.parametrize("layer", POOL_LAYERS, ids=lambda layer: layer.name)
def test_the_fused_lrn_pool_in_real_nets(layer):
    check_pool(layer.shape(256, True), DTYPES[POOL_LAYERS.index(layer) % 3], **layer.kwargs(True))


@pytest.mark.parametrize(
    ("shape", "kwargs"),
    [
        ((128, 32, 32, 64), {"window_shape": (2, 2), "size": 4, "beta": 0.6}),
        ((128, 32, 32, 64), {"padding": "SAME", "size": 9}),
        (largest_batch(27, 27, 96), {"relu": True}),
        (largest_batch(27, 27, 96), {"relu": True, "pool_first": True}),
    ],
)
def test_the_fused_lrn_pool_on_other_geometries_and_the_largest_arrays(shape, kwargs):
    check_pool(shape, jnp.float32, **kwargs)
