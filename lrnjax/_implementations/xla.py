"""Plain JAX, in the forms that XLA compiles best. It runs anywhere, and partitions itself."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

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

_MOST_SHIFTS = 16  # up to here a window is one fusion on a GPU; wider ones take log2(size) passes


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
    # A CPU computes each term once. A GPU repeats it for each shift, which saves a temporary.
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
    axis = window.axis % arrays[0].ndim
    padding = [
        (window.before, window.after) if i == axis else (0, 0) for i in range(arrays[0].ndim)
    ]

    def shifted(v: jax.Array, by: int) -> jax.Array:
        return lax.slice_in_dim(v, by, by + arrays[0].shape[axis], axis=axis)

    if window.size <= _MOST_SHIFTS:
        padded = [jnp.pad(v, padding) for v in arrays]
        terms = [term(*(shifted(v, i) for v in padded)) for i in range(window.size)]
    else:  # one run of each power of two in the size; unlike a running sum, nothing is subtracted
        runs = _doubling_runs(jnp.pad(term(*arrays), padding), axis, window.size)
        terms = [shifted(v, window.size % width) for width, v in runs if window.size & width]
    total = functools.reduce(operator.add, terms)
    return window_sum(lambda v: v, [total], others) if others else total


def _doubling_runs(v: jax.Array, axis: int, most: int) -> Iterator[tuple[int, jax.Array]]:
    """For width 1, 2, 4... up to `most`: the sum of `v[i : i + width]` at each `i`."""
    width = 1
    yield width, v
    while 2 * width <= most:
        v = lax.slice_in_dim(v, 0, -width, axis=axis) + lax.slice_in_dim(v, width, None, axis=axis)
        width *= 2
        yield width, v
