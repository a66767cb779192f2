"""Generalized divisive normalization: a matrix product or a convolution, so it needs no kernel."""

from __future__ import annotations

import typing
from typing import Any

import jax
import numpy as np

from lrnjax._core import checks
from lrnjax._core.checks import ArrayLike
from lrnjax._core.dispatch import preference
from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Constant
from lrnjax._math.padding import Padding
from lrnjax._math.pieces import map_shards
from lrnjax._ops.gdn import formula
from lrnjax._ops.gdn.formula import GDN

# A smaller epsilon was almost surely meant as a stabilizer, and would return about `x`.
_LEAST_EPSILON = 0.01


def generalized_divisive_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    *,
    inverse: bool = False,
    axis: int = -1,
    alpha: ArrayLike = 2.0,
    epsilon: ArrayLike = 0.5,
    padding: Padding = "zeros",
) -> jax.Array:
    """`y[i] = x[i] / (beta[i] + Σ_j gamma[..., j, i] ⋆ |x[j]|**alpha)**epsilon`.

    `i` and `j` are channels, and `⋆` is a correlation over the window of `gamma`, if it has one.
    This is GDN (Ballé, Laparra and Simoncelli, 2016), with its papers' names: **`epsilon` is an
    exponent**, and `beta` keeps the divisor from 0. Where the divisor is 0, so are `y` and its
    derivatives. Sums have at least float32's accuracy, unless `jax.default_matmul_precision` is
    set.

    >>> import jax.numpy as jnp, lrnjax
    >>> x = jnp.array([3.0, -4.0])
    >>> print(lrnjax.generalized_divisive_norm(x, jnp.ones((2, 2)), 0.0).round(3))
    [ 0.6 -0.8]
    >>> print(lrnjax.generalized_divisive_norm(x, jnp.ones((2, 2)), 1.0, alpha=1, epsilon=1))
    [ 0.375 -0.5  ]

    Args:
        x: An array, taken as in `local_response_norm`. The result has its dtype.
        gamma: At least 0, and of shape `(*window, in, out)`, like a Flax convolution's kernel.
            `in` and `out` are the number of channels. With a window, `in` may be 1, for each
            channel by itself. If `out` is 1 too, every channel has the same window. The window
            runs along the axes before `axis` if that is last, and otherwise along those after it.
            The centre of `n` taps is at index `(n - 1) // 2`.
        beta: At least 0. One value for each channel, or a scalar for all.
        inverse: Multiply by the divisor, as a decoder does. That undoes GDN only approximately.
        axis: The channel axis.
        alpha: The exponent of `|x|`, above 0. It may be traced, and is then differentiable.
        epsilon: The exponent of the divisor, at least 0.01. It may be traced too.
            tensorflow-compression's default for both is 1.
        padding: What the window finds beyond the ends of an axis, as in `divisive_norm`.
    """
    x = checks.array("x", x)
    axis = checks.integer("axis", axis)
    (channel,) = checks.axes("axis", axis, x.ndim)
    gamma = checks.not_negative("gamma", gamma, scalar=True)
    beta = checks.not_negative("beta", beta, scalar=True)
    _check_shapes(gamma.shape, beta.shape, x.shape[channel])

    window = gamma.shape[:-2]
    axes = checks.window_axes(f"gamma's window of shape {window}", len(window), axis, x.shape)
    epsilon = _check_exponent("epsilon", epsilon, statistic_dtype(x.dtype))
    call = GDN(
        gamma,
        beta,
        alpha=_check_exponent("alpha", alpha, statistic_dtype(x.dtype)),
        exponent=-epsilon if checks.flag("inverse", inverse) else epsilon,
        axis=channel,
        window_axes=axes,
        depthwise=bool(window) and gamma.shape[-2] == 1,
        padding=checks.one_of("padding", padding, typing.get_args(Padding)),
        # By default a GPU or a TPU would multiply with fewer bits than float32 has.
        precision=None if jax.config.jax_default_matmul_precision else "highest",
        plain=preference() == "plain",
    )
    return _apply(call, x)


def _check_exponent(name: str, value: Any, dtype: np.dtype) -> Constant:
    """`alpha` or `epsilon`, which may be traced."""
    exponent = checks.constant(name, value, dtype)
    if checks.is_traced(checks.unwrap(value)):
        return exponent
    given = checks.number(name, value)
    if name == "epsilon" and given < float(np.float32(_LEAST_EPSILON)):  # which rounds down
        raise ValueError(
            f"epsilon is an exponent, and must be at least {_LEAST_EPSILON}, got {given}. "
            "It is beta that stabilizes the divisor."
        )
    if given <= 0:
        raise ValueError(f"{name} is an exponent, and must be greater than 0, got {given}")
    return exponent


def _check_shapes(gamma: tuple[int, ...], beta: tuple[int, ...], channels: int) -> None:
    full, depthwise, shared = (channels, channels), (1, channels), (1, 1)
    if len(gamma) <= 2 and gamma != full:
        raise ValueError(
            f"gamma must have shape {full}, one for each pair of channels, got {gamma}"
        )
    if gamma[-2:] not in (full, depthwise, shared) or 0 in gamma[:-2]:
        raise ValueError(
            f"gamma must have a non-empty window and then the shape {full}, or {depthwise} for "
            f"each channel by itself, or {shared} for one window for every channel, got {gamma}"
        )
    if beta not in ((), (channels,)):
        raise ValueError(f"beta must have shape {(channels,)}, one for each channel, got {beta}")


@jax.jit
def _apply(call: GDN, x: jax.Array) -> jax.Array:
    return map_shards(formula.normalize, call, x, (*call.window_axes, call.axis))
