"""Local contrast normalization in ordinary JAX."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from lrnjax._core.chunks import chunk_length, map_chunks
from lrnjax._core.numerics import one_if_zero
from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._ops.lcn import moments
from lrnjax._ops.lcn.moments import Moments
from lrnjax._ops.lcn.op import LCN

_CHUNK = 2**18  # elements: with more, the temporaries of small maps outgrow what glibc reuses


def refusal(op: LCN, x: jax.ShapeDtypeStruct, target: Target) -> None:
    return None


def forward(op: LCN, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    def step(x: jax.Array) -> tuple[Gradients, tuple[jax.Array, Residuals]]:
        y, found = _normalize(op, x)
        return {}, (y, found if save else ())

    length = _chunk_length(op, x, target)
    return (map_chunks(step, op, length, x) if length else step(x))[1]


def backward(
    op: LCN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    def step(x: jax.Array, g: jax.Array, *saved: jax.Array) -> tuple[Gradients, jax.Array]:
        return _parameter_gradients(op, x, g, wrt), _input_gradient(op, x, Moments(*saved), g)

    length = _chunk_length(op, x, target)
    return map_chunks(step, op, length, x, g, *residuals) if length else step(x, g, *residuals)


def _chunk_length(op: LCN, x: jax.Array, target: Target) -> int | None:
    """Chunks pay only where the temporaries are large: for maps, with each channel by itself."""
    if op.window.channel_axes or len(op.window.axes) == 1:
        return None
    return chunk_length(op, x.shape, target, _CHUNK)


def _normalize(op: LCN, x: jax.Array) -> tuple[jax.Array, Moments]:
    window = op.window.folded(x.shape)
    measure = moments.of_window if op.variance == "window" else moments.of_residual
    found = measure(window, x)
    return _divide(op, moments.centred(window, x, found.offset), found.variance), found


def _divide(op: LCN, centred: jax.Array, variance: jax.Array) -> jax.Array:
    # The root has no slope at 0, where this takes it as 0.
    std = jnp.where(variance == 0, 0.0, jnp.sqrt(one_if_zero(variance)))
    divisor = jnp.maximum(std + op.k, op.minimum)
    return jnp.where(divisor == 0, 0.0, centred / one_if_zero(divisor))


def _input_gradient(op: LCN, x: jax.Array, found: Moments, g: jax.Array) -> jax.Array:
    """JAX's own gradient of the moments would store an array for each tap."""
    window = op.window.folded(x.shape)
    centred = moments.centred(window, x, found.offset)
    _, pullback = jax.vjp(functools.partial(_divide, op), centred, found.variance)
    rule = moments.window_backward if op.variance == "window" else moments.residual_backward
    return rule(window, x, found.offset, *pullback(g))


def _parameter_gradients(op: LCN, x: jax.Array, g: jax.Array, wrt: frozenset[str]) -> Gradients:
    if not wrt:
        return {}
    _, pullback = jax.vjp(lambda op: _normalize(op, x)[0], op)
    (dop,) = pullback(g)
    return {name: dop.parameters[name] for name in wrt}
