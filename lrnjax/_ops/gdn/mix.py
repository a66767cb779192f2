"""`Σ_j gamma[..., j, i] ⋆ v[j]`, for each shape of `gamma`."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.mixing import mix_axis
from lrnjax._core.padding import Padding, fold, pad
from lrnjax._core.taps import centred_reach, window_sum


def is_depthwise(gamma: jax.Array) -> bool:
    return gamma.ndim > 2 and gamma.shape[-2] == 1


def mix(
    v: jax.Array, gamma: jax.Array, axis: int, window_axes: tuple[int, ...], padding: Padding
) -> jax.Array:
    """The channels lie along `axis`. Axes are negative."""
    if v.size == 0:  # there is nothing to pad with
        return v
    if not window_axes:
        return mix_axis(v, gamma, axis)
    for i, window_axis in enumerate(window_axes):
        gamma = fold(gamma, i, v.shape[window_axis], padding)
    reach = {a: centred_reach(n) for a, n in zip(window_axes, gamma.shape[:-2], strict=True)}
    if is_depthwise(gamma):
        along_channels = [gamma.shape[-1] if a == axis else 1 for a in range(-v.ndim, 0)]
        weights = gamma.reshape(*gamma.shape[:-2], *along_channels)
        return window_sum(weights, window_axes, pad(v, reach, padding))
    if padding == "zeros":  # the convolution adds these without a padded copy
        return _convolve(v, gamma, axis, reach)
    return _convolve(pad(v, reach, padding), gamma, axis, dict.fromkeys(reach, (0, 0)))


def _convolve(
    v: jax.Array, gamma: jax.Array, axis: int, zeros: dict[int, tuple[int, int]]
) -> jax.Array:
    """`zeros` has the padding of each of the window's axes. All other axes become one batch."""
    rank = len(zeros)
    inner = [*zeros, axis]
    last = range(-len(inner), 0)
    v = jnp.moveaxis(v, inner, last)
    batch, image = v.shape[: last[0]], v.shape[last[0] :]
    channels_last = (0, rank + 1, *range(1, rank + 1))
    layouts = lax.ConvDimensionNumbers(channels_last, (rank + 1, rank, *range(rank)), channels_last)
    y = lax.conv_general_dilated(
        v.reshape(-1, *image), gamma, [1] * rank, list(zeros.values()), dimension_numbers=layouts
    )
    return jnp.moveaxis(y.reshape(*batch, *y.shape[1:]), last, inner)
