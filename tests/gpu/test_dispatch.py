"""When the GPU kernels are picked and refused, and that they lower on a host with no GPU."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax._core.dispatch import Request, choose
from lrnjax._core.op import Target
from lrnjax._ops.l2.op import L2
from lrnjax._ops.lrn.op import LRN, Window

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")

H100 = Target("cuda", "NVIDIA H100 80GB HBM3")
B200 = Target("cuda", "NVIDIA B200")
RTX_5090 = Target("cuda", "NVIDIA GeForce RTX 5090", compute_capability=(12, 0))
WINDOW = Window(-1, 2, 2)


def lrn(*windows, a=1e-4):
    return LRN(windows or (WINDOW,), a, 0.75, 1.0)


def pick(name=None, *, op=None, shape=(32, 27, 27, 96), dtype="float32", target=H100):
    return choose(
        op or lrn(), jax.ShapeDtypeStruct(shape, dtype), target, Request(name, required=True)
    )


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
        ({"op": L2((-3, -1), 1e-12)}, r"adjacent axes, and these are \(1, 3\)"),
        ({"op": L2((-3, -2, -1), 1e-12)}, "at most 8192 elements, and this has 69984"),
        ({"op": L2((-1,), 1e-12), "shape": (2**24, 128)}, "32 bits"),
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
    choice = pick(**call)
    assert choice.name == "xla" and re.search(reason, choice.reason)
    with pytest.raises(ValueError, match=reason):
        pick("pallas", **call)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"target": Target("cuda")}, "architecture is not known"),
        ({"target": B200}, "only on Hopper GPUs, and this is NVIDIA B200"),
        ({"target": Target("cuda", "NVIDIA GB300")}, "only on Hopper"),
        ({"target": RTX_5090}, "only on Hopper"),
        ({"target": RTX_5090, "op": lrn(Window(-3, 15, 16)), "shape": (8, 96, 55, 55)}, "Hopper"),
        ({"target": B200, "op": L2((-1,), 1e-12)}, "only on Hopper"),
        ({"shape": (4, 96)}, "fewer than 16384 elements"),
        ({"shape": (32, 224, 224, 3)}, "pad 3 channels"),
        ({"shape": (256, 256, 36), "op": lrn(Window(-2, 2, 2))}, "fewer than 64"),
    ],
)
def test_where_it_does_not_pay_it_runs_only_if_named(new_jax, call, reason):
    choice = pick(**call)
    assert choice.name == "xla" and reason in choice.reason
    assert pick("pallas", **call).name == "pallas"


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
    subprocess.run([sys.executable, "-c", script], check=True)


def lower(f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def kernels(text):
    return len(re.findall(r"custom_call @mosaic_gpu", text))


@needs_mosaic
@pytest.mark.parametrize(("axis", "cache_scale"), [(-1, True), (1, False)])
def test_lowers_for_cuda_to_one_kernel_each_way(axis, cache_scale):
    def norm(x):
        return lrnjax.local_response_norm(
            x, axis=axis, cache_scale=cache_scale, implementation="pallas"
        )

    def both(x, g):
        y, pull = jax.vjp(norm, x)
        return y, pull(g)

    x = jax.ShapeDtypeStruct((2, 8, 13, 24), jnp.bfloat16)
    text = lower(both, x, x)
    assert kernels(text) == 2 and "transpose %" not in text


@needs_mosaic
@pytest.mark.parametrize(
    ("shape", "axis", "kwargs"),
    [
        ((3, 5), 1, {"beta": -1.3, "k": 0.0}),
        ((3, 5), 0, {"alpha": 0.0}),
        ((32, 33), 0, {"beta": 0.0}),
    ],
)
def test_every_branch_of_the_maths_lowers(x64, shape, axis, kwargs):
    def norm(x):
        options = {"axis": axis, "implementation": "pallas", **kwargs}
        y, scale = lrnjax.local_response_norm(x, 2, return_scale=True, **options)
        return lrnjax.local_response_norm_grad(x, y, 2, **options), scale

    assert kernels(lower(norm, jax.ShapeDtypeStruct(shape, jnp.float32))) == 2


@needs_mosaic
def test_lowers_inside_shard_map_and_vmap():
    mesh = jax.sharding.AbstractMesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    norm = jax.vmap(lambda x: lrnjax.local_response_norm(x, implementation="pallas"))
    f = jax.shard_map(norm, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    text = lower(f, jax.ShapeDtypeStruct((4, 9, 16), jnp.float32))
    # Each device's 2 x 9 pixels, in runs of 8 channels. tests/h100 checks the compiled program.
    (call,) = re.findall(r"custom_call @mosaic_gpu.*", text)
    assert call.rpartition(" : ")[2].startswith("(tensor<36x8xf32>)")


@needs_mosaic
@pytest.mark.parametrize(("axis", "dtype"), [(-1, "float16"), (1, "float32"), ((1, 2), "bfloat16")])
def test_l2_lowers_for_cuda_to_one_kernel_each_way(x64, axis, dtype):
    def both(x, g):
        y, pull = jax.vjp(lambda x: lrnjax.l2_normalize(x, axis=axis, implementation="pallas"), x)
        return y, pull(g)

    x = jax.ShapeDtypeStruct((2, 8, 13, 25), dtype)
    assert kernels(lower(both, x, x)) == 2
