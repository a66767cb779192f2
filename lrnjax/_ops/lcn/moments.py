"""A window's mean and variance, without the cancellation in `mean(x²) - mean²`.

They are taken one axis at a time, by the law of total variance:

    m' = Σ w m        v' = Σ w (v + (m - m')²)

A mean is held as an `offset` from an `anchor`, which is the element at the window's centre. So `x`
appears only in differences between neighbours, whose rounding does not grow with the brightness.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core import jax_compat
from lrnjax._core.padding import pad
from lrnjax._ops.lcn.window import Window

Pair = tuple[jax.Array, jax.Array]


def centred_and_variance(window: Window, x: jax.Array) -> Pair:
    """`x - mean`, and the variance. That has length 1 along a channel axis."""
    return _run(_moments, _moments_backward, window, x)


def centred(window: Window, x: jax.Array) -> jax.Array:
    """`x - mean`."""
    return _run(_centred, _centred_backward, window, x)


def mean(window: Window, v: jax.Array) -> jax.Array:
    """For `v` of one sign, which cannot cancel. It has length 1 along a channel axis."""
    return _run(_mean, _mean_backward, window, v.mean(window.channel_axes, keepdims=True))


def _moments(window: Window, x: jax.Array) -> Pair:
    anchor = _first_channel(window, x)
    own_offset = x - anchor if window.channel_axes else 0.0
    state = [anchor]  # then the offset and the variance, once they are not 0
    if window.channel_axes:
        offset = jnp.mean(own_offset, window.channel_axes, keepdims=True)
        variance = jnp.mean(jnp.square(own_offset - offset), window.channel_axes, keepdims=True)
        state += [offset, variance]
    state = [window.padded(v) for v in state]
    for axis in window.axes:
        state = _along_one_axis(window, axis, state)
    _, offset, variance = state
    return own_offset - offset, variance


def _along_one_axis(window: Window, axis: int, state: list[jax.Array]) -> list[jax.Array]:
    centre = window.crop(state[0], axis)
    offset = window.mean(axis, *state[:2], term=lambda a, o=0.0: a - centre + o)

    # With copies of its own, the variance shares no tap with the mean, which XLA would then store.
    (anchor, *moments), own_offset = window.stored((state[:2], offset))
    own_centre = window.crop(anchor, axis)

    def spread(a: jax.Array, o: Any = 0.0, v: Any = 0.0) -> jax.Array:
        return v + jnp.square(a - own_centre + o - own_offset)

    return [centre, offset, window.mean(axis, anchor, *moments, *state[2:], term=spread)]


def _moments_backward(window: Window, x: jax.Array, results: Pair, cotangents: Pair) -> jax.Array:
    """`dx[j] = g[j] + Σ_i w (dmean[i] + 2 dvariance[i] (x[j] - mean[i]))`, over the windows `i`."""
    g, dvariance = cotangents
    anchor = _first_channel(window, x)
    below_anchor = _first_channel(window, results[0])  # anchor - mean
    dmean = 2 * dvariance * below_anchor - g.sum(window.channel_axes, keepdims=True)
    dmean, dvariance = (_for_mirrored_sums(window, x, v) for v in (dmean, dvariance))

    neighbours = window.padded(anchor, mirrored=True)
    for axis in window.axes:
        centre = window.crop(neighbours, axis, mirrored=True)
        term = functools.partial(_moved_to, centre)
        dmean = window.mirrored_sum(axis, neighbours, dmean, dvariance, term=term)
        dvariance = window.mirrored_sum(axis, dvariance)
        neighbours = centre
    if window.channel_axes:
        dmean = _moved_to(x, anchor, dmean, dvariance)
    return g + dmean


def _moved_to(
    centre: jax.Array, anchor: jax.Array, dmean: jax.Array, dvariance: jax.Array
) -> jax.Array:
    """The gradient for an element equal to `centre`, from that for one equal to `anchor`."""
    return dmean + 2 * dvariance * (centre - anchor)


def _centred(window: Window, x: jax.Array) -> jax.Array:
    return _moments(window, x)[0]  # the compiler drops the variance


def _centred_backward(window: Window, x: jax.Array, result: jax.Array, g: jax.Array) -> jax.Array:
    return g - _mean_backward(window, x, result, g.sum(window.channel_axes, keepdims=True))


def _mean(window: Window, v: jax.Array) -> jax.Array:
    v = window.padded(v)
    for axis in window.axes:
        v = window.mean(axis, v)
    return v


def _mean_backward(window: Window, x: jax.Array, result: jax.Array, g: jax.Array) -> jax.Array:
    g = _for_mirrored_sums(window, x, g)
    for axis in window.axes:
        g = window.mirrored_sum(axis, g)
    return g


def _for_mirrored_sums(window: Window, x: jax.Array, g: jax.Array) -> jax.Array:
    """A mean's cotangent, as one channel's share, and padded."""
    for axis in window.channel_axes:
        g /= jnp.asarray(x.shape[axis], g.dtype)
    return window.padded(window.weighted_for_border(g), mirrored=True)


def _first_channel(window: Window, v: jax.Array) -> jax.Array:
    for axis in window.channel_axes:
        v = lax.slice_in_dim(v, 0, 1, axis=axis)
    return v


def _run(
    forward: Callable[..., Any], backward: Callable[..., jax.Array], window: Window, x: jax.Array
) -> Any:
    """`forward(window, x)`. For a padding made from `x`, it pads with that first, and crops."""
    window = window.folded(x.shape)
    run = forward if window.plain else functools.partial(_with_rule, forward, backward)
    if window.padding == "zeros" or window.padding == "ignore":
        return run(window, x)
    results = run(
        dataclasses.replace(window, padding="zeros"), pad(x, window.reach, window.padding)
    )
    for axis in window.axes:
        results = jax.tree.map(functools.partial(window.crop, axis=axis), results)
    return results


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_rule(
    forward: Callable[..., Any], backward: Callable[..., jax.Array], window: Window, x: jax.Array
) -> Any:
    """JAX's own gradient would store an array for each tap, and take several times as long."""
    return forward(window, x)


@functools.partial(_with_rule.defjvp, symbolic_zeros=True)
def _with_rule_jvp(
    forward: Callable[..., Any], backward: Callable[..., jax.Array], primals: Any, tangents: Any
) -> tuple[Any, Any]:
    """The tangent is `backward` transposed, which `grad` transposes back."""
    (window, x), (dwindow, dx) = primals, tangents
    results = _with_rule(forward, backward, window, x)
    terms = []
    if not jax_compat.is_zero_tangent(dx):
        _, transposed = jax.vjp(functools.partial(backward, window, x, results), results)
        terms += transposed(dx)
    if not all(map(jax_compat.is_zero_tangent, dwindow.weights)):
        dweights = [
            jnp.zeros_like(w) if jax_compat.is_zero_tangent(dw) else dw
            for w, dw in zip(window.weights, dwindow.weights, strict=True)
        ]
        dwindow = dataclasses.replace(window, weights=dweights)
        terms.append(jax.jvp(lambda window: forward(window, x), [window], [dwindow])[1])
    return results, functools.reduce(functools.partial(jax.tree.map, jnp.add), terms)
