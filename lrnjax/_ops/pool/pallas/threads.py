"""What a thread does alike in both of the fused LRN-pool's kernels.

Its values are runs of channels, as in LRN's `maths`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from lrnjax._gpu import blocks, kernel, roots
from lrnjax._gpu.tiles import LANES
from lrnjax._ops.lrn.pallas.maths import Formula, Halo, Run
from lrnjax._ops.pool.op import Pool
from lrnjax._ops.pool.pallas.march import Region, SharedRow
from lrnjax._ops.pool.pallas.tiles import Image


class Thread:
    """A thread has the same channels at every step, so it keeps their bias in registers."""

    def __init__(
        self, op: Pool, formula: Formula, region: Region, bias: Any | None, interpret: Any
    ) -> None:
        self.plan, self.run, self.relu = region.plan, region.plan.tile.run, op.relu
        self.position, self.place = region.position(), region.place()
        self.halo = formula.halos[0]
        self.channels = self.halo.around(self.run)
        self.apply = formula.with_roots(roots.for_layout(blocks.layout(), interpret))
        self.bias = None if bias is None else self._gather(bias, interpret)

    def activation(self, row: SharedRow, pixel: int) -> Run:
        """`relu(x + bias)` on the run and its halo, which is not masked yet."""
        u = row.read(pixel, self.channels)
        if self.bias is not None:
            u = [v + b for v, b in zip(u, self.bias, strict=True)]
        return [jnp.maximum(v, np.float32(0)) for v in u] if self.relu else u

    def masked(self, values: Run, halo: Halo) -> Run:
        """With 0 in the channels that belong to another pixel."""
        pairs = zip(values, halo.around(self.run), strict=True)
        return [halo.mask(v, self.place, c // self.run, self.plan.runs) for v, c in pairs]

    def without_halo(self, values: Run) -> Run:
        return values[self.halo.before :][: self.run]

    def column(self, image: Image, pixel: int) -> jax.Array:
        return image.columns.start(self.position) + pixel

    def inside(self, image: Image, pixel: int) -> jax.Array:
        column = self.column(image, pixel)
        return (column >= 0) & (column < image.columns.length)

    def _gather(self, bias: Any, interpret: Any) -> Run:
        """A halo beyond the pixel repeats the last channel's bias, and is masked later."""
        first, last = self.place * self.run, self.plan.channels - 1
        indices = (jnp.clip(first + c, 0, last) for c in self.channels)
        return [kernel.take(bias, i, blocks.layout(), interpret) for i in indices]


def full(count: int, value: Any) -> Sequence[jax.Array]:
    """`count` channels of `value`, in the layout that a loop or a branch must give its results."""
    return [plgpu.layout_cast(jnp.broadcast_to(value, (LANES,)), blocks.layout())] * count
