"""The weighted sum over each element's window: by slices, a banded product or a convolution."""

from __future__ import annotations

import functools

import jax
from jax import lax

from lrnjax._core.op import Target
from lrnjax._math import banded
from lrnjax._math.convolution import convolve
from lrnjax._math.slices import sliced_sum
from lrnjax._math.stencil import Stencil, Window

MOST_SLICES = 49  # with more taps, one slice for each takes too long to compile
_LONGEST_RUN_OF_SLICES = 16  # a longer window without weights is quicker from partial sums
_BANDED_OVERHEAD_IN_SLICES = 8
_MULTIPLICATIONS_PER_SLICE = 16  # of a matrix product, in the time that one slice takes


def window_sum(v: jax.Array, stencil: Stencil, target: Target) -> jax.Array:
    """A NaN or an infinity in `v` reaches only its own windows, except in the banded product."""
    if stencil.weights is None:
        return functools.reduce(_box_sum, stencil.windows, v)
    if _prefers_banded(stencil, v.shape, target):
        return banded.banded_sum(v, stencil)
    if stencil.taps > MOST_SLICES:
        return convolve(v, stencil, target)
    return sliced_sum(stencil.weights, [w.axis for w in stencil.windows], stencil.extend(v))


def _prefers_banded(stencil: Stencil, shape: tuple[int, ...], target: Target) -> bool:
    cost = banded.cost(stencil, shape, target) / _MULTIPLICATIONS_PER_SLICE
    if stencil.taps > MOST_SLICES:
        return stencil.taps > _BANDED_OVERHEAD_IN_SLICES + cost
    # Prefer slices on several devices: they exchange only the edges of a split axis.
    overhead = _BANDED_OVERHEAD_IN_SLICES * len(stencil.windows)
    return not target.partitioned and stencil.taps > overhead + cost


def _box_sum(v: jax.Array, window: Window) -> jax.Array:
    """An unweighted sum. A long window adds one partial sum for each set bit of its size."""
    box = Stencil((window,))
    if window.size <= _LONGEST_RUN_OF_SLICES:
        return box.add(box.shifts(v))
    part = functools.partial(lax.slice_in_dim, axis=window.axis)
    runs, length, parts = box.extend(v), v.shape[window.axis], []
    for width in (2**bit for bit in range(window.size.bit_length())):
        if half := width // 2:  # runs[i] becomes the sum of `width` elements from i on
            runs = part(runs, 0, -half) + part(runs, half, None)
        if window.size & width:
            start = window.size % width
            parts.append(part(runs, start, start + length))
    return box.add(parts)
