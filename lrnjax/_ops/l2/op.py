"""The description of an L2 normalization call."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Op


@dataclasses.dataclass(frozen=True)
class L2(Op):
    """`y = x / max(norm, epsilon)`, with the norm over `norm_axes`. The residual is the norm."""

    norm_axes: tuple[int, ...]  # negative, in order
    epsilon: float
    slope_at_zero: float  # the derivative at an all-zero input

    @property
    def axes(self) -> tuple[int, ...]:
        return self.norm_axes

    def result_types(self, x: Any) -> list[jax.ShapeDtypeStruct]:
        reduced = [1 if axis in self.axes else x.shape[axis] for axis in range(-x.ndim, 0)]
        norm = jax.ShapeDtypeStruct(reduced, statistic_dtype(x.dtype))
        return [jax.ShapeDtypeStruct(x.shape, x.dtype), norm]
