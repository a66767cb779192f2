"""When the GPU kernels are picked, passed over and refused."""

import re
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from benchmarks.layers import LAYERS, POOL_LAYERS
from lrnjax._core import first_use
from lrnjax._core.dispatch import LocalCall, Request, choose
from lrnjax._core.op import CheckedKernel, Target
from lrnjax._gpu import devices
from lrnjax._math.padding import Padding
from lrnjax._math.stencil import Window
from lrnjax._ops.l2 import api as l2_api
from lrnjax._ops.l2.op import L2
from lrnjax._ops.lrn import api as lrn_api
from lrnjax._ops.lrn.op import LRN
from lrnjax._ops.pool import api as pool_api
from lrnjax._ops.pool.op import Pool
from tests.gpu.calls import A100, H100, describe
from tests.support import run_python

BACKENDS = {LRN: lrn_api.BACKENDS, L2: l2_api.BACKENDS, Pool: pool_api.BACKENDS}
WINDOW = Window(-1, 2, 2)


def lrn(*windows, a=1e-4):
    return LRN(windows or (WINDOW,), a, 0.75, 1.0)


def pool(shape=(32, 27, 27, 96), **kwargs):
    x = jax.ShapeDtypeStruct(shape, "float32")
    return {"op": describe(lrnjax.local_response_norm_pool, x, **kwargs), "shape": shape}


def pick(name=None, *, op=None, shape=(32, 27, 27, 96), dtype="float32", target=H100, mapped=False):
    call = LocalCall(op or lrn(), jax.ShapeDtypeStruct(shape, dtype), target, mapped=mapped)
    return choose(call, Request(BACKENDS[type(call.op)], name, required=True))


def assert_refused(reason, **call):
    choice = pick(**call)
    assert choice.name == "xla"
    assert re.search(reason, choice.reason)
    with pytest.raises(ValueError, match=reason):
        pick("pallas", **call)


@pytest.fixture(autouse=True)
def kernels_have_passed_their_check(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 0))
    monkeypatch.setattr(first_use, "failure", lambda *_: None)


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0)])
def test_none_takes_the_kernels_for_real_layers_from_ampere_on(monkeypatch, capability):
    monkeypatch.setattr(devices, "default_device", lambda: Target("cuda", "Any name"))
    target = Target("cuda", "Any name", compute_capability=capability)
    calls = [pool(layer.shape(32, True), **layer.kwargs(True)) for layer in POOL_LAYERS]
    for layer in (layer for layer in LAYERS if not layer.within):
        for last, axis in [(True, -1), (False, -3)]:
            for op in (lrn(Window(axis, 2, 2)), L2((axis,), 1e-12, 1e12)):
                calls.append({"op": op, "shape": layer.shape(32, last)})
    for dtype in ("float32", "bfloat16", "float16"):
        assert {pick(**call, dtype=dtype, target=target).name for call in calls} == {"pallas"}


def test_every_kernel_is_checked_before_its_first_use():
    assert all(isinstance(table["pallas"], CheckedKernel) for table in BACKENDS.values())


def test_vmap_over_the_bias_is_refused():
    assert_refused("vmap", **pool(), mapped=True)


def test_a_gpu_that_mosaic_would_take_for_a_hopper_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "default_device", lambda: Target("cpu", "cpu"))
    assert_refused("for NVIDIA A100.* only where that is the default device", target=A100)


