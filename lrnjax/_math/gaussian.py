"""A Gaussian window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from lrnjax._core import checks, jax_compat
from lrnjax._core.checks import ArrayLike, Ints
from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Constant

# Below this, every weight but the centre's is exactly 0, even in float64.
NARROWEST = 0.02

MOST_WEIGHTS = 10**7  # a window is built whole, so a mistyped size must not fill the memory


@overload
def gaussian_weights(size: Ints, sigma: float | Sequence[float] = ...) -> np.ndarray: ...
@overload
def gaussian_weights(
    size: Ints, sigma: ArrayLike | Sequence[ArrayLike]
) -> np.ndarray | jax.Array: ...
def gaussian_weights(
    size: Ints, sigma: ArrayLike | Sequence[ArrayLike] = 1.0
) -> np.ndarray | jax.Array:
    """`weights[d] ∝ exp(-d² / (2 sigma²))` at distance `d` from the centre, summing to 1.

    The centre is at index `(size - 1) // 2`, as is the centre tap of `divisive_norm`.

    >>> import jax, lrnjax
    >>> lrnjax.gaussian_weights(3).round(3)
    array([0.274, 0.452, 0.274])
    >>> lrnjax.gaussian_weights((7, 7, 3), sigma=(2, 2, 1)).shape
    (7, 7, 3)
    >>> print(f"{jax.grad(lambda sigma: lrnjax.gaussian_weights(3, sigma)[1])(1.0):.3f}")
    -0.248

    Args:
        size: The length of the window, or one length for each of its axes. The window may have
            up to 10**7 elements.
        sigma: The standard deviation in elements, or one for each axis. It is above 0. It may be
            traced, and is then differentiable, and its sign is ignored.

    Returns:
        A float64 NumPy array, or a JAX array if `sigma` is traced.
    """
    sizes = [checks.integer("size", n, minimum=1) for n in entries(size, 1)]
    if not sizes:
        raise ValueError(f"size must have at least one entry, got {size!r}")
    if math.prod(sizes) > MOST_WEIGHTS:
        raise ValueError(f"size must give at most {MOST_WEIGHTS:,} weights, got {size!r}")
    sigmas = [checks.unwrap(s) for s in entries(checks.unwrap(sigma), len(sizes))]
    if len(sigmas) != len(sizes):
        raise ValueError(f"sigma must have one entry for each of size={size!r}, got {sigma!r}")
    traced = [s for s in sigmas if checks.is_traced(s)]
    xp: Any = jnp if traced else np
    dtypes = [statistic_dtype(checks.float_dtype("sigma", s.dtype)) for s in traced]
    dtype = np.result_type(*dtypes or [np.dtype(np.float64)])

    with jax_compat.keeping_float64(traced):
        weights = xp.ones((), dtype)
        for length, width in zip(sizes, sigmas, strict=True):
            width = xp.maximum(abs(check_sigma(width, dtype)), NARROWEST)
            distance = (np.arange(length) - (length - 1) // 2).astype(dtype)
            bell = xp.exp(-0.5 * (distance / width) ** 2)
            weights = xp.outer(weights, bell).reshape(*weights.shape, length)
        return weights / weights.sum()


def check_sigma(sigma: Any, dtype: np.dtype) -> Constant:
    """An array if it is traced, and otherwise a float above 0."""
    if checks.is_traced(sigma := checks.unwrap(sigma)):
        return checks.constant("sigma", sigma, dtype)
    if (number := checks.number("sigma", sigma)) <= 0:
        raise ValueError(f"sigma must be greater than 0, got {number!r}")
    return min(number, float(jnp.finfo(dtype).max))


def entries(value: Any, count: int) -> list[Any]:
    """Those of a sequence or a vector, or else `count` times the one value."""
    several = checks.is_sequence(value) or getattr(value, "ndim", 0) == 1
    return list(value) if several else [value] * count
