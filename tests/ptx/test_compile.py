"""What the compilers make of a call for an A100: spills, slices and shards."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import lrnjax
from benchmarks.counts import machine_code
from benchmarks.counts.absent_gpu import compile_for
from benchmarks.layers import LAYERS
from lrnjax._gpu import mosaic
from tests.ptx.checks import LRN_PASSES
from tests.ptx.programs import TUPLE_BYTES, compile_lrn, only_kernel

both_layouts = pytest.mark.parametrize("last", [True, False], ids=["last", "first"])


@both_layouts
@pytest.mark.parametrize(
    ("name", "dtype", "kwargs"),
    [
        ("saving", "float16", {"size": 16, "beta": -0.3, "k": 0.0}),
        ("recomputing", "float32", {"size": 16, "beta": 0.6, "k": 0.0}),
        ("cached", "bfloat16", {"size": 32}),
        ("recomputing", "float32", {"size": 32, "beta": 0.5}),
    ],
)
def test_the_widest_windows_do_not_spill(last, name, dtype, kwargs):
    program = compile_lrn(name, LAYERS[0].shape(8, last), dtype, axis=3 if last else 1, **kwargs)
    if last or kwargs["size"] <= 16:
        only_kernel(program)
    else:  # the float64 branch does, and that must cost ordinary input next to nothing
        path = machine_code.executed(machine_code.disassemble(program.kernels[0].ptx), trips=1)
        assert sum(v.opcode.startswith(("LDL", "STL")) for v, _ in path) < len(path) / 100


def test_a_kernel_that_was_compiled_before_is_dumped_again():
    """Otherwise a test's result would depend on which tests ran before it in its process."""
    first, second = (only_kernel(compile_lrn("forward", (512, 64), "float32")) for _ in range(2))
    assert first.ptx.count("\n") == second.ptx.count("\n")


def test_arrays_past_32_bit_indices_are_left_to_xla():
    assert compile_lrn("forward", (8000, 55, 55, 96), "bfloat16").steps == ["fusion"]


@pytest.mark.parametrize("name", LRN_PASSES)
@both_layouts
def test_xla_is_one_fusion_each_way(last, name):
    turn = (LRN_PASSES.index(name) + last) % 3
    layer, dtype = [(LAYERS[0], "float32"), (LAYERS[3], "bfloat16"), (LAYERS[9], "float16")][turn]
    kwargs = layer.kwargs(last) | {"implementation": "xla"}
    program = compile_lrn(name, layer.shape(256, last), dtype, **kwargs)
    assert program.steps == ["fusion"]
    assert program.temporary_bytes <= TUPLE_BYTES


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
    hlo = compile_for("A100", functools.partial(SLICED[use], norm), x).hlo
    holders = [part for part in hlo.split("\n\n") if '_target="mosaic_gpu' in part]
    assert holders
    fused = set(re.findall(r" fusion\(.*?calls=(%[\w.-]+)", hlo))
    return any(part.split()[0] in fused for part in holders)


POOL_OF_ONE = functools.partial(lrnjax.local_response_norm_pool, window_shape=(1, 1), strides=1)


@pytest.mark.parametrize(
    ("use", "function"),
    [
        *((use, lrnjax.local_response_norm) for use in SLICED),
        ("gradient", lrnjax.l2_normalize),
        ("gradient", POOL_OF_ONE),
    ],
)
def test_a_kernel_never_gets_a_slice_in_place(use, function):
    assert not takes_a_slice_in_place(use, function)


@pytest.mark.parametrize("use", SLICED)
def test_it_would_without_the_barriers(use, monkeypatch):
    monkeypatch.setattr(mosaic, "_own_buffers", list)
    assert takes_a_slice_in_place(use, lrnjax.local_response_norm)


def test_each_device_runs_the_kernel_on_its_own_shard():
    x = jax.ShapeDtypeStruct((256, 27, 27, 96), "float32")
    program = compile_for("A100", lrnjax.local_response_norm, x, devices=2)
    assert program.steps == ["mosaic_gpu"]  # and no all-gather
    assert "f32[128,27,27,96]" in program.hlo


def test_xla_is_told_the_cost():
    hlo = compile_lrn("forward", (32, 27, 27, 96), "float32").hlo
    assert re.search(rf"cost_estimate.*?bytes_accessed\S*: {2 * 4 * 32 * 27 * 27 * 96}\b", hlo)
