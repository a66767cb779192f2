"""Local response normalization."""

from __future__ import annotations

import math
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from lrnjax import _checks, _rules
from lrnjax._checks import Ints
from lrnjax._dispatch import check_implementation
from lrnjax._operations import LRN, Window, statistic_dtype

Reduction = Literal["mean", "sum"]


def local_response_norm(
    x: ArrayLike,
    size: Ints = 5,
    *,
    alpha: ArrayLike = 1e-4,
    beta: ArrayLike = 0.75,
    k: ArrayLike = 1.0,
    axis: Ints = -1,
    reduction: Reduction = "mean",
    before: Ints | None = None,
    cache_scale: bool = True,
    return_scale: bool = False,
    implementation: str | None = None,
) -> Any:
    """`y = x * scale**-beta`, with `scale = k + alpha * mean(x**2 over a window)`.

    The window is zero-padded, and its mean always divides by the full size. Where the scale is
    0, `y` and its gradient are 0. For another framework's arguments see `lrnjax.conventions`.

    >>> import jax.numpy as jnp, lrnjax
    >>> lrnjax.local_response_norm(jnp.array([3.0, 4.0]), 3, alpha=3, beta=0.5, k=0).round(3)
    Array([0.6, 0.8], dtype=float32)

    Args:
        x: An array of rank 1 or more. Floats keep their dtype, and 16-bit ones are computed in
            float32. Integers and booleans become the default float.
        size: The window's length, or one length for each axis.
        alpha: At least 0. Like `beta` and `k` it may be traced, and is then differentiable.
        beta: The exponent.
        k: At least 0, and above 0 if `alpha` is 0.
        axis: The axis that the window runs along, or a tuple of axes for a box window
            (within-channel LRN).
        reduction: `"mean"` divides `alpha` by the number of window elements; `"sum"` does not.
        before: How many neighbours come from lower indices. The default is `(size - 1) // 2`.
        cache_scale: Whether the backward pass reads a saved scale, or keeps only `x` and
            recomputes it. A call that is not differentiated saves nothing.
        return_scale: Also return the scale, which is at least float32 and differentiable.
        implementation: `"conv"`, `"xla"`, `"native"` (CPU) or `"pallas"` (GPU). A named one
            raises if it cannot run. None takes the fastest: see `choose_implementation`.

    Returns:
        `y`, or `(y, scale)`, each of the shape of `x`.
    """
    x = _checks.array("x", x)
    op = describe(x.shape, x.dtype, size, alpha, beta, k, axis, reduction, before)
    options = _rules.Options(
        check_implementation(implementation),
        _checks.flag("cache_scale", cache_scale),
        _checks.flag("return_scale", return_scale),
    )
    return _rules.normalize(options, op, x)


def local_response_norm_grad(
    x: ArrayLike,
    g: ArrayLike,
    size: Ints = 5,
    *,
    scale: ArrayLike | None = None,
    alpha: ArrayLike = 1e-4,
    beta: ArrayLike = 0.75,
    k: ArrayLike = 1.0,
    axis: Ints = -1,
    reduction: Reduction = "mean",
    before: Ints | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`dx = g * scale**-beta - 2 * a * beta * x * Wᵀ(g * x * scale**(-beta - 1))`.

    This is the backward pass that `jax.grad` runs for `local_response_norm`. `Wᵀ` sums over the
    mirrored window, and `a` is `alpha`, divided by the window's elements for `"mean"`.

    >>> import jax.numpy as jnp, lrnjax
    >>> lrnjax.local_response_norm_grad(jnp.ones(1), jnp.ones(1), 1, alpha=3, beta=1).round(3)
    Array([-0.125], dtype=float32)

    Args:
        x: The forward pass's input.
        g: The cotangent of `y`, of the shape of `x`.
        scale: The scale from `return_scale=True`, or None to recompute it.

    The other arguments are those of `local_response_norm`.
    """
    x = _checks.array("x", x)
    g = _checks.array("g", g, shape=x.shape).astype(x.dtype)
    if scale is not None:
        scale = _checks.array("scale", scale, shape=x.shape).astype(statistic_dtype(x.dtype))
    op = describe(x.shape, x.dtype, size, alpha, beta, k, axis, reduction, before)
    return _rules.gradient(check_implementation(implementation), op, x, scale, g)


def describe(
    shape: tuple[int, ...],
    dtype: np.dtype,
    size: Any,
    alpha: Any,
    beta: Any,
    k: Any,
    axis: Any,
    reduction: Any,
    before: Any,
) -> LRN:
    """Checks the arguments, and describes the call."""
    axes = _checks.axes("axis", axis, len(shape))
    sizes = _for_each_axis("size", size, len(axes), minimum=1)
    if before is None:
        before = [(n - 1) // 2 for n in sizes]
    befores = _for_each_axis("before", before, len(axes), minimum=0)
    if any(b >= n for b, n in zip(befores, sizes, strict=True)):
        raise ValueError(f"before must be less than size, which is {size}, got {before}")
    windows = [
        Window(a, _clip(b, shape[a]), _clip(n - 1 - b, shape[a]))
        for a, n, b in sorted(zip(axes, sizes, befores, strict=True))
    ]

    wide = statistic_dtype(dtype)
    a = _checks.constant("alpha", alpha, wide, minimum=0)
    beta = _checks.constant("beta", beta, wide)
    bias = _checks.constant("k", k, wide, minimum=0)
    if not any(_checks.is_traced(c) or float(c) > 0 for c in (alpha, k)):
        raise ValueError(f"alpha and k must not both be 0, got alpha={alpha} and k={k}")
    if _checks.one_of("reduction", reduction, ("mean", "sum")) == "mean":
        a = a / float(math.prod(sizes))
    return LRN(tuple(windows), a, beta, bias)


def _for_each_axis(name: str, value: Any, count: int, *, minimum: int) -> list[int]:
    values = value if _checks.is_sequence(value) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} must be an int, or {count} of them to match axis, got {value}")
    return [_checks.integer(name, v, minimum=minimum) for v in values]


def _clip(reach: int, length: int) -> int:
    """Neighbours beyond the axis add nothing. A symbolic length may be any."""
    return reach if jax.export.is_symbolic_dim(length) else min(reach, max(length - 1, 0))
