"""What the compilers make of the kernels for an H100, with no GPU present."""

import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import lrnjax
from benchmarks.layers import LAYERS
from lrnjax._gpu import blocks, kernel
from tests.h100 import issue_slots
from tests.h100.absent_gpu import compile_for

ACROSS = [layer for layer in LAYERS if not layer.within]
MODES = ("forward", "saving", "cached", "recomputing")
BATCHES = (1, 32, 33, 256)
DTYPES = ("float32", "bfloat16", "float16")
TUPLE_BYTES = 16  # XLA counts the two pointers to a pair of results as a temporary

both_layouts = pytest.mark.parametrize("last", [True, False], ids=["last", "first"])
every_mode = pytest.mark.parametrize("mode", MODES)


def name(layer):
    return f"{layer.channels}x{layer.height}x{layer.width}"


def build(mode, shape, dtype, **kwargs):
    x, scale = (jax.ShapeDtypeStruct(shape, d) for d in (dtype, "float32"))
    norm = functools.partial(lrnjax.local_response_norm, **kwargs)
    grad = functools.partial(lrnjax.local_response_norm_grad, **kwargs)
    f, args = {
        "forward": (norm, [x]),
        "saving": (functools.partial(norm, return_scale=True), [x]),
        "cached": (lambda x, g, scale: grad(x, g, scale=scale), [x, x, scale]),
        "recomputing": (grad, [x, x]),
    }[mode]
    return compile_for("H100", f, *args)


def assert_one_kernel(program):
    assert program.steps == ["mosaic_gpu"]
    assert program.temporary_bytes <= TUPLE_BYTES
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in program.ptxas


def assert_one_lean_kernel(program):
    assert_one_kernel(program)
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
def test_none_compiles_every_real_layer_to_one_kernel(layer, last, mode):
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
def test_other_windows_and_powers(last, mode, dtype, kwargs):
    shape, axis = ((8, 55, 55, 96), -1) if last else ((8, 96, 55, 55), 1)
    assert_one_lean_kernel(build(mode, shape, dtype, axis=axis, **kwargs))


