"""How both of the fused LRN-pool's kernels divide their work.

A kernel works through a grid of positions: pooling windows going forward, and strides of the input
going backward. A thread takes one run of channels, as `_gpu.runs` describes, in one column of that
grid. It marches down a band of rows, and keeps in registers the rows that the next position shares.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._gpu import threads
from lrnjax._gpu.formula import Formula
from lrnjax._gpu.runs import Lane, Run, Runs
from lrnjax._gpu.threads import WARP
from lrnjax._ops.pool.op import Pool, PoolWindow

Row = TypeVar("Row")
T = TypeVar("T")

RUN = 4  # the channels of one thread
_ENOUGH_THREADS = 2**18  # to fill every multiprocessor of a large GPU
_FEWEST_STEPS = 4  # fewer would spend too much on the rows that two bands share


@dataclasses.dataclass(frozen=True)
class March:
    """Each image has `bands` bands of `steps` rows, and each row has `width` positions."""

    runs: Runs  # each of its "pixels" is one column of one band
    bands: int
    steps: int
    width: int

    @classmethod
    def over(cls, x: Any, height: int, width: int, *, reach: int, run: int) -> March:
        """Cuts a `height` by `width` grid into as many bands as it takes to fill the GPU."""
        batch, channels = math.prod(x.shape[:-3]), x.shape[-1]
        run = math.gcd(channels, run)
        wanted = _ENOUGH_THREADS // (batch * width * channels // run)
        steps = -(-height // max(min(wanted, height // _FEWEST_STEPS), 1))
        bands = -(-height // steps)
        return cls(Runs(batch * bands * width, channels, run, reach), bands, steps, width)

    @property
    def threads(self) -> int:
        return self.runs.warps * WARP

    def locate(self, thread: jax.Array) -> tuple[Lane, jax.Array, jax.Array, jax.Array]:
        """A thread's lane, its image, the top row of its band, and its column."""
        lane = self.runs.lane(*threads.unravel(thread, [WARP]))
        image, band, column = threads.unravel(lane.pixel, [self.bands, self.width])
        return lane, image, band * self.steps, column

    def run(
        self,
        top: jax.Array,
        window: PoolWindow,
        load: Callable[[jax.Array], Any],
        prepare: Callable[[Any], Row],
        finish: Callable[[jax.Array, list[Row], T], T],
        state: T,
    ) -> T:
        """Repeats `state = finish(position, rows, state)`, with the rows in the position's window.

        Each row is `prepare(load(index))`. A step starts all of its loads before it waits for any.
        """
        shared = max(window.size - window.stride, 0)

        def read(position: jax.Array, taps: range) -> list[Row]:
            loaded = [load(position * window.stride + (i - window.before)) for i in taps]
            return list(map(prepare, loaded))

        def step(i: jax.Array, carry: tuple[list[Row], T]) -> tuple[list[Row], T]:
            rows = carry[0] + read(top + i, range(shared, window.size))
            return rows[window.size - shared :], finish(top + i, rows, carry[1])

        start = read(top, range(shared)), state
        return lax.fori_loop(np.int32(0), np.int32(self.steps), step, start)[1]


def formula_of(op: Pool) -> Formula:
    (window,) = op.lrn.windows
    return Formula(window.before, window.after, *map(float, op.lrn.constants))


def activation(op: Pool, x: Run, bias: Run | None) -> Run:
    """`relu(x + bias)`, which keeps a NaN."""
    u = x if bias is None else {c: v + bias[c] for c, v in x.items()}
    return {c: jnp.maximum(v, 0.0) for c, v in u.items()} if op.relu else u
