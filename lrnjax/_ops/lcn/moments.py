"""A window's mean and variance, without the cancellation in `mean(x²) - mean²`.

They are taken one axis at a time, by the law of total variance:

    m' = Σ w m        v' = Σ w (v + (m - m')²)

A mean is held as an `offset` from an `anchor`, which is the element at the window's centre. So `x`
appears only in differences between neighbours, whose rounding does not grow with the brightness.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._ops.lcn.window import Window

State = list[jax.Array]  # for each position: the anchor, then any offset and variance so far


class Moments(NamedTuple):
    """Each has length 1 along a channel axis."""

    offset: jax.Array
    variance: jax.Array


def centred(window: Window, x: jax.Array, offset: jax.Array) -> jax.Array:
    """`x - mean`."""
    own_offset = x - _anchor(window, x) if window.channel_axes else 0.0
    return own_offset - offset


def of_window(window: Window, x: jax.Array) -> Moments:
    """With the variance of each window about its own mean."""
    state = [window.padded(v) for v in _over_channels(window, x)]
    for axis in window.axes:
        centre, offset = _offset_along(window, axis, state[:2])
        state = [centre, offset, _variance_along(window, axis, state, offset)]
    return Moments(*state[1:])


def of_residual(window: Window, x: jax.Array) -> Moments:
    """With the window's mean of `(x - mean)²` as the variance."""
    state = [window.padded(v) for v in _over_channels(window, x)[:2]]
    for axis in window.axes:
        state = _offset_along(window, axis, state)
    offset = state[1]
    squares = jnp.square(centred(window, x, offset))
    variance = window.padded(squares.mean(window.channel_axes, keepdims=True))
    for axis in window.axes:
        variance = window.mean(axis, variance)
    return Moments(offset, variance)


def _anchor(window: Window, x: jax.Array) -> jax.Array:
    """With a channel axis it is the first channel. Any constant would cancel."""
    if not window.channel_axes:
        return x
    return lax.stop_gradient(lax.slice_in_dim(x, 0, 1, axis=window.channel_axes[0]))


def _over_channels(window: Window, x: jax.Array) -> State:
    if not window.channel_axes:
        return [x]
    anchor = _anchor(window, x)
    offset = jnp.mean(x - anchor, window.channel_axes, keepdims=True)
    variance = jnp.mean(jnp.square(x - anchor - offset), window.channel_axes, keepdims=True)
    return [anchor, offset, variance]


def _offset_along(window: Window, axis: int, state: State) -> State:
    centre = window.crop(state[0], axis)
    return [centre, window.mean(axis, *state, term=lambda a, o=0.0: a - centre + o)]


def _variance_along(window: Window, axis: int, state: State, offset: jax.Array) -> jax.Array:
    # With copies of its own, the variance shares no tap with the offset, which XLA would store.
    state, offset = window.stored((state, offset))
    centre = window.crop(state[0], axis)

    def spread(a: jax.Array, o: Any = 0.0, v: Any = 0.0) -> jax.Array:
        return v + jnp.square(a - centre + o - offset)

    return window.mean(axis, *state, term=spread)


def window_backward(
    window: Window, x: jax.Array, offset: jax.Array, dcentred: jax.Array, dvariance: jax.Array
) -> jax.Array:
    """`dx` for `of_window`. Each window `i` adds `w (dmean[i] + 2 dvariance[i] (x - mean[i]))`."""
    anchor = _anchor(window, x)
    dmean = -dcentred.sum(window.channel_axes, keepdims=True)
    # The gradient that a window gives to an element that is equal to its anchor.
    danchor = window.spread_out(dmean - 2 * dvariance * offset)
    dvariance = window.spread_out(dvariance)
    anchors = window.mirror_padded(window.extended(anchor))
    for axis in window.axes:
        centre = window.crop(anchors, axis, mirrored=True)
        term = functools.partial(_moved_to, centre)
        danchor = window.mirrored_sum(axis, anchors, danchor, dvariance, term=term)
        dvariance = window.mirrored_sum(axis, dvariance)
        anchors = centre

    danchor = window.gathered(danchor, anchor)
    if not window.channel_axes:
        return dcentred + danchor
    dvariance = window.gathered(dvariance, anchor)
    return dcentred + _moved_to(x, anchor, danchor, dvariance) / _channels(window, x)


def residual_backward(
    window: Window, x: jax.Array, offset: jax.Array, dcentred: jax.Array, dvariance: jax.Array
) -> jax.Array:
    """`dx` for `of_residual`."""

    def mean_transposed(g: jax.Array) -> jax.Array:
        total = window.spread_out(g)
        for axis in window.axes:
            total = window.mirrored_sum(axis, total)
        return window.gathered(total, offset) / _channels(window, x)

    dcentred += 2 * centred(window, x, offset) * mean_transposed(dvariance)
    return dcentred - mean_transposed(dcentred.sum(window.channel_axes, keepdims=True))


def _moved_to(
    value: jax.Array, anchor: jax.Array, danchor: jax.Array, dvariance: jax.Array
) -> jax.Array:
    """The gradient for an element equal to `value`, from that for one equal to `anchor`."""
    return danchor + 2 * dvariance * (value - anchor)


def _channels(window: Window, x: jax.Array) -> int:
    return math.prod(x.shape[axis] for axis in window.channel_axes)
