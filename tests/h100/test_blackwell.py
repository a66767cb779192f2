"""Each kernel, compiled for Blackwell and emulated. Each architecture needs its own process."""

import concurrent.futures
import multiprocessing
import re

import jax.numpy as jnp
import pytest

from tests import oracle
from tests.gpu.checks import check_l2, check_lrn, check_pool, random_bias
from tests.h100.execution import Emulated
from tests.h100.programs import compile_lrn


def check_every_kernel(gpu, architecture):
    run = Emulated(gpu)
    check_lrn(run, oracle.random((169, 96), jnp.float32))
    check_lrn(run, oracle.random((169, 96), jnp.bfloat16), ["recomputing"], beta=0.6, k=0.0)
    check_lrn(run, oracle.random((1, 16, 1225), jnp.bfloat16), ["saving", "cached"], axis=1)
    check_lrn(run, oracle.random((2, 32, 169), jnp.float16), ["saving", "recomputing"], axis=1)
    check_l2(run, oracle.random((75, 96), jnp.bfloat16))
    check_l2(run, oracle.random((2, 96, 169), jnp.float32), axis=1)
    for dtype, pool_first in [(jnp.float32, False), (jnp.float16, True)]:
        x = oracle.random((1, 7, 35, 96), dtype)
        check_pool(run, x, bias=random_bias(96), relu=True, pool_first=pool_first)
    for kernel in run.kernels:
        assert re.search(r"\.target (\w+)", kernel.ptx)[1] == architecture
        assert not kernel.spills
    assert compile_lrn("forward", (32, 55, 55, 96), "float32", gpu).steps == ["fusion"]


@pytest.mark.parametrize(
    ("gpu", "architecture"), [("B200", "sm_100a"), ("GeForce RTX 5090", "sm_120a")]
)
def test_named_kernels_are_right_and_none_takes_xla(gpu, architecture):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(check_every_kernel, gpu, architecture).result()
