"""The bulk copies of the block's kernels, at full size; and which calls the kernels refuse.

The interpreter lets a copy be misaligned, and lets two blocks write one element. So here the code
that starts the copies runs once, for every step of every block, and they are recorded instead.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from benchmarks.layers import POOL_LAYERS
from lrnjax._ops.pool import pallas
from lrnjax._ops.pool.pallas import tiles
from tests.gpu.test_pool import H100, pool

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")


class Memory:
    """Stands for a flat array or a shared buffer. `.at[index]` gives (self, first byte, bytes)."""

    def __init__(self, size, dtype):
        self.at, self.dtype, self.bytes, self.written = self, dtype, size * dtype.itemsize, []

    def __getitem__(self, index):
        item = self.dtype.itemsize
        return self, np.asarray(index.start, np.int64) * item, index.size * item


@pytest.fixture
def check(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from lrnjax._gpu import blocks
    from lrnjax._ops.pool.pallas import march

    state = {}

    def copy(source, destination, arrived=None, may_overrun=False):
        active = state["active"]
        assert source[2] == destination[2] > 0
        for memory, start, size in (source, destination):
            start = np.broadcast_to(start, active.shape)[active]
            assert size % 16 == 0 and not (start % 16).any() and (start >= 0).all()
            if may_overrun and memory is source[0]:  # it is cut short, but must not be empty
                assert memory.bytes % 16 == 0 and (start < memory.bytes).all()
            else:
                assert (start + size <= memory.bytes).all()
        memory.written.append((start, start + size))
        if arrived is not None:
            assert size % 128 == 0
            arrive(arrived)

    def arrive(_barrier):
        state["arrivals"] += state["active"]

    def when(condition):
        def run(f):
            everyone = state["active"]
            state["active"] = everyone & condition
            f()
            state["active"] = everyone

        return run

    def check_plan(plan):
        sources, results, inputs, outputs = (
            [Memory(size(v), v.dtype) for v in images]
            for images, size in [
                (plan.operands, plan.size),
                (plan.results, plan.size),
                (plan.operands, lambda v: plan.buffer_size(v, plan.tile.stages)),
                (plan.results, lambda v: plan.buffer_size(v, 1)),
            ]
        )
        barriers = type("Barriers", (), {"at": np.arange(plan.tile.stages)})
        block = march.Block.at(plan, np.arange(plan.blocks, dtype=np.int32)[:, None])
        strip = march.March(block, sources, results, None, inputs, outputs, barriers)
        steps = strip.first + np.arange((block.end - strip.first).max(), dtype=np.int32)
        taken = steps < block.end
        state.update(active=taken, arrivals=np.zeros(taken.shape, int))
        strip.fetch(steps)
        strip.send(steps)

        # Otherwise the barrier would open early, or never.
        assert (state["arrivals"][taken] == march.scratch(plan)["arrived"].num_arrivals).all()
        for result in results:
            starts, ends = (np.sort(np.concatenate(v)) for v in zip(*result.written, strict=True))
            assert starts[0] == 0 and ends[-1] == result.bytes
            assert (starts[1:] == ends[:-1]).all()  # each byte once

    def check(shape, dtype, **kwargs):
        x = jax.ShapeDtypeStruct(shape, dtype)
        op = pool(x, **kwargs)
        if reason := pallas.refusal(op, x, H100):
            assert "shared memory" in reason
            return False
        with monkeypatch.context() as patch:
            for module, name, fake in [
                (blocks, "fetch", copy),
                (blocks, "send", copy),
                (plgpu, "barrier_arrive", arrive),
                (pl, "when", when),
                # The index arithmetic runs in NumPy, in the same 32 bits.
                (jax.lax, "rem", np.fmod),
                (jax.lax, "div", np.floor_divide),
                (jnp, "minimum", np.minimum),
                (jnp, "maximum", np.maximum),
            ]:
                patch.setattr(module, name, fake)
            check_plan(tiles.forward_plan(op, x, save=True))
            check_plan(tiles.backward_plan(op, x))
        return True

    return check


@pytest.mark.parametrize(("batch", "dtype"), [(1, "float16"), (33, "float32"), (256, "bfloat16")])
def test_real_blocks(check, batch, dtype):
    for block in POOL_LAYERS:
        assert check(block.shape(batch, True), dtype, **block.kwargs(True))


def test_random_shapes_and_geometries(check):
    rng, checked = np.random.default_rng(0), 0
    for _ in range(150):
        batch, height, width, channels = (int(n ** rng.random()) for n in (20, 40, 150, 2048))
        window, strides = rng.integers(1, 5, (2, 2)).tolist()
        checked += check(
            (batch, height + window[0] - 1, width + window[1] - 1, channels),
            rng.choice(["float32", "bfloat16"]),
            size=int(rng.integers(1, 17)),
            window_shape=window,
            strides=np.minimum(strides, 3).tolist(),
            padding=[rng.integers(0, n, 2).tolist() for n in window],
            ceil_mode=bool(rng.integers(2)),
            pool_first=bool(rng.integers(2)),
        )
    assert checked >= 140


def test_the_largest_array(check):
    assert check((2**31 // (96 * 3025) - 1, 55, 55, 96), "bfloat16")


@pytest.mark.parametrize(
    ("shape", "kwargs", "target", "reason"),
    [
        ((8, 96, 55, 55), {"axis": 1}, {}, "channels on the last axis"),
        ((8, 55, 96), {"window_shape": (3,), "strides": 2}, {}, "this call over 1"),
        ((8, 55, 55, 96), {"window_shape": (3, 5)}, {}, "at most 4, and one is 5"),
        ((8, 55, 55, 96), {"size": 17}, {}, "at most 16, and this is 17"),
        ((8, 5, 5, 2561), {}, {}, "at most 2560 channels"),
        ((8000, 55, 55, 96), {}, {}, "32 bits"),
        ((8, 55, 55, 96), {}, {"mapped": True}, "vmap"),
        ((8, 55, 55, 96), {"strides": 4}, {"compute_capability": (12, 0)}, "has 99 KB"),
        ((8, 55, 55, 96), {}, {"compute_capability": (8, 0)}, "Hopper or Blackwell"),
    ],
)
def test_refusals(shape, kwargs, target, reason):
    x = jax.ShapeDtypeStruct(shape, "float32")
    assert reason in pallas.refusal(pool(x, **kwargs), x, dataclasses.replace(H100, **target))


def test_every_real_block_fits_the_smallest_shared_memory():
    target = dataclasses.replace(H100, compute_capability=(12, 0))
    for block in POOL_LAYERS:
        x = jax.ShapeDtypeStruct(block.shape(32, True), "float32")
        assert pallas.refusal(pool(x, **block.kwargs(True)), x, target) is None


def test_constants_in_arrays_are_refused():
    x = jax.ShapeDtypeStruct((8, 55, 55, 96), "float32")
    assert "not JAX arrays" in pallas.refusal(pool(x, beta=jnp.float32(0.75)), x, H100)
