"""Global response normalization in ordinary JAX."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._math import ranges
from lrnjax._math.elementwise import along_axis, one_if_zero
from lrnjax._math.norm import Norm, factor_for, from_cached, is_single_gpu, norm_of
from lrnjax._ops.grn.op import GRN


def forward(op: GRN, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    gamma, beta = (along_axis(v, x, op.channel_axis) for v in (op.gamma, op.beta))
    norm = norm_of(_counted(op, x), op.spatial_axes, target)
    relative, _ = _relative_norms(op, norm, target)
    gain = 1 + gamma * relative
    if op.mask is not None:
        gain = jnp.where(_ignored(op.mask, x), lax.stop_gradient(gain), gain)
    return x * gain + beta, (norm.rounded(),)


def backward(
    op: GRN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    """`dx = g * gain + (x / norm) * dnorm`, from one sum of `g * x` for each channel."""
    axes, counted = op.spatial_axes, _counted(op, x)
    kept = x if op.mask is None else jnp.where(_ignored(op.mask, x), 0.0, x)
    if is_single_gpu(target):
        # No sum depends on another, so XLA fuses them with the forward pass's read of x.
        norm = norm_of(counted, axes, target)
        relative, (divisor, factor) = _relative_norms(op, norm, target)
        sum_gx = jnp.sum(g * kept, axes, keepdims=True)
        sum_gx *= ranges.nan_unless(factor <= 1 / _smallest_safe(x), factor, target)
    else:
        norm = from_cached(residuals[0], counted, axes, target)
        relative, (divisor, factor) = _relative_norms(op, norm, target)
        sum_gx = jnp.sum(g * (kept * factor), axes, keepdims=True)

    gamma = along_axis(op.gamma, x, op.channel_axis)
    direct = gamma * (sum_gx / divisor)
    dnorm = direct - jnp.mean(direct * relative, op.channel_axis, keepdims=True)
    dscaled = jnp.where(norm.scaled == 0, 0.0, dnorm / one_if_zero(norm.scaled))
    dx = g * (1 + gamma * relative) + counted * norm.factor * dscaled

    # In this order, neither product leaves the range before the result does.
    dgamma = sum_gx * jnp.maximum(relative, 1.0) * (jnp.minimum(relative, 1.0) / factor)
    others = tuple(axis for axis in range(-x.ndim, 0) if axis != op.channel_axis)
    return {"gamma": jnp.sum(dgamma, others), "beta": jnp.sum(g, others)}, dx


def _relative_norms(op: GRN, norm: Norm, target: Target) -> tuple[jax.Array, Norm]:
    """Each channel's norm over the divisor, and that divisor: the mean norm plus epsilon."""
    largest = jnp.max(lax.stop_gradient(norm).rounded(), op.channel_axis, keepdims=True)
    factor = factor_for(jnp.maximum(largest, op.epsilon))
    scaled = norm.scaled * (factor / norm.factor)
    if target.inlined:  # a tiny channel's cotangent would underflow
        tiny = jnp.minimum(scaled, norm.rounded()) < _smallest_safe(scaled)
        scaled = ranges.nan_derivatives_unless(~tiny | (norm.scaled == 0), scaled)
    divisor = one_if_zero(jnp.mean(scaled, op.channel_axis, keepdims=True) + op.epsilon * factor)
    return scaled / divisor, Norm(divisor, factor)


def _smallest_safe(like: jax.Array) -> float:
    """The product of a smaller value with a cotangent may underflow."""
    info = jnp.finfo(like.dtype)
    return float(info.tiny / info.eps)


def _counted(op: GRN, x: jax.Array) -> jax.Array:
    """`x` where it counts towards the norm, and 0 elsewhere."""
    return x if op.mask is None else jnp.where(jnp.broadcast_to(op.mask, x.shape), x, 0.0)


def _ignored(mask: jax.Array, x: jax.Array) -> jax.Array:
    """Masked NaNs and infinities, which would spoil every gradient even where `g` is 0."""
    return ~(jnp.broadcast_to(mask, x.shape) | jnp.isfinite(x))
