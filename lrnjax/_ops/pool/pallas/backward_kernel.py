"""The fused LRN-pool's backward kernel. A position is one stride of the input, along each axis.

A thread reads the windows that start in its row of positions and hold some of its columns. It
hands each cotangent to the tap that won, finishes its own rows, and keeps the sums for the rows
below. LRN's gradient comes before that if the pooling came first, and otherwise after it. Each
thread also sums its own `dx` for the bias's gradient, and XLA adds those sums up.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._gpu import blocks, kernel
from lrnjax._gpu.tiles import LANES
from lrnjax._ops.lrn.pallas.maths import Formula, Run
from lrnjax._ops.pool.op import Pool
from lrnjax._ops.pool.pallas import march
from lrnjax._ops.pool.pallas.march import March, Region, SharedRow
from lrnjax._ops.pool.pallas.threads import Thread, full
from lrnjax._ops.pool.pallas.tiles import Plan

_ZERO = np.float32(0)
_NO_TAP = np.int32(-1)


class PooledWindow(NamedTuple):
    """One pooling window: its cotangents, its winners, and whether there is such a window."""

    cotangents: Run
    winners: Run
    real: jax.Array


def call(
    op: Pool,
    formula: Formula,
    plan: Plan,
    operands: Sequence[jax.Array],
    bias: Sequence[jax.Array],
    *,
    sum_for_bias: bool,
    interpret: Any,
) -> list[jax.Array]:
    """Takes flat arrays. Returns `dx`, flat, and with `sum_for_bias` each thread's sum of it."""
    vertical, horizontal = op.windows
    pooled, (image,) = plan.operands[0], plan.results
    overlaps, mirrored = pooled.columns.overlaps, formula.halos[1]

    def body(index: jax.Array, sources: Any, results: Any, **buffers: Any) -> None:
        strip = March(Region.at(plan, index), sources[:3], results[:1], interpret, **buffers)
        strip.begin()
        thread = Thread(op, formula, strip.region, sources[3] if bias else None, interpret)
        channels = range(thread.run) if op.pool_first else mirrored.around(thread.run)
        zeros = full(len(channels), _ZERO)

        def gradient(u: Run, g: Run) -> Run:
            """The gradient through the normalization and the ReLU."""
            (du,) = thread.apply(thread.masked(u, thread.halo), thread.masked(g, mirrored))
            if not op.relu:
                return du
            pairs = zip(thread.without_halo(u), du, strict=True)
            return [jnp.where(v == 0, _ZERO, d) for v, d in pairs]

        def read_window(
            g: SharedRow, winner: SharedRow, normalized: SharedRow, pixel: int
        ) -> PooledWindow:
            cotangents: Run = g.read(pixel, mirrored.around(thread.run))
            if op.pool_first:
                cotangents = gradient(normalized.read(pixel, thread.channels), cotangents)
            real = thread.inside(pooled, pixel) & g.present
            return PooledWindow(cotangents, winner.read(pixel, channels), real)

        def compute(_step: jax.Array, inputs: Any, outputs: Any, carry: Any) -> Any:
            (g,), (winner,), normalized = inputs
            above, total = carry
            # From the thread's own window leftwards.
            windows = [
                read_window(g, winner, normalized[0], overlaps - n) for n in range(overlaps + 1)
            ]

            def gathered(i: int, j: int) -> Run:
                """The cotangent of the pixel at row `i` and column `j` from the position."""
                sums = above[i][j] if i < len(above) else None
                for n, column in enumerate(range(j, horizontal.size, horizontal.stride)):
                    if i < vertical.size:
                        sums = _add_winners(sums, windows[n], i * horizontal.size + column)
                return sums or zeros

            def finish(i: int, row: SharedRow, total: Run) -> Run:
                for j in range(horizontal.stride):
                    dx = gathered(i, j)
                    if not op.pool_first:
                        dx = gradient(thread.activation(normalized[i], j), dx)
                    row.write(j, dx)
                    inside = thread.inside(image, j)
                    total = [jnp.where(inside, t + d, t) for t, d in zip(total, dx, strict=False)]
                return total

            for i, row in enumerate(outputs[0]):
                total = lax.cond(row.present, functools.partial(finish, i, row), lambda t: t, total)
            below = range(vertical.stride, vertical.size)
            return [[gathered(i, j) for j in range(horizontal.stride)] for i in below], total

        above = [[zeros] * horizontal.stride] * (vertical.size - vertical.stride)
        _, total = strip.run(compute, (above, full(thread.run if sum_for_bias else 0, _ZERO)))
        for channel, value in enumerate(total):
            kernel.store(results[1].at[index, :, channel], value, blocks.layout(), interpret)

    types = [jax.ShapeDtypeStruct((plan.size(image),), image.dtype)]
    if sum_for_bias:
        types.append(jax.ShapeDtypeStruct((plan.blocks, LANES, plan.tile.run), jnp.float32))
    normalizations = plan.size(pooled if op.pool_first else image)
    return kernel.call(
        body,
        [*operands, *bias],
        types,
        name="lrn_pool_backward",
        blocks=plan.blocks,
        scratch=march.scratch(plan),
        flops=formula.flops * normalizations + plan.size(pooled) * vertical.size * horizontal.size,
        transcendentals=2 * normalizations,
        interpret=interpret,
    )


def _add_winners(sums: Run | None, window: PooledWindow, tap: int) -> Run:
    """Adds the window's cotangent in the channels where `tap` won."""
    wanted = jnp.where(window.real, np.int32(tap), _NO_TAP)
    pairs = list(zip(window.winners, window.cotangents, strict=True))
    if sums is None:
        return [jnp.where(winner == wanted, g, _ZERO) for winner, g in pairs]
    return [jnp.where(w == wanted, s + g, s) for (w, g), s in zip(pairs, sums, strict=True)]
