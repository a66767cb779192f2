"""Every kernel compiles for Blackwell. Each architecture needs a process of its own."""

import concurrent.futures
import functools
import multiprocessing
import re

import jax
import pytest

import lrnjax
from tests.h100.absent_gpu import compile_for

CALLS = [
    (lrnjax.local_response_norm, (32, 55, 55, 96), -1, "float32"),
    (lrnjax.local_response_norm, (32, 96, 55, 55), 1, "bfloat16"),
    (lrnjax.local_response_norm, (32, 256, 13, 13), 1, "float16"),
    (lrnjax.local_response_norm_pool, (32, 55, 55, 96), -1, "float32"),
    (lrnjax.l2_normalize, (32, 55, 55, 96), -1, "bfloat16"),
    (lrnjax.l2_normalize, (32, 96, 55, 55), 1, "float32"),
]


def both_ways(norm, x, g):
    y, pull = jax.vjp(norm, x)
    return y, pull(g)


def compile_all(gpu):
    """The programs that name `pallas`, and one that names nothing."""
    named = []
    for function, shape, axis, dtype in CALLS:
        norm = functools.partial(function, axis=axis, implementation="pallas")
        x = jax.ShapeDtypeStruct(shape, dtype)
        g = jax.eval_shape(norm, x)
        named.append(compile_for(gpu, functools.partial(both_ways, norm), x, g))
    x = jax.ShapeDtypeStruct((32, 55, 55, 96), "float32")
    return named, compile_for(gpu, lrnjax.local_response_norm, x)


@pytest.mark.parametrize(("gpu", "target"), [("B200", "sm_100a"), ("GeForce RTX 5090", "sm_120a")])
def test_named_kernels_compile_and_none_takes_xla(gpu, target):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        named, default = process.submit(compile_all, gpu).result()
    for program in named:
        assert program.steps == ["mosaic_gpu"] * 2
        assert re.findall(r"\.target (\w+)", program.ptx) == [target] * 2
        assert re.findall(r"(\d+) bytes spill stores", program.ptxas) == ["0"] * 2
    assert default.steps == ["fusion"]
