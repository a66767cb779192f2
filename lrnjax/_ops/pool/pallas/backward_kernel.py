"""The fused LRN-pool's backward kernel. A position is one stride of the input, along each axis.

A thread reads the windows that hold any of its pixels. Each pixel gets the cotangents of the
windows whose maximum it was. LRN's gradient is applied after that, or with `pool_first` before.
Each thread also sums its own `dx` for the bias's gradient, and XLA adds those sums up.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._gpu import mosaic
from lrnjax._gpu.runs import Run
from lrnjax._gpu.threads import clamp
from lrnjax._ops.pool.op import Pool, PoolWindow
from lrnjax._ops.pool.pallas.march import RUN, March, activation, formula_of

_NO_TAP = -1  # equals no winner


class _PooledOutput(NamedTuple):
    """One output of the pooling: its cotangents, its winning taps, and whether it is in bounds."""

    cotangents: Run
    winners: Run
    exists: jax.Array


def plan_backward(op: Pool, x: Any) -> March:
    height, width = (-(-(x.shape[w.axis] + w.before) // w.stride) for w in op.windows)
    return March.over(x, height, width, reach=op.lrn.taps - 1, run=RUN)


def backward(
    op: Pool,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    march, formula = plan_backward(op, x), formula_of(op)
    (height, width), (pooled_height, pooled_width) = x.shape[-3:-1], g.shape[-3:-1]
    vertical, horizontal = op.windows
    # How many earlier windows overlap the one that starts at a position, along each axis.
    above, beside = (w.overlap - 1 for w in op.windows)
    arrays = [g, *residuals] if op.pool_first else [g, *residuals, x, *jax.tree.leaves(op.bias)]

    def body(thread: jax.Array, operands: Sequence[Any], results: Sequence[Any]) -> None:
        lane, image, top, position = march.locate(thread)
        bias = lane.load(operands[3], 0) if len(operands) > 3 else None
        zeros = dict.fromkeys(range(march.runs.length), jnp.float32(0))

        def pixel_at(row: jax.Array, column: jax.Array, shape: tuple[int, int]) -> tuple[Any, Any]:
            """A flat index, clamped to images of `shape`, and whether it was in bounds."""
            i, j = clamp(row, shape[0]), clamp(column, shape[1])
            return (image * shape[0] + i) * shape[1] + j, (i == row) & (j == column)

        def gradient(u: Run, dv: Run) -> Run:
            """Takes the cotangent `dv` back through LRN and the ReLU."""
            du = formula.backward(u, dv, None, lane.extend)
            return {c: jnp.where(u[c] == 0, 0.0, d) for c, d in du.items()} if op.relu else du

        def load(row: jax.Array) -> list[tuple[list[Run], jax.Array]]:
            """The windows of this row that hold the thread's pixels, from right to left."""
            shape, refs = (pooled_height, pooled_width), operands[: 1 + len(residuals)]
            places = [pixel_at(row, position - n, shape) for n in range(beside + 1)]
            return [([lane.load(ref, pixel) for ref in refs], exists) for pixel, exists in places]

        def prepare(loaded: list[tuple[list[Run], jax.Array]]) -> list[_PooledOutput]:
            return [
                _PooledOutput(gradient(pooled[0], dy) if op.pool_first else dy, winners, exists)
                for (dy, winners, *pooled), exists in loaded
            ]

        def gathered(rows: list[list[_PooledOutput]], i: int, j: int) -> Run:
            """The cotangent of the pixel at row `i` and column `j` of the position."""
            sums = None
            for m, row in enumerate(range(i, vertical.size, vertical.stride)):
                for n, column in enumerate(range(j, horizontal.size, horizontal.stride)):
                    sums = _add_winners(sums, rows[above - m][n], row * horizontal.size + column)
            return sums or zeros

        def finish(row: jax.Array, rows: list[list[_PooledOutput]], total: Run) -> Run:
            first_row = row * vertical.stride - vertical.before
            first_column = position * horizontal.stride - horizontal.before
            offsets = list(itertools.product(range(vertical.stride), range(horizontal.stride)))
            places = [
                pixel_at(first_row + i, first_column + j, (height, width)) for i, j in offsets
            ]
            inputs = [{} if op.pool_first else lane.load(operands[2], pixel) for pixel, _ in places]
            for (i, j), (pixel, exists), values in zip(offsets, places, inputs, strict=True):
                dx = gathered(rows, i, j)  # 0 outside the image, where no window has a winner
                if not op.pool_first:
                    dx = gradient(activation(op, values, bias), dx)
                lane.store(results[0], pixel, dx, exists)
                total = {c: v + dx[c] for c, v in total.items()}
            return total

        rows_of_windows = PoolWindow(vertical.axis, size=above + 1, stride=1, before=above, after=0)
        total = march.run(top, rows_of_windows, load, prepare, finish, zeros)
        if wrt:
            lane.store(results[1], lane.pixel, total)

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype)]
    if wrt:
        types.append(jax.ShapeDtypeStruct((march.runs.pixels, x.shape[-1]), jnp.float32))
    normalizations = (g if op.pool_first else x).size
    flops = (2 * formula.size + 10) * normalizations + g.size * vertical.size * horizontal.size
    dx, *sums = mosaic.launch(
        body, arrays, types, name="lrn_pool_backward", threads=march.threads, flops=flops
    )
    return {"bias": sums[0].sum(0)} if wrt else {}, dx


def _add_winners(sums: Run | None, result: _PooledOutput, tap: int) -> Run:
    """Adds the result's cotangent in the channels where `tap` won."""
    wanted = jnp.where(result.exists, jnp.int32(tap), _NO_TAP)
    won = {c: winner == wanted for c, winner in result.winners.items()}
    if sums is None:
        return {c: jnp.where(won[c], g, 0.0) for c, g in result.cotangents.items()}
    return {c: jnp.where(won[c], sums[c] + g, sums[c]) for c, g in result.cotangents.items()}
