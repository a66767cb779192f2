"""What the compilers make of a call for an H100: spills, shared memory, slices and shards."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import lrnjax
from benchmarks.layers import LAYERS
from lrnjax._gpu import kernel
from lrnjax._ops.lrn import pallas
from tests.gpu.calls import H100, RTX_5090, describe
from tests.gpu.checks import LRN_PASSES
from tests.h100.absent_gpu import compile_for
from tests.h100.programs import TUPLE_BYTES, compile_lrn, only_kernel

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
    assert only_kernel(program).shared_bytes <= 99 * 1024  # the least that any GPU has


def test_a_kernel_that_was_compiled_before_is_dumped_again():
    """Otherwise a test's result would depend on which tests ran before it in its process."""
    first, second = (only_kernel(compile_lrn("forward", (512, 64), "float32")) for _ in range(2))
    assert first.ptx.count("\n") == second.ptx.count("\n")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("target", "kilobytes"), [(H100, 227), (RTX_5090, 99)])
def test_the_most_channels_that_are_not_refused_fit_shared_memory(dtype, target, kilobytes):
    def refused(channels):
        x = jax.ShapeDtypeStruct((3, channels), dtype)
        return pallas.refusal(describe(lrnjax.local_response_norm, x), x, target)

    most = next(n for n in range(1024, 2**16, 1024) if refused(n + 1024))
    program = compile_lrn("cached", (64, most), dtype)
    assert 0.8 * kilobytes < only_kernel(program).shared_bytes / 1024 <= kilobytes


def test_arrays_past_32_bit_indices_are_left_to_xla():
    assert compile_lrn("forward", (8000, 55, 55, 96), "bfloat16").steps == ["fusion"]


@pytest.mark.parametrize("name", LRN_PASSES)
@both_layouts
@pytest.mark.parametrize(
    ("layer", "dtype"), [(LAYERS[0], "float32"), (LAYERS[3], "bfloat16"), (LAYERS[9], "float16")]
)
def test_xla_is_one_fusion_each_way(layer, dtype, last, name):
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
    hlo = compile_for("H100", functools.partial(SLICED[use], norm), x).hlo
    holders = [part for part in hlo.split("\n\n") if '_target="mosaic_gpu' in part]
    assert holders
    fused = set(re.findall(r" fusion\(.*?calls=(%[\w.-]+)", hlo))
    return any(part.split()[0] in fused for part in holders)


POOL_OF_ONE = functools.partial(lrnjax.local_response_norm_pool, window_shape=(1, 1), strides=1)


@pytest.mark.parametrize("function", [lrnjax.local_response_norm, lrnjax.l2_normalize, POOL_OF_ONE])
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
    hlo = compile_lrn("forward", (32, 27, 27, 96), "float32").hlo
    assert re.search(rf"cost_estimate.*?bytes_accessed\S*: {2 * 4 * 32 * 27 * 27 * 96}\b", hlo)
