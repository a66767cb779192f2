"""When the GPU kernels are picked, passed over and refused."""

import dataclasses
import re
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from benchmarks.layers import POOL_LAYERS
from lrnjax._core.dispatch import Request, choose
from lrnjax._core.op import Target
from lrnjax._gpu import devices
from lrnjax._ops.l2.op import L2
from lrnjax._ops.lrn.op import LRN, Padding, Window
from tests.gpu.calls import B200, H100, RTX_5090, describe, needs_mosaic
from tests.support import run_python

WINDOW = Window(-1, 2, 2)


def lrn(*windows, a=1e-4):
    return LRN(windows or (WINDOW,), a, 0.75, 1.0)


def pool(shape=(32, 27, 27, 96), **kwargs):
    x = jax.ShapeDtypeStruct(shape, "float32")
    return {"op": describe(lrnjax.local_response_norm_pool, x, **kwargs), "shape": shape}


def pick(name=None, *, op=None, shape=(32, 27, 27, 96), dtype="float32", target=H100):
    return choose(
        op or lrn(), jax.ShapeDtypeStruct(shape, dtype), target, Request(name, required=True)
    )


def assert_refused(reason, **call):
    choice = pick(**call)
    assert choice.name == "xla"
    assert re.search(reason, choice.reason)
    with pytest.raises(ValueError, match=reason):
        pick("pallas", **call)


@pytest.fixture
def new_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))


@pytest.mark.parametrize("kind", ["NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA GH200 480GB"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_none_picks_the_kernel_on_hopper(new_jax, kind, dtype):
    assert pick(dtype=dtype, target=Target("cuda", kind)).name == "pallas"


def test_compute_capability_decides_where_the_device_gives_it(new_jax):
    assert pick(target=Target("cuda", "A new name", compute_capability=(9, 0))).name == "pallas"
    assert pick(target=Target("cuda", "A new name")).name == "xla"


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"target": Target("rocm", "AMD Instinct MI300X")}, "needs an NVIDIA GPU"),
        ({"target": Target("tpu")}, "needs an NVIDIA GPU"),
        ({"target": Target("cuda", "NVIDIA A100-SXM4-80GB")}, "Hopper or Blackwell GPU.*A100"),
        ({"target": Target("cuda", "NVIDIA RTX 5000 Ada Generation")}, "Hopper or Blackwell"),
        ({"target": Target("cuda", "H100", compute_capability=(8, 9))}, "Hopper or Blackwell"),
        ({"dtype": "float64"}, "x is float64"),
        ({"dtype": "float8_e4m3fn"}, "x is float8"),
        ({"op": L2((), 1e-12, 1e12)}, "at least one axis"),
        ({"op": L2((-3, -1), 1e-12, 1e12)}, r"adjacent axes, and these are \(1, 3\)"),
        ({"op": L2((-3, -2, -1), 1e-12, 1e12)}, "at most 8192 elements, and this has 69984"),
        ({"op": L2((-1,), 1e-12, 1e12), "shape": (2**24, 128)}, "32 bits"),
        ({"op": lrn(Window(-2, 1, 1), WINDOW)}, "along one axis"),
        ({"op": lrn(a=np.ones(()))}, "traced"),
        ({"op": lrn(Window(-1, 16, 16))}, "at most 32, and this is 33"),
        ({"shape": (4, 16384)}, "264 KB of shared memory, and NVIDIA H100 .* has 227 KB"),
        ({"shape": (4, 8192), "target": RTX_5090}, "136 KB of shared memory, .* has 99 KB"),
        ({"shape": (2**24, 128)}, "32 bits"),
        ({"shape": jax.export.symbolic_shape("b, 96")}, "static shape"),
    ],
)
def test_where_it_cannot_run_none_takes_xla_and_naming_it_raises(new_jax, call, reason):
    assert_refused(reason, **call)


@pytest.mark.parametrize(
    ("kwargs", "target", "reason"),
    [
        ({"axis": 1}, H100, "channels on the last axis"),
        ({"window_shape": (3,), "strides": 2}, H100, "this call over 1"),
        ({"window_shape": (3, 5)}, H100, "at most 4, and one is 5"),
        ({"size": 17}, H100, "at most 16, and this is 17"),
        ({"beta": jnp.float32(0.75)}, H100, "not JAX arrays"),
        ({"shape": (8, 5, 5, 2561)}, H100, "at most 2560 channels"),
        ({"shape": (8000, 55, 55, 96)}, H100, "32 bits"),
        ({}, dataclasses.replace(H100, mapped=True), "vmap"),
        ({"strides": 4}, RTX_5090, "has 99 KB"),
    ],
)
def test_what_the_fused_lrn_pool_refuses(new_jax, kwargs, target, reason):
    assert_refused(reason, **pool(**kwargs), target=target)


