"""A window sum as a depthwise convolution."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.op import Target
from lrnjax._math.stencil import Stencil


def convolve(v: jax.Array, stencil: Stencil, target: Target) -> jax.Array:
    """Correlates `v` with the weights along the windows' axes, with one filter for all the rest."""
    weights = jnp.ones(stencil.shape, v.dtype) if stencil.weights is None else stencil.weights
    axes, reach = range(-v.ndim, 0), stencil.reach
    kernel = jnp.expand_dims(weights, [axis for axis in axes if axis not in reach])
    if stencil.padding != "zeros":
        v, reach = stencil.extend(v), {}
    return _convolve(v, kernel, [reach.get(axis, (0, 0)) for axis in axes], target.platform)


def _convolve(
    v: jax.Array, kernel: jax.Array, pads: list[tuple[int, int]], platform: str
) -> jax.Array:
    """Every axis is spatial, and there is one feature.

    Merging axes would make XLA gather a sharded one. Feature groups would spread a NaN across
    channels, since XLA's CPU back end expands them to a dense float64 filter.
    """
    if platform == "cpu" and v.ndim < 4:  # from four axes on, XLA emits a far faster plain loop
        return _convolve(v[None], kernel[None], [(0, 0), *pads], platform)[0]
    if platform != "cpu" and v.ndim > 3 and 1 in kernel.shape:  # cuDNN stops at three
        i = kernel.shape.index(1)
        rest = kernel.squeeze(i), pads[:i] + pads[i + 1 :], platform
        return jax.vmap(lambda v: _convolve(v, *rest), i, i)(v)
    return lax.conv_general_dilated(
        v[None, None],
        kernel[None, None],
        window_strides=[1] * v.ndim,
        padding=pads,
        precision=lax.Precision.HIGHEST,  # or GPUs and TPUs round the squares to fewer bits
    )[0, 0]
