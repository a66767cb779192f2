"""Global response normalization by the C++ kernel in _cpu/grn."""

from __future__ import annotations

import math
from typing import Any, Final

import jax
import jax.numpy as jnp

from lrnjax import _cpu
from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._math.elementwise import one_if_zero
from lrnjax._ops.grn.op import GRN

SPLITS_BATCH: Final = True
_SHORTEST_RUN = 32  # of contiguous elements; with fewer, most of the kernel's lanes are idle


def refusal(op: GRN, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if reason := _cpu.refusal(x, target):
        return reason
    if _channels_last(op, x.shape) is None:
        return "it needs the batch axes first, and the channel axis before or after all of space"
    if op.mask is not None and op.mask.shape[op.channel_axis] > 1:
        return f"it needs one mask for all channels, and this has shape {op.mask.shape}"
    return None


def drawback(op: GRN, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    sizes = _attributes(op, x)
    name = "channels" if sizes["channels_last"] else "positions"
    if sizes[name] < _SHORTEST_RUN:
        return f"it is slower with only {sizes[name]} {name} side by side"
    return None


def forward(op: GRN, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    operands = x, _mask(op, x), op.gamma, op.beta
    y, norm = _cpu.call(
        "grn_forward",
        op.result_types(x),
        *operands,
        batch=_cpu.batch_of(op, target),
        **_attributes(op, x),
    )
    return y, (norm,)


def backward(
    op: GRN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    (norm,) = residuals
    # An infinite norm tells the kernel to recompute the image, and to apply `relative` itself.
    extreme = _is_extreme(op, norm)
    operands = x, _mask(op, x), op.gamma, jnp.where(extreme, jnp.inf, norm), g
    dx, sum_gx, sum_g = _cpu.call(
        "grn_backward",
        [x, norm, norm],
        *operands,
        batch=_cpu.batch_of(op, target),
        **_attributes(op, x),
    )
    divisor = jnp.mean(norm, op.channel_axis, keepdims=True) + op.epsilon
    relative = jnp.where(extreme, 1.0, norm / one_if_zero(divisor))
    others = tuple(axis for axis in range(-x.ndim, 0) if axis != op.channel_axis)
    return {"gamma": jnp.sum(sum_gx * relative, others), "beta": jnp.sum(sum_g, others)}, dx


def _is_extreme(op: GRN, norm: jax.Array) -> jax.Array:
    """The images whose mean norm, or whose sums of `g * x`, may leave the range."""
    limit = 2.0 ** (jnp.finfo(norm.dtype).maxexp // 4)
    largest = jnp.max(norm, op.channel_axis, keepdims=True, initial=0)
    return (largest > limit) | ((largest > 0) & (largest + op.epsilon < 1 / limit))


def _channels_last(op: GRN, shape: tuple[int, ...]) -> bool | None:
    """The kernel's layout, or None if it has no such layout. Axes of length 1 do not matter."""
    axes = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
    space = [axis for axis in axes if axis in op.spatial_axes]
    batch = [axis for axis in axes if axis not in op.axes]
    channel = [axis for axis in axes if axis == op.channel_axis]
    if axes == batch + channel + space and space:
        return False
    return True if axes == batch + space + channel else None


def _attributes(op: GRN, x: jax.Array | jax.ShapeDtypeStruct) -> dict[str, Any]:
    return {
        "channels": x.shape[op.channel_axis],
        "positions": math.prod(x.shape[axis] for axis in op.spatial_axes),
        "channels_last": _channels_last(op, x.shape),
        "epsilon": op.epsilon,
    }


def _mask(op: GRN, x: jax.Array) -> jax.Array | None:
    """A 0 or 1 for each position of each image, as wide as the kernel's lanes."""
    if op.mask is None:
        return None
    shape = [1 if axis == op.channel_axis else x.shape[axis] for axis in range(-x.ndim, 0)]
    return jnp.broadcast_to(op.mask, shape).astype(op.gamma.dtype)
