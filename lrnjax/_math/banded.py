"""A window sum for many weights on a CPU: a matrix product along one axis.

The matrix holds the weights in a band, and zeros elsewhere. Those zeros spread a NaN or an infinity
along the whole axis, so the caller must redo a call that meets one.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from lrnjax._core.op import Target
from lrnjax._math.mixing import mix_axis, mix_window
from lrnjax._math.stencil import Stencil, Window

_MOST_AXES = 4  # one for the matrix, and three for the convolution
_MATRIX_COST_IN_ROWS = 64  # building the matrix takes as long as multiplying this many rows by it


def cost(stencil: Stencil, shape: tuple[int, ...], target: Target) -> float:
    """Multiplications for each element, or infinity where the product cannot be used."""
    if stencil.weights is None or len(stencil.windows) > _MOST_AXES:
        return math.inf
    if target.platform != "cpu":
        return math.inf
    if any(map(jax.export.is_symbolic_dim, shape)) or 0 in shape:
        return math.inf
    window, size = _dense_window(stencil, shape), math.prod(shape)
    length = shape[window.axis]
    rows = size / length + _MATRIX_COST_IN_ROWS
    return rows * length**2 * (stencil.taps / window.size) / size


def banded_sum(v: jax.Array, stencil: Stencil) -> jax.Array:
    """With several axes, the matrices are the filters of a convolution along the other axes."""
    dense = _dense_window(stencil, v.shape)
    matrices = _matrices(stencil, dense, v.shape[dense.axis])
    others = {axis: reach for axis, reach in stencil.reach.items() if axis != dense.axis}
    if not others:
        return mix_axis(v, matrices, dense.axis, "highest", barriers=True)
    return mix_window(v, matrices, dense.axis, others, stencil.padding, "highest")


def _dense_window(stencil: Stencil, shape: tuple[int, ...]) -> Window:
    """The window that covers most of its axis leaves the fewest zeros in the matrix."""
    return max(reversed(stencil.windows), key=lambda w: w.size / shape[w.axis])


def _matrices(stencil: Stencil, dense: Window, length: int) -> jax.Array:
    """The entry `[..., j, i]` is the weight of input `j` in output `i`, padding included."""
    assert stencil.weights is not None
    outputs, reach = np.arange(length), (dense.before, dense.after)
    if stencil.padding == "zeros":
        padded = np.pad(outputs, reach, constant_values=length)  # out of bounds, so dropped
    else:
        padded = np.pad(outputs, reach, stencil.padding)
    inputs = np.lib.stride_tricks.sliding_window_view(padded, length)  # by tap and output
    taps = jnp.moveaxis(stencil.weights, stencil.windows.index(dense), -1)
    matrices = jnp.zeros((*taps.shape[:-1], length, length), taps.dtype)
    return matrices.at[..., inputs, outputs].add(taps[..., None], mode="drop")