@pytest.mark.parametrize("mode", ["forward", "recomputing"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("layer", "last"),
    # With channels last, only the number of channels matters.
    [(v, False) for v in ACROSS]
    + [(v, True) for v in {v.channels: v for v in ACROSS[:6]}.values()],
)
def test_every_real_layer_leaves_two_fifths_of_the_issue_slots_free(layer, last, dtype, mode):
    """The modes without a saved scale move the fewest bytes, and so have the fewest slots."""
    shape = layer.shape(256, last)
    with (
        mock.patch.object(blocks, "compute", wraps=blocks.compute) as compute,
        mock.patch.object(kernel, "call", wraps=kernel.call) as call,
    ):
        program = build(mode, shape, dtype, **layer.kwargs(last))
    runs, _, _, width = (*compute.call_args.args, 128)[:4]
    moved = math.prod(shape) * jnp.dtype(dtype).itemsize * (2 if mode == "forward" else 3)
    counts = {"blocks": call.call_args.kwargs["blocks"], "steps": runs // width}
    share = issue_slots.share(program.sass, **counts, bytes_moved=moved)
    print(f"{share:.0%} of the issue slots", layer.name, call.call_args.kwargs["name"], dtype)
    assert 0.05 < share <= 0.6


def test_a_kernel_that_was_compiled_before_is_dumped_again():
    """Otherwise a test's result would depend on which tests ran before it in its process."""
    first, second = (build("forward", (8, 27, 27, 64), "float32") for _ in range(2))
    assert_one_lean_kernel(second)
    assert issue_slots.instructions(second.sass, 1) == issue_slots.instructions(first.sass, 1)


def test_the_most_channels_fit_shared_memory():
    assert_one_lean_kernel(build("cached", (64, 13312), "float32"))


@both_layouts
def test_byte_offsets_past_four_gigabytes_are_64_bit(last):
    shape, axis = ((7000, 55, 55, 96), -1) if last else ((7000, 96, 55, 55), 1)
    program = build("forward", shape, "float32", axis=axis)
    assert_one_lean_kernel(program)
    assert re.search(r"(mul|mad)\.wide\.[us]32", program.ptx.split("cp.async.bulk")[0])


def test_arrays_past_32_bit_indices_are_left_to_xla():
    assert build("forward", (8000, 55, 55, 96), "bfloat16").steps == ["fusion"]


@every_mode
@both_layouts
@pytest.mark.parametrize(
    ("layer", "dtype"), [(ACROSS[0], "float32"), (ACROSS[3], "bfloat16"), (ACROSS[-1], "float16")]
)
def test_xla_is_one_fusion_each_way(layer, dtype, last, mode):
    program = build(mode, layer.shape(256, last), dtype, implementation="xla", **layer.kwargs(last))
    assert program.steps == ["fusion"]
    assert program.temporary_bytes <= TUPLE_BYTES


L2_CASES = [
    ((256, 55, 55, 96), -1, "bfloat16"),
    ((33, 197, 768), -1, "float32"),
    ((1000, 8192), -1, "float16"),
    ((256, 96, 55, 55), 1, "float32"),
    ((32, 512, 38, 38), 1, "bfloat16"),
    ((33, 256, 13, 13), 1, "float16"),
]


@pytest.mark.parametrize(("shape", "axis", "dtype"), L2_CASES)
def test_l2_is_one_kernel_each_way(shape, axis, dtype):
    x = jax.ShapeDtypeStruct(shape, dtype)
    norm = functools.partial(lrnjax.l2_normalize, axis=axis, implementation="pallas")
    assert_one_kernel(compile_for("H100", functools.partial(norm, return_norm=True), x))
    assert_one_kernel(compile_for("H100", lambda x, g: jax.vjp(norm, x)[1](g), x, x))


def sliding(norm, x):
    def step(i, total):
        return total + norm(lax.dynamic_slice_in_dim(x, i, len(x) - 1))

    return lax.fori_loop(0, 2, step, jnp.zeros_like(x[1:]))


SLICED = {
    "operand": lambda norm, x: norm(x[1:]),
    "gradient": lambda norm, x: jax.vjp(norm, x[1:])[1](x[:-1]),
    "result": lambda norm, x: lax.dynamic_update_slice_in_dim(x + 1, norm(x[:-1] * 2), 1, 0),
    "sliding": sliding,
}


def takes_a_slice_in_place(use, function):
    """One image here is 128 bytes more than a multiple of 256, which Mosaic's runtime refuses."""
    norm = functools.partial(function, implementation="pallas")
    x = jax.ShapeDtypeStruct((33, 55, 55, 96), "float32")
    hlo = compile_for("H100", functools.partial(SLICED[use], norm), x).hlo
    holders = [part for part in hlo.split("\n\n") if '_target="mosaic_gpu' in part]
    assert holders
    fused = set(re.findall(r" fusion\(.*?calls=(%[\w.-]+)", hlo))
    return any(part.split()[0] in fused for part in holders)


@pytest.mark.parametrize("function", [lrnjax.local_response_norm, lrnjax.l2_normalize])
@pytest.mark.parametrize("use", SLICED)
def test_a_kernel_never_gets_a_slice_in_place(use, function):
    assert not takes_a_slice_in_place(use, function)


@pytest.mark.parametrize("use", SLICED)
def test_it_would_without_the_barriers(use, monkeypatch):
    monkeypatch.setattr(kernel, "_own_buffers", list)
    assert takes_a_slice_in_place(use, lrnjax.local_response_norm)


def test_each_device_runs_the_kernel_on_its_own_shard():
    x = jax.ShapeDtypeStruct((256, 27, 27, 96), "float32")
    program = compile_for("H100", lrnjax.local_response_norm, x, devices=2)
    assert program.steps == ["mosaic_gpu"]  # and no all-gather
    assert "f32[128,27,27,96]" in program.hlo


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Mosaic GPU takes no cost estimate")
def test_xla_is_told_the_cost():
    hlo = build("forward", (32, 27, 27, 96), "float32").hlo
    assert re.search(rf"cost_estimate.*?bytes_accessed\S*: {2 * 4 * 32 * 27 * 27 * 96}\b", hlo)
