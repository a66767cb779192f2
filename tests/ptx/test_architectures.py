"""A few cases on every architecture, each in a process of its own. Other tests use sm_80's."""

import concurrent.futures
import multiprocessing
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from benchmarks.counts import absent_gpu
from tests import oracle
from tests.ptx.checks import check_l2, check_lrn, check_pool, random_bias
from tests.ptx.execution import Emulated
from tests.ptx.full_size import check_pool_in_part

ARCHITECTURES = {
    "A100": "sm_80",
    "RTX 3090": "sm_86",
    "L4": "sm_89",
    "H100": "sm_90a",
    "B200": "sm_100a",
    "RTX 5090": "sm_120a",
}
ROOT = pathlib.Path(__file__).parents[2]


def in_a_new_process(f, *args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(f, *args).result()


def check_every_kernel(gpu):
    """Returns their PTX. Large values take the first pixels through the float64 branch."""
    run = Emulated(gpu)
    x = oracle.random((45, 96), jnp.bfloat16)
    x[0] = x[0].astype(float) * 1e25
    check_lrn(run, x, ["saving", "cached"], beta=0.5)
    check_lrn(run, oracle.random((2, 20, 69), jnp.float16), ["recomputing"], axis=1, beta=0.6, k=0)
    check_l2(run, oracle.random((2, 96, 69), jnp.float32), axis=1)
    check_pool(
        run, oracle.random((1, 7, 5, 24), jnp.bfloat16), bias=random_bias(24), pool_first=True
    )
    assert not any(kernel.spills for kernel in run.kernels)
    return [kernel.ptx for kernel in run.kernels]


def check_the_example(gpu):
    """Its net takes the kernels by default, and they are right at its shapes."""
    sys.path.insert(0, str(ROOT / "examples"))
    import model

    net, images = model.Net("lrn", classes=10), jax.ShapeDtypeStruct((64, 8, 8, 1), "float32")
    variables = jax.eval_shape(net.init, jax.random.key(0), images)
    params = {"params": variables["params"]}
    with absent_gpu.as_if_present(gpu):
        step = absent_gpu.lower_for(
            gpu, jax.grad(lambda p, x: net.apply(p, x).sum()), params, images
        )
    assert step.as_text().count("custom_call @mosaic_gpu") == 4

    _, sown = jax.eval_shape(lambda p, x: net.apply(p, x, mutable="intermediates"), params, images)
    for x in jax.tree.leaves(sown):
        settings = {"size": model.SIZE, "alpha": 1.0, "k": 1.0, "relu": True, **model.POOL}
        check_pool_in_part(gpu, x.shape, np.float32, **settings)


def check_architecture(gpu):
    for ptx in check_every_kernel(gpu):
        assert re.search(r"\.target (\w+)", ptx)[1] == ARCHITECTURES[gpu]
    check_the_example(gpu)


@pytest.mark.parametrize("gpu", ARCHITECTURES)
def test_every_kernel_and_the_example_are_right(gpu):
    in_a_new_process(check_architecture, gpu)


def test_cuda_12_6_assembles_them_for_an_h100(monkeypatch):
    folder = pathlib.Path(sys.prefix, "cuda-12.6/nvidia/cuda_nvcc/bin")  # from `.ci/run ptx`
    assert "release 12.6" in subprocess.check_output([folder / "ptxas", "--version"], text=True)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    for ptx in in_a_new_process(check_every_kernel, "H100"):
        assert re.search(r"\.version (\S+)", ptx)[1] == "8.5"  # the newest that it knows


def check_with_the_oldest_jax():
    assert jax.__version__ == "0.11.2"
    check_architecture("L4")


def test_the_oldest_jax_compiles_them(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(sys.prefix, "jax-0.11.2"))  # from `.ci/run ptx`
    in_a_new_process(check_with_the_oldest_jax)


def compile_ahead_of_time(gpu):
    """With nothing patched. Returns what `None` and what `"pallas"` gave."""
    x = jax.ShapeDtypeStruct((32, 27, 27, 96), "float32")

    def outcome(implementation):
        def f(x):
            return lrnjax.local_response_norm(x, implementation=implementation)

        try:
            text = absent_gpu.lower_for(gpu, f, x).compile().as_text()
        except ValueError as error:
            return str(error)
        return "pallas" if "mosaic_gpu" in text else "xla"

    return outcome(None), outcome("pallas")


@pytest.mark.parametrize(
    ("gpu", "named"), [("A100", ".* is the default device"), ("H100", "pallas")]
)
def test_for_an_absent_gpu_none_takes_xla_and_pallas_compiles_or_raises(gpu, named):
    by_default, by_name = in_a_new_process(compile_ahead_of_time, gpu)
    assert by_default == "xla"
    assert re.match(named, by_name)
