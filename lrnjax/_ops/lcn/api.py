"""Local contrast normalization."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from lrnjax._core import checks, jax_compat
from lrnjax._core.checks import ArrayLike, Ints
from lrnjax._core.dispatch import preference
from lrnjax._core.dtypes import statistic_dtype
from lrnjax._math.gaussian import MOST_WEIGHTS, check_sigma, entries
from lrnjax._math.padding import Padding
from lrnjax._math.pieces import map_shards
from lrnjax._ops.lcn import formula
from lrnjax._ops.lcn.formula import LCN, Variance

_MOST_COLOURS = 4  # a longer last axis of a rank 3 input may as well be a width


def local_contrast_norm(
    x: ArrayLike,
    size: Ints = 7,
    *,
    sigma: ArrayLike | Sequence[ArrayLike] | None = None,
    axis: Ints | None = None,
    channel_axis: int | None = None,
    variance: Variance = "window",
    k: ArrayLike = 0.0,
    minimum: ArrayLike = 1e-4,
    padding: Padding | Literal["ignore"] = "ignore",
) -> jax.Array:
    """`y = (x - mean) / max(std + k, minimum)`, with the mean and `std` of a window.

    It works on differences between neighbours, so a bright image loses no precision, and a flat
    one gives exactly 0. Where the divisor is 0, so is `y`. docs/recipes.md has MSCN and Jarrett's.

    >>> import jax.numpy as jnp, lrnjax
    >>> print(lrnjax.local_contrast_norm(jnp.array([1e6, 1e6, 1e6 + 3]), 3, axis=0).round(3))
    [ 0.    -0.707  1.   ]

    Args:
        x: An array, taken as in `local_response_norm`. The result has its dtype.
        size: The window's length, or one for each axis, up to 10**7. Its centre is at
            `(size - 1) // 2`.
        sigma: None for a box, or the standard deviation of a Gaussian as in `gaussian_weights`.
            It may be traced, and is then differentiable. Either window sums to 1.
        axis: The axis or axes that the window runs along. None takes rank 2 as one image (H, W),
            and higher ranks as (..., H, W, C). Rank 3 needs `axis` unless C is at most 4.
        channel_axis: If given, the mean and the variance are over all of this axis too.
        variance: `"window"` is that of the window about its own mean. `"residual"` is the window's
            mean of `(x - mean)**2`, where each element has the mean of its own window.
        k: At least 0. Like `minimum` it may be traced, and is then differentiable.
        minimum: The least divisor, at least 0.
        padding: With `"ignore"`, the weights inside the array are scaled to sum to 1. The others
            are as in `divisive_norm`.
    """
    x = checks.array("x", x)
    wide = statistic_dtype(x.dtype)
    axes = _image_axes(x.shape) if axis is None else checks.axes("axis", axis, x.ndim)
    call = LCN(
        sizes=_sizes(size, len(axes)),
        sigma=None if sigma is None else _sigmas(sigma, len(axes), wide),
        axes=axes,
        channel_axes=_channel_axes(channel_axis, axes, x.shape),
        padding=checks.one_of("padding", padding, ("ignore", *typing.get_args(Padding))),
        variance=checks.one_of("variance", variance, typing.get_args(Variance)),
        k=checks.constant("k", k, wide, minimum=0),
        minimum=checks.constant("minimum", minimum, wide, minimum=0),
        plain=preference() == "plain",
    )
    return _apply(call, x)


@jax.jit
def _apply(call: LCN, x: jax.Array) -> jax.Array:
    return map_shards(formula.normalize, call, x, call.axes + call.channel_axes)


def _image_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The height and the width, if the shape leaves no doubt."""
    if len(shape) == 1:
        raise ValueError(f"axis must be given for an x of shape {shape}: axis=0 for a signal")
    if len(shape) == 2:
        return (-2, -1)
    if len(shape) == 3 and (jax.export.is_symbolic_dim(shape[-1]) or shape[-1] > _MOST_COLOURS):
        raise ValueError(
            f"axis must be given for an x of shape {shape}: axis=(0, 1) for one image (H, W, C), "
            "or axis=(1, 2) for a stack of grey images (N, H, W) or one image (C, H, W)"
        )
    return (-3, -2)


def _sizes(size: Any, count: int) -> tuple[int, ...]:
    sizes = tuple(checks.integer("size", n, minimum=1) for n in _for_each_axis("size", size, count))
    if max(sizes) > MOST_WEIGHTS:
        raise ValueError(f"size must be at most {MOST_WEIGHTS:,}, got {size}")
    return sizes


def _sigmas(sigma: Any, count: int, dtype: np.dtype) -> list[jax.Array]:
    """As arrays, so that a new value compiles nothing."""
    sigmas = [check_sigma(s, dtype) for s in _for_each_axis("sigma", sigma, count)]
    # An explicit transfer, which `jax.transfer_guard("disallow")` permits.
    with jax_compat.keeping_float64(np.zeros((), dtype)):
        return [jax.device_put(dtype.type(s)) if isinstance(s, float) else s for s in sigmas]


def _for_each_axis(name: str, value: Any, count: int) -> list[Any]:
    values = entries(checks.unwrap(value), count)
    if len(values) != count:
        raise ValueError(f"{name} must be a number, or {count} of them to match axis, got {value}")
    return values


def _channel_axes(
    channel_axis: Any, axes: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[int, ...]:
    if channel_axis is None:
        return ()
    found = checks.axes("channel_axis", checks.integer("channel_axis", channel_axis), len(shape))
    if found[0] in axes:
        raise ValueError(f"channel_axis must not be one of the window's axes, got {channel_axis}")
    return () if shape[found[0]] == 1 else found  # one channel has nothing to average
