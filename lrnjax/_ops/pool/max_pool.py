"""Max pooling that records which tap won, and a backward pass that gathers.

XLA's own backward pass is a scatter. Here each input instead looks at the few windows that hold
it, and takes their cotangents where it won. Small windows are done in one piece, which XLA fuses
into one pass. Large ones go an axis at a time, so that their cost and code stay small.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._core.op import Target
from lrnjax._math.padding import pad
from lrnjax._ops.pool.op import PoolWindow, winner_dtype

_MOST_UNROLLED = 16  # terms in one fused expression

_Candidate: TypeAlias = tuple[jax.Array, Any]  # values, and the taps that they came from


@functools.partial(jax.jit, static_argnums=(1, 2))  # traced once for a call and its fallback
def max_pool(
    v: jax.Array, windows: tuple[PoolWindow, ...], target: Target
) -> tuple[jax.Array, jax.Array]:
    """Each window's maximum, and its row-major index in the padded window."""
    dtype = winner_dtype(windows)
    lengths = [w.output_length(v.shape[w.axis]) for w in windows]
    edges = {w.axis: (w.before, w.after) for w in windows if (w.before, w.after) != (0, 0)}
    # Copies of the edge are slower than -inf, but `jax.debug_infs` does not stop at them.
    v = pad(v, edges, "edge") if target.inlined else _pad(v, edges, -np.inf)
    if math.prod(w.size for w in windows) <= _MOST_UNROLLED:
        taps = itertools.product(*(range(w.size) for w in windows))
        candidates = [
            (_strided(v, windows, tap, lengths), dtype.type(i)) for i, tap in enumerate(taps)
        ]
        best, winner = functools.reduce(_first_maximum, candidates)
    else:
        best, winner = v, jnp.zeros_like(v, dtype)
        axes = list(zip(windows, lengths, _index_steps(windows), strict=True))
        for window, length, index_step in reversed(axes):
            best, winner = _pool_by_doubling((best, winner), window, length, index_step)
    winner = jnp.broadcast_to(winner, best.shape)
    if any(w.before != 0 for w in windows):
        winner = _move_winner_off_padding(winner, windows)
    return best, winner


def _first_maximum(earlier: _Candidate, later: _Candidate) -> _Candidate:
    (a, a_tap), (b, b_tap) = earlier, later
    keep = (a >= b) | (a != a)
    return jnp.where(keep, a, b), jnp.where(keep, a_tap, b_tap)


def _pool_by_doubling(
    runs: _Candidate, window: PoolWindow, length: int, index_step: int
) -> _Candidate:
    """Maxima of 2, 4, 8... adjacent taps. The last step joins two runs, which may overlap."""

    def joined(shift: int, stride: int, count: int) -> _Candidate:
        step = [dataclasses.replace(window, stride=stride)]
        earlier, later = ([_strided(v, step, [i], [count]) for v in runs] for i in (0, shift))
        return _first_maximum((earlier[0], earlier[1]), (later[0], later[1] + shift * index_step))

    width = 1
    while 2 * width < window.size:
        runs, width = joined(width, 1, runs[0].shape[window.axis] - width), 2 * width
    return joined(window.size - width, window.stride, length)