@pytest.mark.parametrize("padding", typing.get_args(Padding))
def test_weighted_windows_are_refused_with_every_padding(new_jax, padding):
    x = jax.ShapeDtypeStruct((32, 27, 27, 96), "float32")
    op = describe(lrnjax.divisive_norm, x, weights=np.ones(5), padding=padding)
    assert_refused("no weighted windows", op=op)


def test_every_real_fused_lrn_pool_fits_the_smallest_shared_memory(new_jax):
    for layer in POOL_LAYERS:
        call = pool(layer.shape(32, True), **layer.kwargs(True))
        assert pick("pallas", **call, target=RTX_5090).name == "pallas"


def test_random_shapes_and_windows_of_lrn_fit_the_smallest_shared_memory(new_jax):
    rng = np.random.default_rng(0)
    for _ in range(80):
        *shape, size = (int(n ** rng.random()) for n in (200, 300, 2000, 33))
        op = lrn(Window(-2, size // 2, (size - 1) // 2))
        assert pick("pallas", op=op, shape=shape, target=RTX_5090).name == "pallas"


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"target": Target("cuda")}, "architecture is not known"),
        ({"target": B200}, "only on Hopper GPUs, and this is NVIDIA B200"),
        ({"target": Target("cuda", "NVIDIA GB300")}, "only on Hopper"),
        ({"target": RTX_5090}, "only on Hopper"),
        ({"target": RTX_5090, "op": lrn(Window(-3, 15, 16)), "shape": (8, 96, 55, 55)}, "Hopper"),
        ({"target": B200, "op": L2((-1,), 1e-12, 1e12)}, "only on Hopper"),
        ({"op": L2((-1,), 1e-12, 1e12)}, "not been timed"),
        ({"shape": (4, 96)}, "fewer than 16384 elements"),
        ({"shape": (32, 224, 224, 3)}, "pad 3 channels"),
        ({"shape": (256, 256, 36), "op": lrn(Window(-2, 2, 2))}, "fewer than 64"),
    ],
)
def test_where_it_does_not_pay_it_runs_only_if_named(new_jax, call, reason):
    choice = pick(**call)
    assert choice.name == "xla" and reason in choice.reason
    assert pick("pallas", **call).name == "pallas"


@needs_mosaic
@pytest.mark.parametrize(
    ("function", "kwargs"),
    [
        (lrnjax.local_response_norm, {"axis": 1}),
        (lrnjax.local_response_norm, {}),
        (lrnjax.l2_normalize, {"axis": 1}),
        (lrnjax.l2_normalize, {}),
        (lrnjax.local_response_norm_pool, {}),
    ],
)
def test_a_padded_call_is_not_the_default_even_once_its_kernel_is(monkeypatch, function, kwargs):
    from lrnjax._gpu import kernel

    def call(_body, operands, results, **_):
        sizes.extend(v.size for v in operands)
        return [jnp.zeros(v.shape, v.dtype) for v in results]

    def trace_both_passes(op, x):
        backend = op.backends()["pallas"]
        g, residuals = backend.forward(op, x, save=True, target=H100)
        backend.backward(op, x, residuals, g, wrt=frozenset(), target=H100)

    monkeypatch.setattr(kernel, "call", call)
    monkeypatch.setattr(devices, "NOT_TIMED", None)
    shapes = [(32, n, 17, n) for n in (13, 20, 96, 112, 1000)]
    shapes.append((1, 3, 1027, 16))  # one row of results, if it is pooled
    defaults = set()
    for shape in shapes:
        x, sizes = jax.ShapeDtypeStruct(shape, "float32"), []
        op = describe(function, x, **kwargs)
        jax.eval_shape(trace_both_passes, op, x)
        padded = not set(sizes) <= {x.size, op.result_types(x)[0].size}
        name = pick(op=op, shape=shape).name
        assert name == ("xla" if padded else "pallas"), shape
        defaults.add(name)
    assert defaults == {"xla", "pallas"}


def test_old_jax_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    assert pick().name == "xla"
    with pytest.raises(ValueError, match=r"needs jax 0\.11\.2"):
        pick("pallas")


def test_choosing_does_not_import_pallas():
    script = (
        "import sys, jax, lrnjax;"
        "lrnjax.choose_implementation(jax.ShapeDtypeStruct((999, 96), 'float32'), platform='cuda');"
        "assert 'jax.experimental.pallas' not in sys.modules"
    )
    run_python(script)
