"""Local response normalization."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal, TypedDict, Unpack, overload

import jax

from lrnjax._core import autodiff, checks
from lrnjax._core.checks import ArrayLike, Ints
from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Backends, Implementation
from lrnjax._math.stencil import Window
from lrnjax._ops.lrn import conv, native, pallas, xla
from lrnjax._ops.lrn.op import LRN

BACKENDS = Backends(native=native, pallas=pallas, xla=xla, conv=conv)

Reduction = Literal["mean", "sum"]


class _LRNKeywords(TypedDict, total=False):
    alpha: ArrayLike
    beta: ArrayLike
    k: ArrayLike
    axis: Ints
    reduction: Reduction
    before: Ints | None
    cache_scale: bool
    implementation: Implementation | None


@overload
def local_response_norm(
    x: ArrayLike, size: Ints = ..., *, return_scale: Literal[False] = ..., **_: Unpack[_LRNKeywords]
) -> jax.Array: ...
@overload
def local_response_norm(
    x: ArrayLike, size: Ints = ..., *, return_scale: Literal[True], **_: Unpack[_LRNKeywords]
) -> tuple[jax.Array, jax.Array]: ...
@overload
def local_response_norm(
    x: ArrayLike, size: Ints = ..., *, return_scale: bool, **_: Unpack[_LRNKeywords]
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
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
    implementation: Implementation | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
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
        implementation: `"native"` (CPU), `"pallas"` (GPU), `"xla"`, `"conv"` (the definition) or
            `"plain"` (no primitive and no custom rule, for tools that interpret a program). A
            named one raises if it cannot run. None takes the fastest: see `choose_implementation`.

    Returns:
        `y`, or `(y, scale)`, each of the shape of `x`.
    """
    x = checks.array("x", x)
    op = make_lrn_op(x, size, alpha, beta, k, axis, reduction, before)
    return autodiff.apply(
        BACKENDS,
        op,
        x,
        implementation=implementation,
        cache=checks.flag("cache_scale", cache_scale),
        return_residuals=checks.flag("return_scale", return_scale),
    )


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
    implementation: Implementation | None = None,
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
    x = checks.array("x", x)
    g = checks.array("g", g, shape=x.shape).astype(x.dtype)
    wide = statistic_dtype(x.dtype)
    saved = () if scale is None else (checks.array("scale", scale, shape=x.shape).astype(wide),)
    op = make_lrn_op(x, size, alpha, beta, k, axis, reduction, before)
    return autodiff.input_gradient(BACKENDS, op, x, saved, g, implementation=implementation)


def make_lrn_op(
    x: jax.Array | jax.ShapeDtypeStruct,
    size: Any,
    alpha: Any,
    beta: Any,
    k: Any,
    axis: Any,
    reduction: Any,
    before: Any,
) -> LRN:
    """Checks the arguments, and describes the call."""
    axes = checks.axes("axis", axis, x.ndim)
    sizes = _for_each_axis("size", size, len(axes), minimum=1)
    if before is None:
        before = [(n - 1) // 2 for n in sizes]
    befores = _for_each_axis("before", before, len(axes), minimum=0)
    if any(b >= n for b, n in zip(befores, sizes, strict=True)):
        raise ValueError(f"before must be less than size, which is {size}, got {before}")
    windows = [
        Window(a, _clip(b, x.shape[a]), _clip(n - 1 - b, x.shape[a]))
        for a, n, b in sorted(zip(axes, sizes, befores, strict=True))
    ]

    wide = statistic_dtype(x.dtype)
    a = checks.constant("alpha", alpha, wide, minimum=0)
    beta = checks.constant("beta", beta, wide)
    bias = checks.constant("k", k, wide, minimum=0)
    if not any(
        checks.is_traced(c) or jax.device_get(c) > 0 for c in map(checks.unwrap, (alpha, k))
    ):
        raise ValueError(f"alpha and k must not both be 0, got alpha={alpha} and k={k}")
    if checks.one_of("reduction", reduction, ("mean", "sum")) == "mean":
        count = float(math.prod(sizes))
        a = a / count if isinstance(a, float) else _divide(a, count)
    return LRN(tuple(windows), a, beta, bias)


@functools.partial(jax.jit, static_argnums=1)
def _divide(a: jax.Array, count: float) -> jax.Array:
    """Compiled, so that an eager call does not transfer `count` to the device."""
    return a / count


def _for_each_axis(name: str, value: Any, count: int, *, minimum: int) -> list[int]:
    values = value if checks.is_sequence(value) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} must be an int, or {count} of them to match axis, got {value}")
    return [checks.integer(name, v, minimum=minimum) for v in values]


def _clip(reach: int, length: int) -> int:
    """Shortens `reach` to the axis, since padding adds only zeros. Not for a symbolic length."""
    return reach if jax.export.is_symbolic_dim(length) else min(reach, max(length - 1, 0))
