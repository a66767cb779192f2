"""Divisive normalization: LRN with a weighted window."""

from __future__ import annotations

import functools
import typing
from typing import Any

import jax
import jax.numpy as jnp

from lrnjax._core import autodiff, checks, sharding
from lrnjax._core.checks import ArrayLike, Ints
from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Backends, Implementation
from lrnjax._math.padding import Padding, fold
from lrnjax._math.slices import centred_reach
from lrnjax._math.stencil import Window
from lrnjax._ops.lrn import conv, native, pallas, xla
from lrnjax._ops.lrn.op import LRN
from lrnjax._ops.lrn.padding import PaddedFormula, PaddedKernel

BACKENDS = Backends(
    native=PaddedKernel(native), pallas=pallas, xla=PaddedFormula(xla), conv=PaddedFormula(conv)
)


def divisive_norm(
    x: ArrayLike,
    weights: ArrayLike,
    *,
    beta: ArrayLike = 0.5,
    k: ArrayLike = 1.0,
    axis: Ints = -1,
    padding: Padding = "zeros",
    implementation: Implementation | None = None,
) -> jax.Array:
    """`y = x * (k + weights ⋆ x**2)**-beta`, where `⋆` is a correlation.

    It is differentiable in `x`, `weights`, `beta` and `k`. Weights all equal to `alpha` give
    `local_response_norm` with `reduction="sum"`.

    >>> import jax.numpy as jnp, lrnjax
    >>> lrnjax.divisive_norm(jnp.array([1.0, 2.0]), jnp.array([1.0, 0.75]), beta=1, k=0).round(3)
    Array([0.25, 0.5 ], dtype=float32)

    Args:
        x: An array of rank 1 or more, taken as in `local_response_norm`.
        weights: Non-negative, with one axis for each in `axis`, in that order. Along an axis of
            length `n`, the centre tap is at index `(n - 1) // 2`.
        beta: The exponent.
        k: At least 0.
        axis: The axis or axes that the window runs along: channels, space or both.
        padding: What the window finds beyond the ends of an axis: `"zeros"`, or as in `jnp.pad`,
            `"wrap"` (for a circular axis, such as orientation), `"reflect"`, `"symmetric"` or
            `"edge"`.
        implementation: `"native"` (CPU, one or two axes), `"xla"`, `"conv"` (the definition) or
            `"plain"`, as in `local_response_norm`. None takes the fastest.

    Returns:
        `y`, of the shape of `x`.
    """
    x = checks.array("x", x)
    op = make_divisive_op(x, weights, beta, k, axis, padding)
    return autodiff.apply(BACKENDS, op, x, implementation=implementation)


def make_divisive_op(
    x: jax.Array | jax.ShapeDtypeStruct, weights: Any, beta: Any, k: Any, axis: Any, padding: Any
) -> LRN:
    """Checks the arguments, and describes the call."""
    axes = checks.axes("axis", axis, x.ndim)
    wide = statistic_dtype(x.dtype)
    weights = checks.not_negative("weights", weights)
    if weights.ndim != len(axes) or 0 in weights.shape:
        raise ValueError(
            f"weights must have one non-empty axis for each in axis={axis}, "
            f"got shape {weights.shape}"
        )
    padding = checks.one_of("padding", padding, typing.get_args(Padding))
    weights = _folded(weights.astype(wide), tuple(x.shape[a] for a in axes), padding)

    order = sorted(range(len(axes)), key=lambda i: axes[i])
    sizes = weights.shape
    return LRN(
        tuple(Window(axes[i], *centred_reach(sizes[i])) for i in order),
        1.0,
        checks.constant("beta", beta, wide),
        checks.constant("k", k, wide, minimum=0),
        jnp.transpose(weights, order),
        padding,
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _folded(weights: jax.Array, lengths: tuple[int, ...], padding: Padding) -> jax.Array:
    """Compiled, so that an eager call transfers no index to the device."""
    weights = sharding.replicate(weights)
    for axis, length in enumerate(lengths):
        weights = fold(weights, axis, length, padding)
    return weights
