"""How the fused LRN-pool's kernels move data.

A thread block marches down a strip of columns of one image, and at each step:

1. waits for the rows that it fetched some steps ago, and for its last results to have left;
2. computes from those rows into the result buffers, keeping what later steps need in registers;
3. after a barrier, fetches later rows over the ones it has used, and sends its results.

A row of a strip is contiguous, so it is one bulk copy. Threads read past the ends of a row and
of a pixel, always within the row's own buffer, and the kernels mask what they find there.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lrnjax._gpu import blocks
from lrnjax._gpu.tiles import LANES
from lrnjax._ops.pool.pallas.tiles import Image, Plan, Span


@dataclasses.dataclass(frozen=True)
class Region:
    """One thread block's part of the grid. Its steps are the rows from `top`, up to `end`."""

    plan: Plan
    image: jax.Array
    strip: jax.Array
    top: jax.Array
    end: jax.Array

    @classmethod
    def at(cls, plan: Plan, index: jax.Array) -> Region:
        rest, strip = lax.div(index, np.int32(plan.strips)), lax.rem(index, np.int32(plan.strips))
        image, band = lax.div(rest, np.int32(plan.bands)), lax.rem(rest, np.int32(plan.bands))
        top = band * plan.tile.steps
        return cls(plan, image, strip, top, jnp.minimum(top + plan.tile.steps, plan.grid[0]))

    def rows(self, image: Image, step: jax.Array) -> Iterator[tuple[jax.Array, jax.Array]]:
        """The index of each row that is new at `step`, and whether this thread block needs it."""
        rows = image.rows
        for i in range(rows.size - rows.fresh, rows.size):
            row = rows.start(step) + i
            yield row, (row >= jnp.maximum(rows.start(self.top), 0)) & (row < rows.length)

    def holds(self, span: Span) -> jax.Array:
        return (self.strip >= span.strips.start) & (self.strip < span.strips.stop)

    def start(self, image: Image, row: jax.Array, span: Span) -> jax.Array:
        """Where this thread block's part of `row` starts in the flat array."""
        column = image.columns.start(self.strip * self.plan.width) + span.skip
        pixel = (self.image * image.rows.length + row) * image.columns.length + column
        return pixel * self.plan.channels

    def position(self) -> jax.Array:
        """Each thread's column of the grid."""
        return self.strip * self.plan.width + lax.div(blocks.lane(), np.int32(self.plan.runs))

    def place(self) -> jax.Array:
        """Which run of its pixel each thread has."""
        return lax.rem(blocks.lane(), np.int32(self.plan.runs))


