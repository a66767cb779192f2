"""The definition: a depthwise convolution of the squared input.

    scale = k + a * (weights ⋆ x²)
    y     = x * scale**-beta

LRN's weights are all 1. `divisive_norm` runs the same code with its own.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._ops.lrn import padding
from lrnjax._ops.lrn.formulas import (
    gradients,
    scale_of,
    terms_in_range,
    times_power,
    zero_if_infinite,
)
from lrnjax._ops.lrn.op import LRN, Window


def refusal(op: LRN, x: jax.ShapeDtypeStruct, target: Target) -> None:
    return None


def forward(op: LRN, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    if op.padding != "zeros":
        return padding.forward(forward, op, x, save, target)
    energy = _correlate(x * x, op.weights, op.windows, target.platform)
    scale = scale_of(energy, op.a, op.k)
    return times_power(x, scale, op.beta), (scale,)


def backward(
    op: LRN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    (scale,) = residuals or forward(op, x, save=True, target=target)[1]
    if op.padding != "zeros":
        return padding.backward(backward, op, x, scale, g, wrt, target)
    correlate = functools.partial(_correlate, platform=target.platform)
    dop, dx = gradients(op, x, g, scale, wrt, correlate)
    if "weights" in wrt:
        squares = zero_if_infinite(x * x)
        transposed = jax.linear_transpose(lambda w: correlate(squares, w, op.windows), op.weights)
        parts = [transposed(t)[0] / (2 * factor) for t, factor in terms_in_range(op, x, g, scale)]
        dop["weights"] = sum(parts[1:], parts[0])
    return dop, dx


def _correlate(
    v: jax.Array, weights: jax.Array | None, windows: Sequence[Window], platform: str
) -> jax.Array:
    """Zero-padded correlation along the windows' axes, with one filter for every other index."""
    if weights is None:
        weights = jnp.ones([w.size for w in windows], v.dtype)
    pads = {w.axis: (w.before, w.after) for w in windows}
    axes = range(-v.ndim, 0)
    kernel = jnp.expand_dims(weights, [axis for axis in axes if axis not in pads])
    return _convolve(v, kernel, [pads.get(axis, (0, 0)) for axis in axes], platform)


def _convolve(
    v: jax.Array, kernel: jax.Array, pads: list[tuple[int, int]], platform: str
) -> jax.Array:
    """Every axis is spatial, and there is one feature.

    Merging axes would make XLA gather a sharded one. Feature groups would spread a NaN across
    channels, since XLA's CPU back end expands them to a dense float64 filter.
    """
    if platform == "cpu" and v.ndim < 4:  # from four axes on, XLA emits a far faster plain loop
        return _convolve(v[None], kernel[None], [(0, 0), *pads], platform)[0]
    if platform != "cpu" and v.ndim > 3 and (0, 0) in pads:  # cuDNN stops at three
        i = pads.index((0, 0))
        rest = kernel.squeeze(i), pads[:i] + pads[i + 1 :], platform
        return jax.vmap(lambda v: _convolve(v, *rest), i, i)(v)
    return lax.conv_general_dilated(
        v[None, None],
        kernel[None, None],
        window_strides=[1] * v.ndim,
        padding=pads,
        precision=lax.Precision.HIGHEST,  # or GPUs and TPUs round the squares to fewer bits
    )[0, 0]
