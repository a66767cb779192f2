"""The description of a local contrast normalization call."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import jax

from lrnjax._core.numerics import statistic_dtype
from lrnjax._core.op import Backend, Constant, Op
from lrnjax._ops.lcn.window import Window

Variance = Literal["window", "residual"]


@dataclasses.dataclass(frozen=True)
class LCN(Op):
    """`y = (x - mean) / max(std + k, minimum)`. The residuals are a window's `Moments`."""

    window: Window
    variance: Variance
    k: Constant
    minimum: Constant

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(sorted(self.window.axes + self.window.channel_axes))

    def result_types(self, x: Any) -> list[jax.ShapeDtypeStruct]:
        shape = [1 if a in self.window.channel_axes else x.shape[a] for a in range(-x.ndim, 0)]
        moment = jax.ShapeDtypeStruct(shape, statistic_dtype(x.dtype))
        return [jax.ShapeDtypeStruct(x.shape, x.dtype), moment, moment]

    def backends(self) -> dict[str, Backend]:
        from lrnjax._ops.lcn import xla

        return {"xla": xla}
