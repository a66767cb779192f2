"""The kernel for channels first, where maps are large.

A thread block takes a strip of pixels from one run of channels and its halo, with one copy for
each channel. A thread takes one pixel and walks down the channels. A neighbouring thread block
fetches the same halo at about the same time, so the L2 cache can serve it.

Copies must be 16-byte aligned, and with 55 x 55 pixels most channels are not. So the arrays are
taken as flat, with an element's neighbours at multiples of `inner`. A thread block fetches the
aligned span around each strip. It owns, and writes, from the first 16-byte boundary in its strip
to the first in the next strip. That takes up to 7 extra threads, which after a channel's last
strip have the first pixels of the next channel. Only what lies outside the image needs a mask.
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
from lrnjax._gpu.tiles import LANES, round_up
from lrnjax._ops.lrn.pallas.maths import Formula, Halo
from lrnjax._ops.lrn.pallas.tiles import Strip


def call(
    formula: Formula, operands: Sequence[jax.Array], tile: Strip, interpret: Any
) -> Sequence[jax.Array]:
    _, channels, inner = operands[0].shape
    size, itemsize, run = operands[0].size, operands[0].dtype.itemsize, tile.run
    vector = 16 // itemsize
    slack = vector if inner % vector else 0
    width = round_up(pl.cdiv(inner, pl.cdiv(inner, tile.pixels - 2 * slack)), vector)
    strips = pl.cdiv(inner, width)
    lanes = round_up(min(width, inner) + max(slack - 1, 0), LANES)
    span = blocks.fetchable(width + 2 * slack, itemsize)  # fetched for each channel
    pitch = lanes + slack  # of the results in shared memory
    apply = formula.with_roots(roots.for_layout(blocks.layout(), interpret))

    def at_edge(channel: int) -> bool:
        """Whether this channel of a run can reach outside the image."""
        return channel < 0 or channel * inner + (strips - 1) * width + span > run * inner

    def body(
        block: Any, sources: Any, results: Any, inputs: Any, outputs: Any, arrived: Any
    ) -> None:
        strip, group = lax.rem(block, np.int32(strips)), lax.div(block, np.int32(strips))
        origin = group * (run * inner) + strip * width  # aligned, as both factors are
        in_image = lax.rem(origin, np.int32(channels * inner))

        def locate(halo: Halo, channel: int) -> tuple[Any, int, Any]:
            """Where a channel's copy starts, where it lands, and where the strip then begins."""
            slot, skew = lanes + (halo.before + channel) * span, channel * inner % vector
            wanted = origin + (channel * inner - skew)
            if not at_edge(channel):
                return wanted, slot, slot + skew
            # Move a copy that would leave the array back inside. What it then misses is masked.
            start = jnp.clip(wanted, 0, max(size - span, 0))
            return start, slot, slot + jnp.clip(wanted - start + skew, -lanes, span)

        def fetch(source: Any, buffer: Any, halo: Halo, channel: int) -> None:
            start, slot, _ = locate(halo, channel)
            blocks.fetch(source.at[pl.ds(start, span)], buffer.at[pl.ds(slot, span)], arrived)

        buffers = list(zip(sources, inputs, formula.halos, strict=True))
        blocks.share_among_warps(fetch, [(*b, c) for b in buffers for c in b[2].around(run)])
        offsets = [{c: locate(halo, c)[2] for c in halo.around(run)} for halo in formula.halos]

        def step(first: jax.Array) -> None:
            place = in_image + first + blocks.lane()

            def read(buffer: Any, halo: Halo, channel: int, offset: Any) -> jax.Array:
                value = blocks.read(buffer.at[pl.ds(first + offset, LANES)])
                if not at_edge(channel):
                    return value
                inside = place < (channels - channel) * inner
                if channel < 0:
                    inside &= place >= -channel * inner
                return jnp.where(inside, value, np.float32(halo.fill))

            runs = [
                [read(buffer, halo, *item) for item in offset.items()]
                for buffer, halo, offset in zip(inputs, formula.halos, offsets, strict=True)
            ]
            for buffer, values in zip(outputs, apply(*runs), strict=True):
                for channel, value in enumerate(values):
                    offset = channel * pitch + channel * inner % vector
                    blocks.write(buffer.at[pl.ds(first + offset, LANES)], value)

        blocks.compute(lanes, arrived, step)

        def send_channel(buffer: Any, result: Any, channel: int, pixels: int) -> None:
            begin = round_up(channel * inner, vector)
            offset = channel * pitch + round_up(channel * inner % vector, vector)
            if n := round_up(channel * inner + pixels, vector) - begin:
                blocks.send(buffer.at[pl.ds(offset, n)], result.at[pl.ds(origin + begin, n)])

        def send(pixels: int) -> None:
            pairs = zip(outputs, results, strict=True)
            blocks.share_among_warps(
                send_channel, [(*p, c, pixels) for p in pairs for c in range(run)]
            )

        last = inner - (strips - 1) * width
        if strips > 1 and last != width:
            lax.cond(strip < strips - 1, lambda: send(width), lambda: send(last))
        else:
            send(last)

    fetched = [len(halo.around(run)) for halo in formula.halos]
    dtypes = formula.result_dtypes(operands[0].dtype)
    return blocks.launch(
        body,
        [blocks.at_least(span, v.reshape(size)) for v in operands],
        [jax.ShapeDtypeStruct((size,), dtype) for dtype in dtypes],
        name=f"{formula.name}_strips",
        blocks=size // (run * inner) * strips,
        fetches=sum(fetched),
        operand_buffers=[(n * span + 2 * lanes,) for n in fetched],
        result_buffers=[(run * pitch,)] * len(dtypes),
        flops=formula.flops * size,
        transcendentals=2 * size,
        interpret=interpret,
    )
