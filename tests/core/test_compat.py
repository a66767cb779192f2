"""What lrnjax takes from JAX's half-public interfaces. A new JAX breaks these first."""

import pathlib
import re
import types

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

import lrnjax
from lrnjax._core import jax_compat
from lrnjax._core.op import Target

X = np.ones((4, 6), np.float32)


def make_mesh(*kinds):
    return jax.make_mesh((2,) * len(kinds), ("i", "j")[: len(kinds)], kinds)


def files_that_match(pattern):
    root = pathlib.Path(lrnjax.__file__).parent
    return [p for p in root.rglob("*.py") if re.search(pattern, p.read_text("utf-8"))]


def test_nothing_is_private_and_the_half_public_is_in_one_file():
    assert files_that_match(r"\b_src\b") == []
    (half_public,) = files_that_match(r"jax\.(interpreters|extend(?!\.mlir))")
    (inline_mosaic,) = files_that_match(r"jax\.extend\.mlir")
    assert half_public.name == "jax_compat.py" and inline_mosaic.parent.name == "_gpu"


@pytest.fixture
def probe():
    """An identity function, and the targets that it has been lowered for."""
    primitive, targets = jax_compat.Primitive("probe"), []
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda x: [x])
    jax_compat.define_lowering(primitive, lambda target, x: targets.append(target) or [x])
    return lambda x: primitive.bind(x)[0], targets


@pytest.mark.parametrize("platform", ["cpu", "cuda", "rocm", "tpu"])
def test_lowering_sees_the_platform_compiled_for(probe, platform):
    f, targets = probe
    jax.jit(f).trace(jax.device_put(X, jax.devices("cpu")[0])).lower(lowering_platforms=(platform,))
    assert targets == [Target(platform, "cpu" if platform == "cpu" else None)]


def test_lowering_sees_an_export_and_each_of_its_platforms(probe):
    f, targets = probe
    jax.export.export(jax.jit(f), platforms=("cpu", "tpu"))(X)
    assert [(t.platform, t.exporting) for t in targets] == [("cpu", True), ("tpu", True)]


def test_lowering_sees_the_kind_of_an_absent_device(probe):
    f, targets = probe
    device = AbstractDevice("NVIDIA H200", None, "cuda")
    mesh = AbstractMesh((1,), ("i",), (AxisType.Explicit,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        jax.jit(f).trace(X).lower(lowering_platforms=("cuda",))
    assert targets == [Target("cuda", "NVIDIA H200")]


@pytest.mark.parametrize(("manual", "partitioned"), [("", True), ("i", True), ("ij", False)])
def test_lowering_sees_whether_xla_will_partition(probe, manual, partitioned):
    (f, targets), mesh = probe, make_mesh(AxisType.Auto, AxisType.Auto)
    if manual:
        f = jax.shard_map(f, mesh=mesh, in_specs=P("i"), out_specs=P("i"), axis_names=set(manual))
    jax.jit(f).lower(jax.device_put(X, NamedSharding(mesh, P("i"))))
    assert [target.partitioned for target in targets] == [partitioned]


def test_types_inside_shard_map_keep_their_varying_axes():
    def f(x, shared):
        assert jax_compat.varying_axes(x) == {"i"} and jax_compat.varying_axes(shared) == set()
        result = jax_compat.like(x, (2, 1), np.float16)
        assert (result.shape, result.dtype) == ((2, 1), np.float16)
        return jax.ffi.ffi_call("never_run", result)(x)

    mesh = make_mesh(AxisType.Auto)
    mapped = jax.shard_map(f, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
    assert jax.eval_shape(mapped, X, X).shape == (4, 1)
    with pytest.raises(ValueError, match="replicat"):
        jax.eval_shape(jax.shard_map(f, mesh=mesh, in_specs=(P("i"), P()), out_specs=P()), X, X)


def test_a_reduced_axis_is_no_longer_sharded():
    mesh = make_mesh(AxisType.Explicit, AxisType.Explicit)
    x = jax.device_put(X, NamedSharding(mesh, P("i", "j")))
    reduced = jax_compat.retyped(jax.typeof(x), (4, 1), np.dtype(np.float16))
    assert (reduced.shape, reduced.dtype) == ((4, 1), np.float16)
    assert reduced.sharding.spec == P("i", None)


@pytest.mark.parametrize(("version", "platform"), [("cuda 13000", "cuda"), ("ROCm 7.0", "rocm")])
def test_a_gpu_is_told_by_its_client(version, platform):
    client = types.SimpleNamespace(platform_version=version)
    device = types.SimpleNamespace(platform="gpu", device_kind="some GPU", client=client)
    assert jax_compat.device_target(device) == Target(platform, "some GPU")
    assert isinstance(jax.devices()[0].client.platform_version, str)
