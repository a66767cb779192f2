"""The description of a global response normalization call."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Op


@dataclasses.dataclass(frozen=True)
class GRN(Op):
    """`y = x * (1 + gamma * norm / (mean of norm over channels + epsilon)) + beta`.

    The norm is each channel's, over `spatial_axes` where `mask` is true. It is the residual.
    """

    channel_axis: int  # negative
    spatial_axes: tuple[int, ...]  # negative, in order
    epsilon: float
    gamma: jax.Array  # (C,), in the statistic dtype
    beta: jax.Array  # likewise
    mask: jax.Array | None  # boolean, and broadcasts against x

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(sorted((self.channel_axis, *self.spatial_axes)))

    def result_types(self, x: Any) -> list[jax.ShapeDtypeStruct]:
        reduced = [1 if axis in self.spatial_axes else x.shape[axis] for axis in range(-x.ndim, 0)]
        norm = jax.ShapeDtypeStruct(reduced, statistic_dtype(x.dtype))
        return [jax.ShapeDtypeStruct(x.shape, x.dtype), norm]
