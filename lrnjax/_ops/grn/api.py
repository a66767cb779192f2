"""ConvNeXt V2's global response normalization."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from lrnjax._core import autodiff, checks, sharding
from lrnjax._core.checks import ArrayLike, Ints
from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Backends, Implementation
from lrnjax._ops.grn import native, xla
from lrnjax._ops.grn.op import GRN

BACKENDS = Backends(native=native, xla=xla)


def global_response_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    *,
    axis: int = -1,
    spatial_axes: Ints | None = None,
    epsilon: float = 1e-6,
    mask: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`y = gamma * x * G / (mean of G over channels + epsilon) + beta + x`.

    `G` is each channel's L2 norm over space. Squares that overflow or underflow do not spoil it,
    and gradients are finite when a channel is all zero. This is ConvNeXt V2's layer (Woo et al.,
    2023); for MyCaffe's, see `l2_normalize`.

    >>> import jax.numpy as jnp, lrnjax
    >>> x = jnp.array([[[[1.0, 3.0]]]])
    >>> lrnjax.global_response_norm(x, jnp.ones(2), jnp.zeros(2), epsilon=0)
    Array([[[[1.5, 7.5]]]], dtype=float32)

    Args:
        x: An array, taken as in `local_response_norm`. The result has its dtype.
        gamma: One gain for each channel: of shape `(C,)`, or of that with axes of length 1 as in
            ConvNeXt V2's checkpoints, or a scalar for all.
        beta: One offset for each channel, shaped as `gamma` may be.
        axis: The channel axis.
        spatial_axes: The axes that `G` is over. The default is all but the first and `axis`.
            Below rank 4 it is required: `(0, 1)` for one (H, W, C) image, such as `vmap` gives,
            and `1` for a batch of sequences, (N, L, C).
        epsilon: At least 0.
        mask: A boolean array that broadcasts against `x`. Positions where it is false are left
            out of `G`, but still get their `y`. A NaN or infinity there reaches no other position,
            and no gradient.
        implementation: As in `local_response_norm`: "native", "xla" or "plain".
    """
    x = checks.array("x", x)
    op = make_grn_op(x, gamma, beta, axis, spatial_axes, epsilon, mask)
    return autodiff.apply(BACKENDS, op, x, implementation=implementation)


def make_grn_op(
    x: Any,
    gamma: ArrayLike,
    beta: ArrayLike,
    axis: int,
    spatial_axes: Ints | None,
    epsilon: float,
    mask: ArrayLike | None,
) -> GRN:
    """Checks the arguments, and describes the call. `x` may be a `jax.ShapeDtypeStruct`."""
    (channel,) = checks.axes("axis", checks.integer("axis", axis), x.ndim)
    if spatial_axes is None:
        spatial_axes = _default_spatial_axes(x.shape, channel % x.ndim)
    spatial = checks.axes("spatial_axes", spatial_axes, x.ndim, allow_empty=True)
    if channel in spatial:
        raise ValueError(f"spatial_axes must not include axis={axis}, got {spatial_axes}")
    return GRN(
        channel,
        tuple(sorted(spatial)),
        checks.number("epsilon", epsilon, minimum=0, dtype=statistic_dtype(x.dtype)),
        _per_channel("gamma", gamma, x, channel),
        _per_channel("beta", beta, x, channel),
        None if mask is None else _mask(mask, x),
    )


def _default_spatial_axes(shape: tuple[int, ...], channel: int) -> tuple[int, ...]:
    """Below rank 4, the first axis is as likely to be a spatial one as the batch."""
    unbatched = tuple(axis for axis in range(len(shape)) if axis != channel)
    batched = tuple(axis for axis in unbatched if axis != 0)
    if len(shape) >= 4:
        return batched
    single = ("one vector", "one sequence", "one image")[len(unbatched)]
    advice = f"spatial_axes={unbatched} for {single}, such as vmap gives"
    if batched != unbatched:
        examples = ("vectors", "sequences")[len(batched)]
        advice += f", or spatial_axes={batched} for a batch of {examples}"
    raise ValueError(
        f"spatial_axes is required below rank 4, got None for x of shape {shape}. Pass {advice}."
    )


def _per_channel(name: str, value: ArrayLike, x: jax.Array, axis: int) -> jax.Array:
    v, channels = checks.array(name, value, scalar=True), x.shape[axis]
    if v.ndim and (v.size != channels or channels not in v.shape):
        raise ValueError(
            f"{name} must have shape {(channels,)}, one for each channel, got {v.shape}"
        )
    v = v.astype(statistic_dtype(x.dtype))
    return v.reshape(channels) if v.ndim else jnp.broadcast_to(v, (channels,))


def _mask(value: ArrayLike, x: jax.Array) -> jax.Array:
    mask = checks.as_array("mask", value)
    if mask.dtype != bool:
        raise TypeError(f"mask must have dtype bool, true where x counts, got {mask.dtype}")
    shape = (1,) * (x.ndim - mask.ndim) + mask.shape
    if mask.ndim > x.ndim or any(m not in (1, n) for m, n in zip(shape, x.shape, strict=True)):
        raise ValueError(f"mask must broadcast to the shape of x, {x.shape}, got {mask.shape}")
    return sharding.split_like(jnp.reshape(mask, shape), x)
