"""Compiles for an H100, with no GPU present, and reads what the compilers made.

Needs `jax[cuda13]`:  JAX_PLATFORMS=cpu python -m pytest tests/h100
"""

import dataclasses
import functools
import pathlib
import re

import jax
import numpy as np
import pytest
from jax.experimental import topologies

import lrnjax
from benchmarks.layers import LAYERS

ACROSS = [layer for layer in LAYERS if not layer.within]
MODES = ("forward", "saving", "cached", "recomputing")
BATCHES = (1, 32, 33, 256)
DTYPES = ("float32", "bfloat16", "float16")
TUPLE_BYTES = 16  # XLA counts the two pointers to a pair of results as a temporary

both_layouts = pytest.mark.parametrize("last", [True, False], ids=["last", "first"])
every_mode = pytest.mark.parametrize("mode", MODES)


def name(layer):
    return f"{layer.channels}x{layer.height}x{layer.width}"


@dataclasses.dataclass
class Program:
    steps: list  # what it launches or moves: "fusion", "copy", a custom call's target...
    temporary_bytes: int
    ptx: str
    ptxas: str


@pytest.fixture(scope="module")
def mesh():
    config = pathlib.Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return jax.sharding.Mesh(np.array(topology.devices), ("device",))


@pytest.fixture
def build(mesh, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def build(mode, shape, dtype, **kwargs):
        sharding = jax.NamedSharding(mesh, jax.P())
        x, scale = (jax.ShapeDtypeStruct(shape, d, sharding=sharding) for d in (dtype, "float32"))
        norm = functools.partial(lrnjax.local_response_norm, **kwargs)
        grad = functools.partial(lrnjax.local_response_norm_grad, **kwargs)
        f, args = {
            "forward": (norm, [x]),
            "saving": (functools.partial(norm, return_scale=True), [x]),
            "cached": (lambda x, g, scale: grad(x, g, scale=scale), [x, x, scale]),
            "recomputing": (grad, [x, x]),
        }[mode]
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            compiled = jax.jit(f).lower(*args).compile({"xla_gpu_autotune_level": 0})

        steps = []
        for line in compiled.as_text().partition("\nENTRY")[2].splitlines()[1:]:
            found = re.search(r'_target="(mosaic_gpu)', line) or re.search(r" ([a-z-]+)\(", line)
            if found and found[1] not in ("parameter", "bitcast", "tuple", "get-tuple-element"):
                steps.append(found[1])
        ptx, ptxas = (
            "".join(path.read_text() for path in tmp_path.glob(pattern))
            for pattern in ("*.ptx", "*.ptxas")
        )
        return Program(steps, compiled.memory_analysis().temp_size_in_bytes, ptx, ptxas)

    return build


def assert_one_lean_kernel(program):
    assert program.steps == ["mosaic_gpu"]
    assert program.temporary_bytes <= TUPLE_BYTES
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in program.ptxas
    # Device memory is reached by bulk copies alone, and all fetches start before the one wait.
    assert not re.search(r"\b(ld|st|atom|red)\.(?!shared|param)", program.ptx)
    before, after = program.ptx.split("mbarrier.try_wait")
    fetch, send = "cp.async.bulk.shared", "cp.async.bulk.global"
    assert fetch in before and fetch not in after
    # Every thread's results are visible to the copy engine before the first copy out.
    assert re.search(rf"fence\.proxy\.async.*bar\.sync.*{send}", after, re.DOTALL)


@every_mode
@both_layouts
@pytest.mark.parametrize("layer", ACROSS, ids=name)
def test_none_compiles_every_real_layer_to_one_kernel(build, layer, last, mode):
    # Over its four kernels, each layer meets every batch size and dtype in each layout.
    turn = ACROSS.index(layer) + MODES.index(mode)
    shape = layer.shape(BATCHES[turn % 4], last)
    program = build(mode, shape, DTYPES[turn % 3], **layer.kwargs(last))
    assert_one_lean_kernel(program)
    assert int(re.search(r"Used (\d+) registers", program.ptxas)[1]) <= 128
    if last:  # narrower accesses to a thread's run would queue on shared memory's banks
        assert re.search(r"ld\.shared\.(v4\.[bf]32|v2\.b64)", program.ptx)
        assert not re.search(r"st\.shared\.(?!v4\.[bf]32|v2\.b64)", program.ptx)


@both_layouts
@pytest.mark.parametrize(
    ("mode", "dtype", "kwargs"),
    [
        ("saving", "float16", {"size": 16, "beta": -0.3, "k": 0.0}),
        ("recomputing", "float32", {"size": 16, "beta": 0.6, "k": 0.0}),
        ("cached", "bfloat16", {"size": 32}),
        ("recomputing", "float32", {"size": 32, "beta": 0.5}),
        ("saving", "float32", {"size": 1, "alpha": 0.0, "beta": 1.0}),
    ],
)
def test_other_windows_and_powers(build, last, mode, dtype, kwargs):
    shape, axis = ((8, 55, 55, 96), -1) if last else ((8, 96, 55, 55), 1)
    assert_one_lean_kernel(build(mode, shape, dtype, axis=axis, **kwargs))


def test_the_most_channels_fit_shared_memory(build):
    assert_one_lean_kernel(build("cached", (64, 8192), "float32"))


@both_layouts
def test_byte_offsets_past_four_gigabytes_are_64_bit(build, last):
    shape, axis = ((7000, 55, 55, 96), -1) if last else ((7000, 96, 55, 55), 1)
    program = build("forward", shape, "float32", axis=axis)
    assert_one_lean_kernel(program)
    assert re.search(r"(mul|mad)\.wide\.[us]32", program.ptx.split("cp.async.bulk")[0])


def test_arrays_past_32_bit_indices_are_left_to_xla(build):
    assert build("forward", (8000, 55, 55, 96), "bfloat16").steps == ["fusion"]


@every_mode
@both_layouts
@pytest.mark.parametrize(
    ("layer", "dtype"), [(ACROSS[0], "float32"), (ACROSS[3], "bfloat16"), (ACROSS[-1], "float16")]
)
def test_xla_is_one_fusion_each_way(build, layer, dtype, last, mode):
    program = build(mode, layer.shape(256, last), dtype, implementation="xla", **layer.kwargs(last))
    assert program.steps == ["fusion"]
    assert program.temporary_bytes <= TUPLE_BYTES
