"""The definition: a depthwise convolution of the squared input.

    scale = k + a * (weights ⋆ x²)
    y     = x * scale**-beta

LRN's weights are all 1. `divisive_norm` runs the same code with its own.
"""

from __future__ import annotations

from collections.abc import Sequence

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


def objection(op: Operation, x: jax.ShapeDtypeStruct, target: Target, *, named: bool) -> None:
    return None


def forward(
    op: Operation, x: jax.Array, *, save: bool, platform: str
) -> tuple[jax.Array, jax.Array]:
    if isinstance(op, L2):  # no window, so nothing to convolve
        return l2_forward(op, x)
    wide = widen(x)
    scale = scale_of(correlate(wide * wide, _weights(op, wide), op.windows, platform), op.a, op.k)
    return (wide * gain(scale, op.beta)).astype(x.dtype), scale


def backward(
    op: Operation, x: jax.Array, g: jax.Array, saved: jax.Array | None, *, platform: str
) -> jax.Array:
    if isinstance(op, L2):
        return l2_backward(op, x, g, saved)
    scale = forward(op, x, save=True, platform=platform)[1] if saved is None else saved
    # x reaches every scale whose window holds it: the same correlation, mirrored.
    mirrored = jnp.flip(_weights(op, scale), range(-len(op.windows), 0))
    dscale = scale_cotangent(x, g, scale, op.beta)
    return input_cotangent(
        op, x, g, scale, correlate(dscale, mirrored, op.mirrored_windows, platform)
    )


def _weights(op: LRN, like: jax.Array) -> jax.Array:
    return jnp.ones([w.size for w in op.windows], like.dtype) if op.weights is None else op.weights


def correlate(
    v: jax.Array, weights: jax.Array, windows: Sequence[Window], platform: str
) -> jax.Array:
    """Zero-padded correlation along the windows' axes, with one filter for every other index."""
    if weights.ndim > len(windows):  # a filter for each leading index, from vmap
        return jax.vmap(lambda v, w: correlate(v, w, windows, platform))(v, weights)
    padding = {w.axis: (w.before, w.after) for w in windows}
    axes = range(-v.ndim, 0)
    kernel = jnp.expand_dims(weights, [axis for axis in axes if axis not in padding])
    return _convolve(v, kernel, [padding.get(axis, (0, 0)) for axis in axes], platform)


def _convolve(
    v: jax.Array, kernel: jax.Array, padding: list[tuple[int, int]], platform: str
) -> jax.Array:
    """Every axis is spatial, and there is one feature.

    Merging axes would make XLA gather a sharded one. Feature groups would spread a NaN across
    channels, since XLA's CPU back end expands them to a dense float64 filter.
    """
    if platform == "cpu" and v.ndim < 4:  # from four axes on, XLA emits a far faster plain loop
        return _convolve(v[None], kernel[None], [(0, 0), *padding], platform)[0]
    if platform != "cpu" and v.ndim > 3 and (0, 0) in padding:  # cuDNN stops at three
        i = padding.index((0, 0))
        rest = kernel.squeeze(i), padding[:i] + padding[i + 1 :], platform
        return jax.vmap(lambda v: _convolve(v, *rest), i, i)(v)
    return lax.conv_general_dilated(
        v[None, None],
        kernel[None, None],
        window_strides=[1] * v.ndim,
        padding=padding,
        precision=lax.Precision.HIGHEST,  # or GPUs and TPUs round the squares to fewer bits
    )[0, 0]
