"""Other padding for a back end that pads only with zeros: pad `x` first, and crop the results."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.op import Gradients, RangeGuard, Residuals, Target
from lrnjax._math.stencil import Stencil
from lrnjax._ops.lrn.op import LRN


@dataclasses.dataclass(frozen=True)
class _Padded:
    """`backend`, on an extended copy of x."""

    backend: Any

    def needs_copy(self, op: LRN, target: Target) -> bool:
        return op.padding != "zeros"

    def forward(
        self, op: LRN, x: jax.Array, *, save: bool, target: Target
    ) -> tuple[jax.Array, Residuals]:
        if not self.needs_copy(op, target):
            return self.backend.forward(op, x, save=save, target=target)
        extended = op.stencil.extend(x)
        y, residuals = self.backend.forward(_with_zeros(op), extended, save=save, target=target)
        return _crop(op, y), tuple(_crop(op, v) for v in residuals)

    def backward(
        self,
        op: LRN,
        x: jax.Array,
        residuals: Residuals,
        g: jax.Array,
        *,
        wrt: frozenset[str],
        target: Target,
    ) -> tuple[Gradients, jax.Array]:
        """The added elements get a cotangent of 0, so that they count only as neighbours."""
        if not self.needs_copy(op, target):
            return self.backend.backward(op, x, residuals, g, wrt=wrt, target=target)
        (scale,) = residuals
        widths = [op.stencil.reach.get(axis, (0, 0)) for axis in range(-x.ndim, 0)]
        # Widen first, so that the gradients of an element's copies are added before any rounding.
        extended, add_up_copies = jax.vjp(op.stencil.extend, x.astype(scale.dtype))
        dop, dx = self.backend.backward(
            _with_zeros(op),
            extended,
            (jnp.pad(scale, widths, constant_values=1),),  # a kernel recomputes a scale of 0
            Stencil(op.windows).extend(g.astype(scale.dtype)),
            wrt=wrt,
            target=target,
        )
        return dop, add_up_copies(dx)[0].astype(x.dtype)


class PaddedFormula(_Padded):
    """For JAX code. Its fallback takes any padding."""

    def range_guard(self, op: LRN, target: Target) -> RangeGuard:
        return self.backend.range_guard(
            _with_zeros(op) if self.needs_copy(op, target) else op, target
        )

    def needs_copy(self, op: LRN, target: Target) -> bool:
        """On a CPU the window sum does the padding, which keeps a banded matrix small."""
        return op.padding != "zeros" and target.platform != "cpu" and not target.inlined


class PaddedKernel(_Padded):
    """For the CPU kernel."""

    SPLITS_BATCH: ClassVar = True

    def refusal(self, op: LRN, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
        return self.backend.refusal(op, x, target)

    def drawback(self, op: LRN, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
        return self.backend.drawback(op, x, target)


def _with_zeros(op: LRN) -> LRN:
    return dataclasses.replace(op, padding="zeros")


def _crop(op: LRN, v: jax.Array) -> jax.Array:
    for w in op.windows:
        v = lax.slice_in_dim(v, w.before, v.shape[w.axis] - w.after, axis=w.axis)
    return v
