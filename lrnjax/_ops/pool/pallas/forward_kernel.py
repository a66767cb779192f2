"""The fused LRN-pool's forward kernel. A position is a pooling window.

A thread takes the maximum along each new row of its window, and keeps those that the window below
shares. Unless the pooling comes first, it normalizes each pixel as it reads it: columns that two
windows share are normalized twice, and so nothing passes between threads. For the backward pass it
saves one byte for each result: the tap that won.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from lrnjax._gpu import kernel
from lrnjax._ops.lrn.pallas.maths import Formula, Run
from lrnjax._ops.pool.op import Pool
from lrnjax._ops.pool.pallas import march
from lrnjax._ops.pool.pallas.march import March, Region, SharedRow
from lrnjax._ops.pool.pallas.threads import Thread, full
from lrnjax._ops.pool.pallas.tiles import Plan

_LOWEST = np.float32(-np.inf)


class Best(NamedTuple):
    """The maximum so far in each channel, and the tap that gave it: none if nothing is saved."""

    values: Run
    taps: Run


def call(
    op: Pool,
    formula: Formula,
    plan: Plan,
    x: jax.Array,
    bias: Sequence[jax.Array],
    interpret: Any,
) -> list[jax.Array]:
    """Takes and returns flat arrays. `bias` holds one array or none."""
    (image,) = plan.operands
    rows, columns = image.rows, image.columns
    saving = len(plan.results) > 1

    def body(index: jax.Array, sources: Any, results: Any, **buffers: Any) -> None:
        strip = March(Region.at(plan, index), sources[:1], results, interpret, **buffers)
        strip.begin()
        thread = Thread(op, formula, strip.region, sources[1] if bias else None, interpret)
        count = len(thread.channels) if op.pool_first else thread.run
        taps = thread.run if saving else 0
        # Padding is -inf, and counts as the window's first real tap. So it never wins.
        left = jnp.maximum(-thread.column(image, 0), 0)
        padding = Best(full(count, _LOWEST), full(taps, left))

        def normalized(u: Run) -> Run:
            return thread.apply(thread.masked(u, thread.halo))[0]

        def candidate(row: SharedRow, j: int) -> Best:
            values = thread.activation(row, j)
            values = values if op.pool_first else normalized(values)
            if j < columns.before or columns.start(plan.grid[1] - 1) + j >= columns.length:
                inside = thread.inside(image, j)
                values = [jnp.where(inside, v, _LOWEST) for v in values]
            return Best(
                values, full(taps, jnp.maximum(left, j) if j < columns.before else np.int32(j))
            )

        def best_of(candidates: Sequence[Best]) -> Best:
            offset = thread.halo.before if op.pool_first else 0
            return functools.reduce(functools.partial(_first_maximum, offset=offset), candidates)

        def along(row: SharedRow) -> Best:
            return best_of([candidate(row, j) for j in range(columns.size)])

        def compute(step: jax.Array, operands: Any, outputs: Any, shared: list[Best]) -> list[Best]:
            window = shared + [
                lax.cond(row.present, functools.partial(along, row), lambda: padding)
                for row in operands[0]
            ]

            @pl.when(outputs[0][0].present)
            def _() -> None:
                top = jnp.maximum(-rows.start(step), 0)
                starts = [
                    (jnp.maximum(top, i) if i < rows.before else i) * columns.size
                    for i in range(rows.size)
                ]
                pairs = zip(window, starts, strict=True)
                pooled, winner = best_of(
                    [Best(v.values, [t + n for t in v.taps]) for v, n in pairs]
                )
                y = normalized(pooled) if op.pool_first else pooled
                for (row,), run in zip(
                    outputs, (y, winner, thread.without_halo(pooled)), strict=False
                ):
                    row.write(0, run)

            return window[rows.fresh :]

        strip.run(compute, [padding] * (rows.size - rows.fresh))

    normalizations = plan.size(plan.results[0] if op.pool_first else image)
    comparisons = plan.size(plan.results[0]) * rows.size * columns.size
    return kernel.call(
        body,
        [x, *bias],
        [jax.ShapeDtypeStruct((plan.size(v),), v.dtype) for v in plan.results],
        name="lrn_pool_forward",
        blocks=plan.blocks,
        scratch=march.scratch(plan),
        flops=formula.flops * normalizations + comparisons,
        transcendentals=2 * normalizations,
        interpret=interpret,
    )


def _first_maximum(earlier: Best, later: Best, offset: int) -> Best:
    """A NaN is the largest value. The taps are those of the values from `offset` on."""
    values = [jnp.maximum(a, b) for a, b in zip(earlier.values, later.values, strict=True)]
    rivals = zip(earlier.values[offset:], later.values[offset:], earlier.taps, later.taps)  # noqa: B905
    return Best(values, [jnp.where((a >= b) | (a != a), s, t) for a, b, s, t in rivals])
