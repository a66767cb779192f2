"""A window's mean and variance, without the cancellation in `mean(x²) - mean²`.

They are taken one axis at a time, by the law of total variance:

    m' = Σ w m        v' = Σ w (v + (m - m')²)

A mean is held as an `offset` from an `anchor`, which is the element at the window's centre. So `x`
appears only in differences between neighbours, whose rounding does not grow with the brightness.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._ops.lcn.rule import Arrays, with_rule
from lrnjax._ops.lcn.window import Window


def centred_and_variance(window: Window, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x - mean`, and the variance. That has length 1 along a channel axis."""
    own_offset, state = _over_channels(window, x)
    offset, variance = with_rule(_moments, _moments_backward, window, state)
    return own_offset - offset, variance


def centred(window: Window, x: jax.Array) -> jax.Array:
    """`x - mean`."""
    own_offset, state = _over_channels(window, x)
    return own_offset - with_rule(_offset, _offset_backward, window, state[:2])[0]


def mean(window: Window, v: jax.Array) -> jax.Array:
    """For `v` of one sign, which cannot cancel. It has length 1 along a channel axis."""
    return with_rule(_mean, _mean_backward, window, [v.mean(window.channel_axes, keepdims=True)])[0]


def _over_channels(window: Window, x: jax.Array) -> tuple[Any, Arrays]:
    """`x - anchor`, and each position's state: the anchor, then any offset and variance."""
    if not window.channel_axes:
        return 0.0, [x]
    (axis,) = window.channel_axes
    anchor = lax.stop_gradient(lax.slice_in_dim(x, 0, 1, axis=axis))  # any constant would cancel
    own_offset = x - anchor
    offset = jnp.mean(own_offset, axis, keepdims=True)
    variance = jnp.mean(jnp.square(own_offset - offset), axis, keepdims=True)
    return own_offset, [anchor, offset, variance]


def _moments(window: Window, state: Arrays) -> Arrays:
    """The window's offset and variance."""
    state = [window.padded(v) for v in state]
    for axis in window.axes:
        centre, offset = _offset_along(window, axis, state[:2])
        state = [centre, offset, _variance_along(window, axis, state, offset)]
    return state[1:]


def _offset(window: Window, state: Arrays) -> Arrays:
    state = [window.padded(v) for v in state]
    for axis in window.axes:
        state = _offset_along(window, axis, state)
    return state[1:]


def _mean(window: Window, arrays: Arrays) -> Arrays:
    v = window.padded(arrays[0])
    for axis in window.axes:
        v = window.mean(axis, v)
    return [v]


def _offset_along(window: Window, axis: int, state: Arrays) -> Arrays:
    centre = window.crop(state[0], axis)
    return [centre, window.mean(axis, *state, term=lambda a, o=0.0: a - centre + o)]


def _variance_along(window: Window, axis: int, state: Arrays, offset: jax.Array) -> jax.Array:
    # With copies of its own, the variance shares no tap with the offset, which XLA would store.
    state, offset = window.stored((state, offset))
    centre = window.crop(state[0], axis)

    def spread(a: jax.Array, o: Any = 0.0, v: Any = 0.0) -> jax.Array:
        return v + jnp.square(a - centre + o - offset)

    return window.mean(axis, *state, term=spread)


def _moments_backward(window: Window, state: Arrays, results: Arrays, g: Arrays) -> Arrays:
    """`dm[j] = Σ_i w (doffset[i] + 2 dvariance[i] (m[j] - mean[i]))`, over the windows `i`."""
    doffset, dvariance = g
    dmean = window.spread_out(doffset - 2 * dvariance * results[0])
    dvariance = window.spread_out(dvariance)
    anchor = window.mirror_padded(window.extended(state[0]))
    for axis in window.axes:
        centre = window.crop(anchor, axis, mirrored=True)
        term = functools.partial(_moved_to, centre)
        dmean = window.mirrored_sum(axis, anchor, dmean, dvariance, term=term)
        dvariance = window.mirrored_sum(axis, dvariance)
        anchor = centre

    dmean = window.gathered(dmean, state[0])
    if len(state) == 1:
        return [dmean - doffset]
    dvariance = window.gathered(dvariance, state[0])
    dmean += 2 * dvariance * state[1]
    return [dmean - doffset, dmean, dvariance]


def _moved_to(
    centre: jax.Array, anchor: jax.Array, dmean: jax.Array, dvariance: jax.Array
) -> jax.Array:
    """The gradient for an element equal to `centre`, from that for one equal to `anchor`."""
    return dmean + 2 * dvariance * (centre - anchor)


def _offset_backward(window: Window, state: Arrays, results: Arrays, g: Arrays) -> Arrays:
    (dmean,) = _mean_backward(window, state, results, g)
    return [dmean - g[0], dmean][: len(state)]


def _mean_backward(window: Window, arrays: Arrays, results: Arrays, g: Arrays) -> Arrays:
    dv = window.spread_out(g[0])
    for axis in window.axes:
        dv = window.mirrored_sum(axis, dv)
    return [window.gathered(dv, arrays[0])]
