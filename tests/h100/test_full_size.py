"""The real nets' layers and the largest arrays: each pass is one lean kernel, and is right.

LLVM specializes index arithmetic to the size of the grid, so small arrays do not run this code.
A few thread blocks run here, on a batch that repeats a few images.
"""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from benchmarks.layers import LAYERS, POOL_LAYERS
from tests import oracle
from tests.gpu import checks
from tests.gpu.calls import H100
from tests.h100.absent_gpu import compile_for
from tests.h100.execution import run_blocks
from tests.h100.programs import compile_lrn, only_kernel, value_and_pullback

IMAGES = 3
ACROSS = [layer for layer in LAYERS if not layer.within]
BATCHES = (1, 32, 33, 256)
DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def images(shape, dtype):
    return oracle.random((IMAGES, *shape[1:]), dtype)


def largest_batch(*image):
    """Close to the 2**31 elements that a kernel takes, so that offsets in bytes pass 2**32."""
    return ((2**31 - 2**20) // math.prod(image), *image)


def run_a_few_blocks(kernel, operands, *, between=3):
    """The first and the last thread block, and some between them."""
    others = np.random.default_rng(0).integers(kernel.blocks, size=between).tolist()
    results = run_blocks(kernel, operands, sorted({0, *others, kernel.blocks - 1}))
    for written, result in zip(results, kernel.types[len(operands) :], strict=True):
        assert written.indices[0] == 0
        assert written.indices[-1] == result.size - 1
    return results


def at(written, values):
    """The elements of a batch of repeated `values` that stand where `written` does."""
    return np.take(values, written.indices % values.size)


def assert_close(written, expected):
    oracle.assert_close(written.values, at(written, expected))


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
    return kernel


@pytest.mark.parametrize("name", checks.LRN_PASSES)
@pytest.mark.parametrize("last", [True, False], ids=["last", "first"])
@pytest.mark.parametrize("layer", ACROSS, ids=lambda layer: layer.name)
def test_lrn_in_real_nets(layer, last, name):
    # Over its four kernels, each layer meets every batch size and dtype in each layout.
    turn = ACROSS.index(layer) + checks.LRN_PASSES.index(name)
    shape = layer.shape(BATCHES[turn % 4], last)
    kernel = check_lrn(name, shape, DTYPES[turn % 3], **layer.kwargs(last))
    assert kernel.registers <= 128
    if last:  # narrower accesses to a thread's run would queue on shared memory's banks
        assert re.search(r"ld\.shared\.(v4\.[bf]32|v2\.b64)", kernel.ptx)
        assert not re.search(r"st\.shared\.(?!v4\.[bf]32|v2\.b64)", kernel.ptx)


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
    forward = only_kernel(compile_for("H100", functools.partial(f, return_norm=True), batch))
    backward = only_kernel(compile_for("H100", lambda x, g: jax.vjp(f, x)[1](g), batch, batch))
    x = images(shape, dtype)
    g = checks.cotangent(x)
    results = [*run_a_few_blocks(forward, [x]), *run_a_few_blocks(backward, [x, g])]
    for written, expected in zip(results, oracle.l2_all(x, g, axis=axis), strict=True):
        assert_close(written, expected)


def compile_pool(shape, dtype, bias, **kwargs):
    """The forward kernel and the backward kernel."""

    def f(x, bias):
        return lrnjax.local_response_norm_pool(x, bias=bias, implementation="pallas", **kwargs)

    x = jax.ShapeDtypeStruct(shape, dtype)
    program = compile_for("H100", value_and_pullback(f), jax.eval_shape(f, x, bias), x, bias)
    assert program.steps[:2] == ["mosaic_gpu"] * 2
    assert len(program.steps) <= 4  # the others add up the bias's gradient
    assert not any(kernel.spills for kernel in program.kernels)
    return program.kernels


def check_pool(shape, dtype, **kwargs):
    channels = shape[-1]
    x, bias = images(shape, dtype), checks.random_bias(channels)
    kwargs |= checks.STRONG | {"bias": bias}
    forward, backward = compile_pool(shape, dtype, **kwargs)
    residuals = checks.xla_residuals(checks.describe_pool(x, **kwargs), x, H100)
    winner, *pooled = map(np.asarray, residuals)
    clear = oracle.has_clear_winner(1e-5, x, **kwargs)
    g = np.where(clear, oracle.random(clear.shape), 0).astype(dtype)
    y, dx, _ = oracle.lrn_pool_all(x, g, **kwargs)

    actual_y, actual_winner, *actual_pooled = run_a_few_blocks(forward, [x, bias], between=1)
    assert_close(actual_y, y)
    assert (actual_winner.values == at(actual_winner, winner))[at(actual_winner, clear)].all()
    for written, expected in zip(actual_pooled, pooled, strict=True):
        assert_close(written, expected)

    operands = [g, winner, *(pooled or [x, bias])]
    actual_dx, sums = run_a_few_blocks(backward, operands, between=1)
    assert_close(actual_dx, dx)
    actual_dbias = np.bincount(sums.indices % channels, sums.values)
    dbias = np.bincount(actual_dx.indices % channels, at(actual_dx, dx))
    oracle.assert_close(np.float32(actual_dbias), dbias)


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
