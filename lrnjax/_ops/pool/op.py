"""The description of a call of the fused LRN-pool."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Op
from lrnjax._ops.lrn.op import LRN


@dataclasses.dataclass(frozen=True)
class PoolWindow:
    """Pooling along one negative axis. `before` and `after` pad it; no window is all padding."""

    axis: int
    size: int
    stride: int
    before: int
    after: int

    @property
    def overlap(self) -> int:
        """The most windows that hold one input."""
        return -(-self.size // self.stride)

    def output_length(self, length: int) -> int:
        return (length + self.before + self.after - self.size) // self.stride + 1


@dataclasses.dataclass(frozen=True)
class Pool(Op):
    """`max_pool(lrn(u))`, or `lrn(max_pool(u))` if `pool_first`, with `u = relu(x + bias)`.

    The first residual, `winner`, has the shape of `y`. It is the row-major index, in the padded
    window, of the first maximum or the first NaN. With `pool_first`, `max_pool(u)` is a second
    residual. That and `bias` have the statistic dtype.
    """

    lrn: LRN  # with one window, along the channels
    bias: jax.Array | None
    relu: bool
    pool_first: bool
    windows: tuple[PoolWindow, ...]  # in axis order

    @property
    def channel_axis(self) -> int:
        return self.lrn.axes[0]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(sorted([self.channel_axis, *(w.axis for w in self.windows)]))

    def result_types(self, x: Any) -> list[jax.ShapeDtypeStruct]:
        shape = list(x.shape)
        for window in self.windows:
            shape[window.axis] = window.output_length(shape[window.axis])
        dtypes = [x.dtype, winner_dtype(self.windows), statistic_dtype(x.dtype)]
        return [jax.ShapeDtypeStruct(shape, t) for t in dtypes[: 2 + self.pool_first]]


def winner_dtype(windows: tuple[PoolWindow, ...]) -> np.dtype:
    return np.dtype(np.uint8 if math.prod(w.size for w in windows) <= 256 else np.int32)
