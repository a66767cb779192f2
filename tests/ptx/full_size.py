"""Runs a few thread blocks of a full-size call, on a batch that repeats a few images."""

import jax
import numpy as np

import lrnjax
from benchmarks.counts.absent_gpu import compile_for
from tests import oracle
from tests.gpu.calls import A100
from tests.ptx import checks
from tests.ptx.execution import run_blocks
from tests.ptx.programs import value_and_pullback

IMAGES = 3


def images(shape, dtype):
    return oracle.random((IMAGES, *shape[1:]), dtype)


def run_a_few_blocks(kernel, operands, *, between=3):
    """The first and the last thread block, and some between them."""
    others = np.random.default_rng(0).integers(kernel.blocks, size=between).tolist()
    results = run_blocks(kernel, operands, sorted({0, *others, kernel.blocks - 1}))
    for written, result in zip(results, kernel.results, strict=True):
        assert written.indices[0] == 0
        assert written.indices[-1] == result.size - 1
    return results


def at(written, values):
    """The elements of a batch of repeated `values` that stand where `written` does."""
    return np.take(values, written.indices % values.size)


def assert_close(written, expected):
    oracle.assert_close(written.values, at(written, expected))


def compile_pool(gpu, shape, dtype, bias, **kwargs):
    """The forward kernel and the backward kernel."""

    def f(x, bias):
        return lrnjax.local_response_norm_pool(x, bias=bias, **kwargs)

    x = jax.ShapeDtypeStruct(shape, dtype)
    program = compile_for(gpu, value_and_pullback(f), jax.eval_shape(f, x, bias), x, bias)
    assert program.steps[:2] == ["mosaic_gpu"] * 2
    assert len(program.steps) <= 4  # the others add up the bias's gradient
    assert not any(kernel.spills for kernel in program.kernels)
    return program.kernels


def check_pool_in_part(gpu, shape, dtype, **kwargs):
    channels = shape[-1]
    x, bias = images(shape, dtype), checks.random_bias(channels)
    kwargs = kwargs | {"bias": bias}
    forward, backward = compile_pool(gpu, shape, dtype, **kwargs)
    residuals = checks.xla_residuals(checks.describe_pool(x, **kwargs), x, A100)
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