def _move_winner_off_padding(winner: jax.Array, windows: tuple[PoolWindow, ...]) -> jax.Array:
    """Where the front padding has won a tie, the nearest real tap wins in its place."""
    rest, taps = winner.astype(np.int32), []
    for w, index_step in zip(windows, _index_steps(windows), strict=True):
        first_real = w.before - w.stride * _index(winner.shape, w.axis)
        taps.append(index_step * jnp.maximum(lax.div(rest, np.int32(index_step)), first_real))
        rest = lax.rem(rest, np.int32(index_step))
    return functools.reduce(operator.add, taps).astype(winner.dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def unpool(
    g: jax.Array, winner: jax.Array, windows: tuple[PoolWindow, ...], shape: Sequence[int]
) -> jax.Array:
    """The cotangent of an input of `shape`, from that of the maxima."""
    windows = tuple(_ignore_stride_if_one_window(w, g.shape[w.axis]) for w in windows)
    if math.prod(w.overlap for w in windows) <= _MOST_UNROLLED:
        return _gather(g, winner, windows, shape)
    winner = winner.astype(np.int32)
    for window, index_step in zip(windows, _index_steps(windows), strict=True):
        g, winner = _gather_in_a_loop(g, winner, window, index_step, shape[window.axis])
    return g


def _gather(
    g: jax.Array, winner: jax.Array, windows: tuple[PoolWindow, ...], shape: Sequence[int]
) -> jax.Array:
    """An input at `stride * t + phase` is tap `phase + stride * back` of window `t - back`.

    So each pooled axis of the result is built as two, `t` and `phase`, with a term for each `back`.
    """
    steps = [_steps(w, shape[w.axis]) for w in windows]
    edges = {
        w.axis: (w.overlap - 1, n - g.shape[w.axis]) for w, n in zip(windows, steps, strict=True)
    }
    g, winner = _pad(g, edges, 0), _pad(winner, edges, 0)
    unstrided = [dataclasses.replace(w, stride=1) for w in windows]
    first, last = windows[0].axis % g.ndim, windows[-1].axis % g.ndim
    phase_axes = range(first + 1, first + 2 * len(windows), 2)
    other_axes = tuple(a for a in range(g.ndim + len(windows)) if a not in phase_axes)

    def from_window(backs: tuple[int, ...]) -> jax.Array:
        starts = [w.overlap - 1 - back for w, back in zip(windows, backs, strict=True)]
        part, won = (
            lax.expand_dims(_strided(v, unstrided, starts, steps), phase_axes) for v in (g, winner)
        )
        tap, exists = (np.expand_dims(v, other_axes) for v in _tap_of_each_phase(windows, backs))
        return jnp.where(exists & (won == tap.astype(winner.dtype)), part, 0)

    terms = map(from_window, itertools.product(*(range(w.overlap) for w in windows)))
    merged = [n * w.stride for w, n in zip(windows, steps, strict=True)]
    total = functools.reduce(operator.add, terms).reshape(
        *shape[:first], *merged, *shape[last + 1 :]
    )
    return _strided(total, unstrided, [w.before for w in windows], [shape[w.axis] for w in windows])


def _tap_of_each_phase(
    windows: tuple[PoolWindow, ...], backs: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Its row-major index in the window that is `backs` earlier, and whether it is inside that."""
    phases = np.indices([w.stride for w in windows])
    taps = [p + w.stride * back for p, w, back in zip(phases, windows, backs, strict=True)]
    exists = np.all([tap < w.size for tap, w in zip(taps, windows, strict=True)], axis=0)
    return np.tensordot(_index_steps(windows), taps, 1), exists


def _gather_in_a_loop(
    g: jax.Array, winner: jax.Array, window: PoolWindow, index_step: int, length: int
) -> tuple[jax.Array, jax.Array]:
    """Undoes the pooling along the outermost axis that is left, in a loop over overlapping windows.

    Windows that chose the same row chose the same tap in it, so the rest of `winner` carries over.
    """
    axis, overlap, steps = window.axis % g.ndim, window.overlap, _steps(window, length)
    edges = {window.axis: (overlap - 1, steps - g.shape[axis])}
    g, winner = (
        lax.expand_dims(_pad(v, edges, fill), [axis + 1]) for v, fill in [(g, 0), (winner, -1)]
    )
    shape = (*g.shape[:axis], steps, window.stride, *g.shape[axis + 2 :])

    def add(totals: _Candidate, back: jax.Array) -> tuple[_Candidate, None]:
        part, won = (
            lax.dynamic_slice_in_dim(v, overlap - 1 - back, steps, axis) for v in (g, winner)
        )
        rest = won - (_index(shape, axis + 1) + window.stride * back) * index_step
        hit = (rest >= 0) & (rest < index_step)
        return (totals[0] + jnp.where(hit, part, 0), jnp.where(hit, rest, totals[1])), None

    start = jnp.zeros_like(g, shape=shape), jnp.full_like(winner, -1, shape=shape)
    totals, _ = lax.scan(add, start, jnp.arange(overlap, dtype=np.int32))
    merged = (*shape[:axis], steps * window.stride, *shape[axis + 2 :])
    g, winner = (
        lax.slice_in_dim(v.reshape(merged), window.before, window.before + length, axis=axis)
        for v in totals
    )
    return g, winner


def _ignore_stride_if_one_window(window: PoolWindow, outputs: int) -> PoolWindow:
    """A lone window overlaps no other, whatever its stride."""
    return dataclasses.replace(window, stride=window.size) if outputs == 1 else window


def _steps(window: PoolWindow, length: int) -> int:
    """How many strides cover the input and its front padding."""
    return (window.before + length - 1) // window.stride + 1


def _index_steps(windows: Sequence[PoolWindow]) -> list[int]:
    """What one tap along each axis adds to a row-major index."""
    return [math.prod(w.size for w in windows[i + 1 :]) for i in range(len(windows))]


def _index(shape: Sequence[int], axis: int) -> jax.Array:
    return lax.broadcasted_iota(np.int32, shape, axis % len(shape))


def _pad(v: jax.Array, edges: dict[int, tuple[int, int]], fill: float) -> jax.Array:
    config = [(*edges.get(axis, (0, 0)), 0) for axis in range(-v.ndim, 0)]
    return lax.pad(v, np.array(fill, v.dtype), config) if any(c != (0, 0, 0) for c in config) else v


def _strided(
    v: jax.Array, windows: Sequence[PoolWindow], starts: Sequence[int], counts: Sequence[int]
) -> jax.Array:
    """Along each window's axis, `count` elements from `start` on, a stride apart."""
    begin, end, strides = [0] * v.ndim, list(v.shape), [1] * v.ndim
    for w, start, count in zip(windows, starts, counts, strict=True):
        begin[w.axis], strides[w.axis] = start, w.stride
        end[w.axis] = start + (count - 1) * w.stride + 1
    return lax.slice(v, begin, end, strides)