@dataclasses.dataclass(frozen=True)
class SharedRow:
    """One row in shared memory. A thread sees the pixels that its position reaches.

    The interpreter cannot reshape a reference, so there the whole row is loaded and reshaped.
    """

    plan: Plan
    image: Image
    buffer: Any
    start: Any
    present: jax.Array  # false if the row is outside the image, or not this thread block's
    interpret: Any

    def read(self, pixel: int, channels: range) -> list[jax.Array]:
        """Each thread's `channels`, counted from its run, in its `pixel`: float32 or int32."""
        dtype = jnp.int32 if self.image.dtype == np.uint8 else jnp.float32
        layout = blocks.layout((self.plan.width, self.plan.runs))
        values = []
        for away, columns in self._by_run(channels):
            ref, shape = self._window(pixel, away)
            runs = ref[...].reshape(shape) if self.interpret else ref.reshape(shape).at
            for column in columns:
                v = runs[:, : self.plan.runs, column]
                v = v if self.interpret else plgpu.load(v, layout=layout, optimized=False)
                values.append(v.reshape(LANES).astype(dtype))
        return values

    def write(self, pixel: int, run: Sequence[jax.Array]) -> None:
        ref, shape = self._window(pixel, 0)
        values = [v.reshape(self.plan.width, self.plan.runs) for v in run]
        if self.interpret:
            new = jnp.stack(values, -1).astype(ref.dtype)
            ref[...] = lax.dynamic_update_slice(ref[...].reshape(shape), new, (0, 0, 0)).ravel()
            return
        for column, value in enumerate(values):
            blocks.write(ref.reshape(shape).at[:, : self.plan.runs, column], value)

    def _by_run(self, channels: range) -> Iterator[tuple[int, list[int]]]:
        run = self.plan.tile.run
        for away in sorted({c // run for c in channels}):
            yield away, [c % run for c in channels if c // run == away]

    def _window(self, pixel: int, away: int) -> tuple[Any, tuple[int, int, int]]:
        """The part from `away` runs past `pixel`, and its shape as (position, run, channel)."""
        plan, stride = self.plan, self.image.columns.stride
        start = self.start + (pixel * plan.channels + away * plan.tile.run)
        ref = self.buffer.at[pl.ds(start, plan.width * stride * plan.channels)]
        return ref, (plan.width, stride * plan.runs, plan.tile.run)


def scratch(plan: Plan) -> dict[str, Any]:
    stages = plan.tile.stages
    fetches = sum(v.rows.fresh for v in plan.operands)
    return {
        "inputs": [plgpu.SMEM((plan.buffer_size(v, stages),), v.dtype) for v in plan.operands],
        "outputs": [plgpu.SMEM((plan.buffer_size(v, 1),), v.dtype) for v in plan.results],
        "arrived": plgpu.Barrier(num_arrivals=fetches, num_barriers=stages),
    }


@dataclasses.dataclass(frozen=True)
class March:
    """One thread block's arrays in device memory, and their buffers."""

    region: Region
    sources: Sequence[Any]
    results: Sequence[Any]
    interpret: Any
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    arrived: Any

    @property
    def first(self) -> jax.Array:
        """The first step. Steps before `top` only read the rows that its windows share."""
        return self.region.top - max(v.rows.overlaps for v in self.region.plan.operands)

    def begin(self) -> None:
        """Starts the first fetches."""
        end = jnp.minimum(self.first + self.region.plan.tile.stages, self.region.end)
        lax.fori_loop(self.first, end, lambda step, _: self.fetch(step), None)

    def run(self, compute: Callable[..., Any], carry: Any) -> Any:
        """Repeats `carry = compute(step, operand_rows, result_rows, carry)`."""
        plan = self.region.plan

        def advance(step: jax.Array, carry: Any) -> Any:
            stage = self._stage(step)
            operands = self._rows(plan.operands, self.inputs, step, stage)
            results = self._rows(plan.results, self.outputs, step, 0)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.barrier_wait(self.arrived.at[stage])
            carry = compute(step, operands, results, carry)
            blocks.synchronize()
            later = step + plan.tile.stages
            pl.when(later < self.region.end)(lambda: self.fetch(later))
            self.send(step)
            plgpu.commit_smem_to_gmem_group()
            return carry

        carry = lax.fori_loop(self.first, self.region.end, advance, carry)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # shared memory must outlive the copies
        return carry

    def fetch(self, step: jax.Array) -> None:
        stage = self._stage(step)
        arrived = self.arrived.at[stage]

        def copy(source: Any, start: Any, buffer: Any, offset: Any, size: int) -> None:
            size = blocks.fetchable(size, buffer.dtype.itemsize)
            source, buffer = source.at[pl.ds(start, size)], buffer.at[pl.ds(offset, size)]
            blocks.fetch(source, buffer, arrived, may_overrun=True)

        arrays = self.region.plan.operands, self.sources, self.inputs
        self._copies(*arrays, step, stage, copy, lambda: plgpu.barrier_arrive(arrived))

    def send(self, step: jax.Array) -> None:
        def copy(result: Any, start: Any, buffer: Any, offset: Any, size: int) -> None:
            blocks.send(buffer.at[pl.ds(offset, size)], result.at[pl.ds(start, size)])

        arrays = self.region.plan.results, self.results, self.outputs
        self._copies(*arrays, step, 0, copy, lambda: None)

    def _copies(
        self,
        images: Sequence[Image],
        arrays: Sequence[Any],
        buffers: Sequence[Any],
        step: jax.Array,
        stage: Any,
        copy: Callable[..., None],
        skip: Callable[[], None],
    ) -> None:
        """Calls `copy` for each row of the step that is present, and `skip` for the others."""
        region, plan = self.region, self.region.plan
        for image, array, buffer in zip(images, arrays, buffers, strict=True):
            for i, (row, present) in enumerate(region.rows(image, step)):
                absent: Any = True
                for span in plan.spans(image):
                    if span.pixels:
                        offset = self._offset(image, stage, i) + span.skip * plan.channels
                        where = array, region.start(image, row, span), buffer, offset
                        here = present & region.holds(span)
                        pl.when(here)(functools.partial(copy, *where, span.pixels * plan.channels))
                        absent &= ~here
                pl.when(absent)(skip)

    def _rows(
        self, images: Sequence[Image], buffers: Sequence[Any], step: jax.Array, stage: Any
    ) -> list[list[SharedRow]]:
        region = self.region
        return [
            [
                SharedRow(
                    region.plan, v, buffer, self._offset(v, stage, i), present, self.interpret
                )
                for i, (_, present) in enumerate(region.rows(v, step))
            ]
            for v, buffer in zip(images, buffers, strict=True)
        ]

    def _stage(self, step: jax.Array) -> jax.Array:
        return lax.rem(step - self.first, np.int32(self.region.plan.tile.stages))

    def _offset(self, image: Image, stage: Any, row: int) -> Any:
        plan = self.region.plan
        return (stage * image.rows.fresh + row) * plan.row_size(image) + plan.margin(image)
