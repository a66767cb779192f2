"""How threads divide an array whose channels are last.

Each thread takes a run: a few adjacent channels of one pixel, which are one load. Adjacent lanes of
a warp take adjacent runs, and pass each other the values that a window reaches. So that the lanes
at the ends of a warp have neighbours too, warps overlap: their outermost lanes store nothing.
"""

from __future__ import annotations

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from lrnjax._gpu import threads
from lrnjax._gpu.threads import WARP

# A thread's values, by their channel. Channel 0 is the first that the thread computes.
Run: TypeAlias = dict[int, jax.Array]


@dataclasses.dataclass(frozen=True)
class Runs:
    """Runs of `length` channels, whose results depend on those up to `reach` channels away."""

    pixels: int
    channels: int
    length: int
    reach: int

    @property
    def per_pixel(self) -> int:
        """The runs in one pixel."""
        return self.channels // self.length

    @property
    def margin(self) -> int:
        """How many lanes at each end of a warp store nothing: 0 if a warp holds whole pixels."""
        return 0 if WARP % self.per_pixel == 0 else -(-self.reach // self.length)

    @property
    def per_warp(self) -> int:
        """The runs that one warp stores."""
        return WARP - 2 * self.margin

    @property
    def warps(self) -> int:
        return -(-self.pixels * self.per_pixel // self.per_warp)

    def lane(self, warp: jax.Array, lane: jax.Array) -> Lane:
        """A lane that would be outside the array repeats the nearest run, and stores nothing."""
        wanted = warp * self.per_warp + (lane - self.margin)
        run = threads.clamp(wanted, self.pixels * self.per_pixel)
        stores = (run == wanted) & (lane >= self.margin) & (lane < WARP - self.margin)
        pixel, place = threads.unravel(run, [self.per_pixel])
        return Lane(self, pixel, place * self.length, stores)


@dataclasses.dataclass(frozen=True)
class Lane:
    """One thread, whose run starts at `channel`. It can read and write that run of any pixel."""

    runs: Runs
    pixel: jax.Array
    channel: jax.Array
    stores: jax.Array

    def load(self, ref: Any, pixel: jax.Array | int) -> Run:
        index = pixel * self.runs.channels + self.channel
        return dict(enumerate(threads.load(ref, index, self.runs.length)))

    def store(self, ref: Any, pixel: jax.Array, run: Run, where: jax.Array | bool = True) -> None:
        index = pixel * self.runs.channels + self.channel
        threads.store(ref, index, run.values(), self.stores & where)

    def extend(self, run: Run, before: int, after: int) -> Run:
        """`run` with the neighbouring lanes' channels on each side, which are 0 past the pixel."""
        length = self.runs.length

        def value(channel: int) -> jax.Array:
            lanes, place = divmod(channel, length)
            if lanes == 0:
                return run[place]
            theirs = threads.shuffle(run[place], "up" if lanes < 0 else "down", abs(lanes))
            start = self.channel + lanes * length
            return jnp.where(start >= 0 if lanes < 0 else start < self.runs.channels, theirs, 0.0)

        return {channel: value(channel) for channel in range(-before, length + after)}
