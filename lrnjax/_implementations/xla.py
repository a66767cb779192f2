"""Plain JAX, in the forms that XLA compiles best. It runs anywhere, and partitions itself."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._formulas import (
    gain,
    input_cotangent,
    l2_backward,
    l2_forward,
    scale_cotangent,
    scale_of,
    widen,
)
from lrnjax._operations import L2, LRN, Operation, Target, Window

_MOST_SHIFTS = 16  # wider windows are a loop, so that compile time does not grow with them


def objection(op: Operation, x: jax.ShapeDtypeStruct, target: Target, *, named: bool) -> None:
    return None


def forward(
    op: Operation, x: jax.Array, *, save: bool, platform: str
) -> tuple[jax.Array, jax.Array]:
    if isinstance(op, L2):
        return l2_forward(op, x)
    scale = _scale(op, x)
    return (widen(x) * gain(scale, op.beta)).astype(x.dtype), scale


def backward(
    op: Operation, x: jax.Array, g: jax.Array, saved: jax.Array | None, *, platform: str
) -> jax.Array:
    if isinstance(op, L2):
        return l2_backward(op, x, g, saved)
    scale = _scale(op, x) if saved is None else saved
    term = functools.partial(scale_cotangent, beta=op.beta)
    if platform == "cpu":
        spread = window_sum(lambda v: v, [term(x, g, scale)], op.mirrored_windows)
    else:
        spread = window_sum(term, [x, g, scale], op.mirrored_windows)
    return input_cotangent(op, x, g, scale, spread)


def _scale(op: LRN, x: jax.Array) -> jax.Array:
    return scale_of(window_sum(lambda v: jnp.square(widen(v)), [x], op.windows), op.a, op.k)


def window_sum(
    term: Callable[..., jax.Array], arrays: Sequence[jax.Array], windows: Sequence[Window]
) -> jax.Array:
    """The sum of `term(*arrays)` over a zero-padded box, one axis at a time."""
    window, *others = windows
    ndim, length = arrays[0].ndim, arrays[0].shape[window.axis]
    axis = window.axis % ndim
    padding = [(window.before, window.after) if i == axis else (0, 0) for i in range(ndim)]
    if window.size > _MOST_SHIFTS:
        sizes = [window.size if i == axis else 1 for i in range(ndim)]
        total = lax.reduce_window(term(*arrays), 0.0, lax.add, sizes, [1] * ndim, padding)
    else:
        padded = [jnp.pad(v, padding) for v in arrays]
        terms = (
            term(*(lax.slice_in_dim(v, i, i + length, axis=axis) for v in padded))
            for i in range(window.size)
        )
        total = functools.reduce(operator.add, terms)
    return window_sum(lambda v: v, [total], others) if others else total
