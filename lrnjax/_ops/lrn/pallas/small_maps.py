"""The kernel for channels first, where a whole run of channels fits in shared memory.

A run and its halo are contiguous, so one copy fetches them and one sends the results. A thread
block takes one, two or four runs, each in its own row of the buffers, and divides its threads among
them. A thread takes one pixel and walks down the channels. The last step moves back to end at the
last pixel, and so computes some pixels again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from lrnjax._gpu import blocks, roots
from lrnjax._gpu.tiles import GROUP, LANES, round_up
from lrnjax._ops.lrn.pallas.maths import Formula, Halo
from lrnjax._ops.lrn.pallas.tiles import Maps


def call(
    formula: Formula, operands: Sequence[jax.Array], tile: Maps, interpret: Any
) -> Sequence[jax.Array]:
    x, run, width = operands[0], tile.run, tile.width
    _, channels, inner = x.shape
    rows, length, per_image = LANES // width, run * inner, channels // run
    apply = formula.with_roots(roots.for_layout(blocks.layout((rows, width)), interpret))

    def margin(halo: Halo) -> int:
        """Where the run begins in its row."""
        return round_up(halo.before * inner, GROUP)

    def span(halo: Halo, skipped: int = 0) -> int:
        n = margin(halo) - skipped + length + halo.after * inner
        return blocks.fetchable(n, x.dtype.itemsize)

    def body(
        block: Any, sources: Any, results: Any, inputs: Any, outputs: Any, arrived: Any
    ) -> None:
        origin = block * (rows * length)

        def fetch(first_block: bool) -> None:
            for source, buffer, halo in zip(sources, inputs, formula.halos, strict=True):
                for row in range(rows):
                    start = row * length - margin(halo)
                    skipped = max(-start, 0) if first_block else 0  # it lies before the array
                    n = span(halo, skipped)
                    part = source.at[pl.ds(origin + (start + skipped), n)]
                    blocks.fetch(part, buffer.at[row, pl.ds(skipped, n)], arrived, may_overrun=True)

        lax.cond(block == 0, lambda: fetch(True), lambda: fetch(False))

        def step(first: jax.Array) -> None:
            place = lax.rem(block * rows + blocks.lane((rows, width)), np.int32(per_image))
            if inner % width:
                pl.when(first > inner - width)(blocks.synchronize)  # before writing pixels again
                first = jnp.minimum(first, inner - width)

            def read(buffer: Any, halo: Halo, channel: int) -> jax.Array:
                pixels = pl.ds(first + (margin(halo) + channel * inner), width)
                return halo.mask(
                    blocks.read(buffer.at[:, pixels]), place, channel // run, per_image
                )

            runs = [
                [read(buffer, halo, channel) for channel in halo.around(run)]
                for buffer, halo in zip(inputs, formula.halos, strict=True)
            ]
            for buffer, values in zip(outputs, apply(*runs), strict=True):
                for channel, value in enumerate(values):
                    blocks.write(buffer.at[:, pl.ds(first + channel * inner, width)], value)

        blocks.compute(round_up(inner, width), arrived, step, width)

        for buffer, result in zip(outputs, results, strict=True):
            for row in range(rows):
                blocks.send(buffer.at[row], result.at[pl.ds(origin + row * length, length)])

    dtypes = formula.result_dtypes(x.dtype)
    spare = blocks.fetchable(1, x.dtype.itemsize)  # thread block 0 rounds its copies up further
    return blocks.launch(
        body,
        [v.reshape(x.size) for v in operands],
        [jax.ShapeDtypeStruct((x.size,), dtype) for dtype in dtypes],
        name=f"{formula.name}_small_maps",
        blocks=x.size // (rows * length),
        fetches=rows * len(operands),
        operand_buffers=[(rows, span(halo) + spare) for halo in formula.halos],
        result_buffers=[(rows, length)] * len(dtypes),
        flops=formula.flops * x.size,
        transcendentals=2 * x.size,
        interpret=interpret,
    )
