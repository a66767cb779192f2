"""The fused LRN-pool's forward kernel. A position is a pooling window.

A thread takes the maximum along each row of its window, and then over the rows. Unless the pooling
comes first, it normalizes each pixel as it reads it, so a column that two windows share is
normalized twice. For the backward pass it saves one byte for each result: the tap that won.

In place of padding a thread reads the nearest pixel again, with that pixel's tap.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lrnjax._core.op import Residuals, Target
from lrnjax._gpu import mosaic
from lrnjax._gpu.runs import Run
from lrnjax._gpu.threads import clamp
from lrnjax._ops.pool.op import Pool
from lrnjax._ops.pool.pallas.march import RUN, March, activation, formula_of


class _Best(NamedTuple):
    """Each channel's maximum so far, and its tap, counted as if the window started in row 0."""

    values: Run
    taps: Run


def plan_forward(op: Pool, x: Any) -> March:
    (window,) = op.lrn.windows
    height, width = op.result_types(x)[0].shape[-3:-1]
    # Normalizing 16-bit pixels takes longer than loading them, and longer runs need fewer shuffles.
    run = 2 * RUN if x.dtype.itemsize == 2 and not op.pool_first else RUN
    return March.over(x, height, width, reach=max(window.before, window.after), run=run)


def forward(op: Pool, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    march, formula, types = plan_forward(op, x), formula_of(op), op.result_types(x)
    (height, width), pooled_height = x.shape[-3:-1], types[0].shape[-3]
    vertical, horizontal = op.windows

    def body(thread: jax.Array, operands: Sequence[Any], results: Sequence[Any]) -> None:
        lane, image, top, position = march.locate(thread)
        bias = None if op.bias is None else lane.load(operands[1], 0)
        left = position * horizontal.stride - horizontal.before
        columns = [clamp(left + j, width) for j in range(horizontal.size)]

        def normalized(u: Run) -> Run:
            return formula.forward(u, lane.extend)[0]

        def load(row: jax.Array) -> list[tuple[Run, jax.Array]]:
            row = clamp(row, height)
            first_pixel, first_tap = (image * height + row) * width, row * horizontal.size - left
            return [(lane.load(operands[0], first_pixel + j), first_tap + j) for j in columns]

        def candidate(pixel: Run, tap: jax.Array) -> _Best:
            u = activation(op, pixel, bias)
            return _Best(u if op.pool_first else normalized(u), dict.fromkeys(u, tap))

        def best_in_row(pixels: list[tuple[Run, jax.Array]]) -> _Best:
            return functools.reduce(_first_maximum, (candidate(*pixel) for pixel in pixels))

        def finish(row: jax.Array, rows: list[_Best], _: None) -> None:
            pooled, taps = functools.reduce(_first_maximum, rows)
            first_tap = (row * vertical.stride - vertical.before) * horizontal.size
            winner = {c: tap - first_tap for c, tap in taps.items()}
            y = normalized(pooled) if op.pool_first else pooled
            pixel = (image * pooled_height + row) * march.width + position
            for ref, run in zip(results, (y, winner, pooled), strict=False):
                lane.store(ref, pixel, run, row < pooled_height)

        march.run(top, vertical, load, best_in_row, finish, None)

    normalizations = (types[0] if op.pool_first else x).size
    y, *residuals = mosaic.launch(
        body,
        [x] if op.bias is None else [x, op.bias],
        types if save else types[:1],
        name="lrn_pool_forward",
        threads=march.threads,
        flops=(formula.size + 4) * normalizations + types[0].size * vertical.size * horizontal.size,
    )
    return y, tuple(residuals)


def _first_maximum(earlier: _Best, later: _Best) -> _Best:
    """The earlier one wins a tie, and a NaN counts as the largest value."""
    values, taps = {}, {}
    for c, a in earlier.values.items():
        b = later.values[c]
        values[c] = jnp.maximum(a, b)
        taps[c] = jnp.where((a >= b) | (a != a), earlier.taps[c], later.taps[c])
    return _Best(values, taps)