@pytest.mark.parametrize("kind", [None, "NVIDIA H200", "NVIDIA GH200 480GB", "NVIDIA GB10"])
def test_a_named_kernel_lowers_for_an_abstract_device_from_hopper_on(kind):
    assert pick("pallas", target=Target("cuda", kind)).name == "pallas"


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"target": Target("rocm", "AMD Instinct MI300X")}, "needs an NVIDIA GPU"),
        ({"target": Target("tpu")}, "needs an NVIDIA GPU"),
        ({"target": Target("cuda", "Tesla T4", compute_capability=(7, 5))}, "Tesla T4 has 7.5"),
        ({"target": Target("cuda", "NVIDIA RTX 5000 Ada Generation")}, "Ada .* is not known"),
        ({"dtype": "float64"}, "x is float64"),
        ({"dtype": "float8_e4m3fn"}, "x is float8"),
        ({"op": L2((), 1e-12, 1e12)}, "at least one axis"),
        ({"op": L2((-3, -1), 1e-12, 1e12)}, r"adjacent axes, and these are \(1, 3\)"),
        ({"op": L2((-3, -2, -1), 1e-12, 1e12)}, "at most 8192 elements, and this has 69984"),
        ({"op": L2((-1,), 1e-12, 1e12), "shape": (2**24, 128)}, "32 bits"),
        ({"op": lrn(Window(-2, 1, 1), WINDOW)}, "along one axis"),
        ({"op": lrn(a=np.ones(()))}, "not JAX arrays"),
        ({"op": lrn(Window(-1, 16, 16))}, "at most 32, and this is 33"),
        ({"shape": (2**24, 128)}, "32 bits"),
        ({"shape": (17_000_000, 99)}, "32 bits"),  # of threads, with one channel each
        ({"shape": jax.export.symbolic_shape("b, 96")}, "static shape"),
    ],
)
def test_where_it_cannot_run_none_takes_xla_and_naming_it_raises(call, reason):
    assert_refused(reason, **call)


@pytest.mark.parametrize(
    ("kwargs", "target", "reason"),
    [
        ({"axis": 1}, H100, "channels on the last axis"),
        ({"window_shape": (3,), "strides": 2}, H100, "this call over 1"),
        ({"window_shape": (3, 5)}, H100, "at most 4, and one is 5"),
        ({"size": 17}, H100, "at most 16, and this is 17"),
        ({"beta": jnp.float32(0.75)}, H100, "not JAX arrays"),
        ({"shape": (8000, 55, 55, 96)}, H100, "32 bits"),
    ],
)
def test_what_the_fused_lrn_pool_refuses(kwargs, target, reason):
    assert_refused(reason, **pool(**kwargs), target=target)


@pytest.mark.parametrize("padding", typing.get_args(Padding))
def test_weighted_windows_are_refused_with_every_padding(padding):
    x = jax.ShapeDtypeStruct((32, 27, 27, 96), "float32")
    op = describe(lrnjax.divisive_norm, x, weights=np.ones(5), padding=padding)
    assert_refused("no weighted windows", op=op)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"shape": (4, 96)}, "fewer than 16384 elements"),
        ({"shape": (32, 224, 224, 3)}, "a multiple of 4"),
        (pool((32, 27, 27, 6)), "a multiple of 4"),
        ({"shape": (256, 256, 9), "op": lrn(Window(-2, 2, 2))}, "only 9 elements"),
        ({"op": lrn(a=1e-20)}, "would compute in float64"),
        (pool(k=1e-35), "would compute in float64"),
        ({"op": L2((-2,), 1e-12, 1e12), "shape": (8, 8192, 49)}, "only 4 adjacent bytes"),
        ({"op": L2((-1,), 1e-12, 1e12), "shape": (2**20, 3)}, "too little work"),
    ],
)
def test_where_it_does_not_pay_it_runs_only_if_named(call, reason):
    choice = pick(**call)
    assert choice.name == "xla" and reason in choice.reason
    assert pick("pallas", **call).name == "pallas"


def test_old_jax_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    assert pick().name == "xla"
    with pytest.raises(ValueError, match=r"needs jax 0\.11\.2"):
        pick("pallas")


@pytest.mark.slow
def test_choosing_does_not_import_pallas():
    script = (
        "import sys, jax, lrnjax;"
        "lrnjax.choose_implementation(jax.ShapeDtypeStruct((999, 96), 'float32'), platform='cuda');"
        "assert 'jax.experimental.pallas' not in sys.modules"
    )
    run_python(script)
