"""The CPU kernels for L2 normalization, in `_cpu/l2`."""

from __future__ import annotations

import math
from typing import Any, Final

import jax

from lrnjax import _cpu
from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._ops.l2.op import L2

SPLITS_BATCH: Final = True
_LONGEST_NORM = 256**2  # the kernel sums in two levels of 256 terms, while `xla` sums in a tree
# A SIMD vector holds part of one contiguous norm, or several strided norms side by side.
# Below these sizes, most of its lanes are idle.
_SHORTEST_NORM = 8
_FEWEST_NORMS = 16


def refusal(op: L2, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if reason := _cpu.refusal(x, target):
        return reason
    if not op.axes:
        return "it needs at least one axis"
    if any(x.shape[axis] > 1 for axis in range(op.axes[0], op.axes[-1]) if axis not in op.axes):
        return f"its axes must be adjacent, got {tuple(axis % x.ndim for axis in op.axes)}"
    return None


def drawback(op: L2, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    sizes = _settings(op, x, target)
    length, stride = sizes["length"], sizes["stride"]
    if length > _LONGEST_NORM:
        return f"it is less accurate for a norm of {length} elements"
    if stride == 1 and length < _SHORTEST_NORM:
        return f"it is slower for a norm of {length} contiguous elements"
    if 1 < stride < _FEWEST_NORMS:
        return f"it is slower with only {stride} norms side by side"
    return None


def forward(op: L2, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    y_type, norm_type = op.result_types(x)
    y, norm = _cpu.call(
        "l2_forward", [y_type, norm_type if save else None], x, **_settings(op, x, target)
    )
    return y, (norm,) if save else ()


def backward(
    op: L2,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    (norm,) = residuals
    slope = op.slope_at_zero
    (dx,) = _cpu.call(
        "l2_backward", [x], x, g, norm, slope_at_zero=slope, **_settings(op, x, target)
    )
    return {}, dx


def _settings(op: L2, x: jax.Array | jax.ShapeDtypeStruct, target: Target) -> dict[str, Any]:
    return {
        "batch": _cpu.batch_of(op, target),
        "stride": math.prod(x.shape[op.axes[-1] :][1:]),
        "length": math.prod(x.shape[axis] for axis in op.axes),
        "epsilon": float(op.epsilon),
    }
