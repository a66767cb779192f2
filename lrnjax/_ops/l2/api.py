"""L2 normalization."""

from __future__ import annotations

from typing import Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp

from lrnjax._core import autodiff, checks
from lrnjax._core.checks import ArrayLike, Ints
from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Backends, Implementation
from lrnjax._ops.l2 import native, pallas, xla
from lrnjax._ops.l2.op import L2

BACKENDS = Backends(native=native, pallas=pallas, xla=xla)


class _L2Keywords(TypedDict, total=False):
    axis: Ints
    epsilon: float
    implementation: Implementation | None


@overload
def l2_normalize(
    x: ArrayLike, *, return_norm: Literal[False] = ..., **_: Unpack[_L2Keywords]
) -> jax.Array: ...
@overload
def l2_normalize(
    x: ArrayLike, *, return_norm: Literal[True], **_: Unpack[_L2Keywords]
) -> tuple[jax.Array, jax.Array]: ...
@overload
def l2_normalize(
    x: ArrayLike, *, return_norm: bool, **_: Unpack[_L2Keywords]
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
def l2_normalize(
    x: ArrayLike,
    *,
    axis: Ints = -1,
    epsilon: float = 1e-12,
    return_norm: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`y = x / max(‖x‖₂, epsilon)`, with `dx = (g - y * Σ g y) / ‖x‖₂` from the cached norm.

    This is MyCaffe's `GlobResNormLayer` (`axis=1`), and torch's `normalize` (`eps=epsilon`).
    TensorFlow's `l2_normalize` clamps the squared norm, so its `epsilon` is this one squared.
    OpenVINO's `GRN` computes `x / sqrt(‖x‖² + bias)`, which agrees where `‖x‖²` is far above
    `bias`. Unlike in those, squares that overflow or underflow do not spoil `y`.

    An all-zero input gives 0. Its gradient is `g / epsilon`, or 0 where the dtype cannot hold
    `1 / epsilon`, as float16 cannot for the default.

    >>> import jax.numpy as jnp, lrnjax
    >>> lrnjax.l2_normalize(jnp.array([3e20, 4e20])).round(3)
    Array([0.6, 0.8], dtype=float32)

    Args:
        x: An array of rank 1 or more, taken as in `local_response_norm`.
        axis: The axis or axes that the norm is over. With `()`, each element is alone.
        epsilon: The least divisor, at least 0.
        return_norm: Also return `‖x‖₂`, not clamped, at least float32 and differentiable. The
            axes in `axis` are kept with length 1.
        implementation: As in `local_response_norm`: "native", "pallas", "xla" or "plain".

    Returns:
        `y`, or `(y, norm)`.
    """
    x = checks.array("x", x)
    return autodiff.apply(
        BACKENDS,
        make_l2_op(x, axis, epsilon),
        x,
        implementation=implementation,
        return_residuals=checks.flag("return_norm", return_norm),
    )


def make_l2_op(x: jax.Array | jax.ShapeDtypeStruct, axis: Ints, epsilon: float) -> L2:
    """Checks the arguments, and describes the call."""
    axes = checks.axes("axis", axis, x.ndim, allow_empty=True)
    epsilon = checks.number("epsilon", epsilon, minimum=0, dtype=statistic_dtype(x.dtype))
    inverse_fits = epsilon * float(jnp.finfo(x.dtype).max) >= 1
    return L2(tuple(sorted(axes)), epsilon, 1 / epsilon if inverse_fits else 0.0)
