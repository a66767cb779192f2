"""What the compilers make of the block's kernels for an H100, with no GPU present."""

import functools
import re

import jax
import pytest

import lrnjax
from benchmarks.layers import POOL_LAYERS
from tests.h100.absent_gpu import compile_for
from tests.h100.test_compile import DTYPES, SLICED, takes_a_slice_in_place


def compile_step(shape, dtype, **kwargs):
    def block(x, bias):
        return lrnjax.local_response_norm_pool(x, bias=bias, implementation="pallas", **kwargs)

    def step(x, bias, g):
        y, pull = jax.vjp(block, x, bias)
        return y, pull(g)

    x, bias = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[-1:], "float32")
    return compile_for("H100", step, x, bias, jax.eval_shape(block, x, bias))


def assert_two_kernels_and_no_spills(program):
    assert program.steps.count("mosaic_gpu") == 2
    assert re.findall(r"(\d+) bytes spill stores", program.ptxas) == ["0"] * 2


@pytest.mark.parametrize("index", range(len(POOL_LAYERS)))
def test_every_real_block_is_one_kernel_each_way_and_a_sum(index):
    block = POOL_LAYERS[index]
    program = compile_step(block.shape(256, True), DTYPES[index % 3], **block.kwargs(True))
    assert_two_kernels_and_no_spills(program)
    assert program.steps[:2] == ["mosaic_gpu"] * 2 and len(program.steps) <= 4


@pytest.mark.parametrize(
    "kwargs", [{"window_shape": (2, 2), "size": 4, "beta": 0.6}, {"padding": "SAME", "size": 9}]
)
def test_other_geometries(kwargs):
    assert_two_kernels_and_no_spills(compile_step((128, 32, 32, 64), "float32", **kwargs))


@pytest.mark.parametrize("use", SLICED)
def test_a_kernel_never_gets_a_slice_in_place(use):
    same_shape = {"window_shape": (1, 1), "strides": (1, 1)}
    block = functools.partial(lrnjax.local_response_norm_pool, **same_shape)
    assert not takes_a_slice_in_place(use, block)
