"""The description of an LRN call."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Constant, Op
from lrnjax._math.padding import Padding
from lrnjax._math.stencil import Stencil, Window


@dataclasses.dataclass(frozen=True)
class LRN(Op):
    """`y = x * scale**-beta`, with `scale = k + a * (sum of x**2 over the windows)`.

    Windows are in axis order. Each of `a`, `beta` and `k` is a float or a scalar array. `weights`
    has one axis for each window; None means all 1, and otherwise `a` is 1. `padding` says what the
    windows find beyond the ends of their axes. The residual is the scale.
    """

    windows: tuple[Window, ...]
    a: Constant
    beta: Constant
    k: Constant
    weights: jax.Array | None = None
    padding: Padding = "zeros"

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(window.axis for window in self.windows)

    def result_types(self, x: Any) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, t) for t in (x.dtype, statistic_dtype(x.dtype))]

    @property
    def stencil(self) -> Stencil:
        return Stencil(self.windows, self.weights, self.padding)

    @property
    def taps(self) -> int:
        """How many elements a window holds."""
        return self.stencil.taps

    @property
    def constants(self) -> tuple[Constant, Constant, Constant]:
        return self.a, self.beta, self.k
