"""The kernel for channels last.

A thread block takes whole pixels, so its share of each array is one contiguous copy with no halo.
In shared memory that is a matrix with one run in each row. A thread reads its row and the ends of
the rows beside it, and masks the ends that belong to another pixel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from lrnjax._gpu import blocks, roots
from lrnjax._gpu.tiles import LANES, round_up
from lrnjax._ops.lrn.pallas.maths import Formula, Halo
from lrnjax._ops.lrn.pallas.tiles import Pixels


def call(
    formula: Formula, operands: Sequence[jax.Array], tile: Pixels, interpret: Any
) -> Sequence[jax.Array]:
    pixels, channels, _ = operands[0].shape
    run, per_pixel = tile.run, channels // tile.run
    total = pixels * per_pixel
    rows = min(max(tile.runs // per_pixel, 1), pixels) * per_pixel
    count = pl.cdiv(total, rows)
    lanes = round_up(rows, LANES)
    span = blocks.fetchable(rows, run * operands[0].dtype.itemsize)
    margin = pl.cdiv(max(max(halo.before, halo.after) for halo in formula.halos), run)
    apply = formula.with_roots(roots.for_layout(blocks.layout(), interpret))

    def body(
        block: Any, sources: Any, results: Any, inputs: Any, outputs: Any, arrived: Any
    ) -> None:
        for source, buffer in zip(sources, inputs, strict=True):
            part = source.at[pl.ds(block * rows, span)]
            blocks.fetch(part, buffer.at[pl.ds(margin, span)], arrived, may_overrun=True)

        def step(first: jax.Array) -> None:
            place = lax.rem(first + blocks.lane(), np.int32(per_pixel))

            def read(buffer: Any, halo: Halo, channel: int) -> jax.Array:
                row, column = divmod(channel, run)
                value = blocks.read(buffer.at[pl.ds(first + (margin + row), LANES), column])
                return halo.mask(value, place, row, per_pixel)

            runs = [
                [read(buffer, halo, channel) for channel in halo.around(run)]
                for buffer, halo in zip(inputs, formula.halos, strict=True)
            ]
            for buffer, values in zip(outputs, apply(*runs), strict=True):
                for column, value in enumerate(values):
                    blocks.write(buffer.at[pl.ds(first, LANES), column], value)

        blocks.compute(lanes, arrived, step)

        def send(n: int) -> None:
            for buffer, result in zip(outputs, results, strict=True):
                blocks.send(buffer.at[pl.ds(0, n)], result.at[pl.ds(block * rows, n)])

        if total % rows:
            lax.cond(block < count - 1, lambda: send(rows), lambda: send(total % rows))
        else:
            send(rows)

    dtypes = formula.result_dtypes(operands[0].dtype)
    return blocks.launch(
        body,
        [v.reshape(total, run) for v in operands],
        [jax.ShapeDtypeStruct((total, run), dtype) for dtype in dtypes],
        name=f"{formula.name}_channels_last",
        blocks=count,
        fetches=len(operands),
        operand_buffers=[(lanes + 2 * margin, run)] * len(operands),
        result_buffers=[(lanes, run)] * len(dtypes),
        flops=formula.flops * total * run,
        transcendentals=2 * total * run,
        interpret=interpret,
    )
