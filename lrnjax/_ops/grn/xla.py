"""Global response normalization in ordinary JAX."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.norm import scaled_norm
from lrnjax._core.numerics import along_axis, one_if_zero
from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._ops.grn.op import GRN


def refusal(op: GRN, x: jax.ShapeDtypeStruct, target: Target) -> None:
    return None


def forward(op: GRN, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    gamma, beta = (along_axis(v, x, op.channel_axis) for v in (op.gamma, op.beta))
    scaled, factor = scaled_norm(_counted(op, x), op.spatial_axes, target)
    norm = scaled / factor
    gain = 1 + gamma * (norm / _divisor(op, norm))
    if op.mask is not None:
        gain = jnp.where(_ignored(op.mask, x), lax.stop_gradient(gain), gain)
    return x * gain + beta, (norm,)


def backward(
    op: GRN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    """`dx = g * gain + (x / norm) * dnorm`, from one sum of `g * x` for each channel.

    These sums do not depend on the norm, so a GPU can fuse them with the forward pass's sum.
    """
    (norm,) = residuals
    kept = x if op.mask is None else jnp.where(_ignored(op.mask, x), 0.0, x)
    sum_gx = jnp.sum(g * kept, op.spatial_axes, keepdims=True)

    gamma, divisor = along_axis(op.gamma, x, op.channel_axis), _divisor(op, norm)
    relative = norm / divisor
    direct = gamma * (sum_gx / divisor)  # divide first, so that the mean cannot overflow
    dnorm = direct - jnp.mean(direct * relative, op.channel_axis, keepdims=True)
    unit = _counted(op, x) / one_if_zero(norm)
    dx = g * (1 + gamma * relative) + unit * jnp.where(norm == 0, 0.0, dnorm)
    return parameter_grads(op, norm, sum_gx, g), dx


def parameter_grads(op: GRN, norm: jax.Array, sum_gx: jax.Array, g: jax.Array) -> Gradients:
    """From the sum of `g * x` over space, and from `g` or its sum over space."""
    others = tuple(axis for axis in range(-norm.ndim, 0) if axis != op.channel_axis)
    relative = norm / _divisor(op, norm)
    return {"gamma": jnp.sum(sum_gx * relative, others), "beta": jnp.sum(g, others)}


def _divisor(op: GRN, norm: jax.Array) -> jax.Array:
    """The mean norm plus epsilon. Large norms are divided before their sum could overflow."""
    channels, large = norm.shape[op.channel_axis], norm > 1
    low = jnp.mean(jnp.where(large, 0.0, norm), op.channel_axis, keepdims=True)
    high = jnp.sum(jnp.where(large, norm / channels, 0.0), op.channel_axis, keepdims=True)
    return one_if_zero(low + high + op.epsilon)


def _counted(op: GRN, x: jax.Array) -> jax.Array:
    """`x` where it counts towards the norm, and 0 elsewhere."""
    return x if op.mask is None else jnp.where(jnp.broadcast_to(op.mask, x.shape), x, 0.0)


def _ignored(mask: jax.Array, x: jax.Array) -> jax.Array:
    """Masked NaNs and infinities, which would spoil every gradient even where `g` is 0."""
    return ~(jnp.broadcast_to(mask, x.shape) | jnp.isfinite(x))
