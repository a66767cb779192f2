"""L2 normalization."""

from __future__ import annotations

from typing import Any

from jax.typing import ArrayLike

from lrnjax import _checks, _rules
from lrnjax._checks import Ints
from lrnjax._dispatch import check_implementation
from lrnjax._operations import L2, statistic_dtype


def l2_normalize(
    x: ArrayLike,
    *,
    axis: Ints = -1,
    epsilon: float = 1e-12,
    return_norm: bool = False,
    implementation: str | None = None,
) -> Any:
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
        axis: The axis or axes that the norm is over.
        epsilon: The least divisor, at least 0.
        return_norm: Also return `‖x‖₂`, not clamped, at least float32 and differentiable. The
            axes in `axis` are kept with length 1.
        implementation: As in `local_response_norm`.

    Returns:
        `y`, or `(y, norm)`.
    """
    x = _checks.array("x", x)
    op = L2(
        tuple(sorted(_checks.axes("axis", axis, x.ndim))),
        _checks.number("epsilon", epsilon, minimum=0, dtype=statistic_dtype(x.dtype)),
    )
    options = _rules.Options(
        check_implementation(implementation),
        with_statistic=_checks.flag("return_norm", return_norm),
    )
    return _rules.normalize(options, op, x)
