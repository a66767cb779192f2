"""Small frozen descriptions of what to compute, and of where it will run."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Constant: TypeAlias = float | jax.Array


def statistic_dtype(dtype: np.dtype) -> np.dtype:
    """The type that sums are computed and cached in: at least float32."""
    return np.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


@dataclasses.dataclass(frozen=True)
class Window:
    """The neighbours `i - before ... i + after` along one axis, clipped to its length.

    The axis is negative, so that `vmap` can add leading axes without changing it.
    """

    axis: int
    before: int
    after: int

    @property
    def size(self) -> int:
        return self.before + 1 + self.after


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class LRN:
    """`y = x * scale**-beta`, with `scale = k + a * (sum of x**2 over the windows)`.

    Windows are in axis order. Each of `a`, `beta` and `k` is a float, which is static, or an
    array, which is a leaf of this pytree. An array is a scalar, but for the leading axes of `x`
    that `vmap` gave it. `weights`, for `conv` only, adds one axis for each window to those.
    """

    windows: tuple[Window, ...]
    a: Constant
    beta: Constant
    k: Constant
    weights: jax.Array | None = None

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(window.axis for window in self.windows)

    @property
    def mirrored_windows(self) -> tuple[Window, ...]:
        return tuple(Window(w.axis, w.after, w.before) for w in self.windows)

    @property
    def constants(self) -> tuple[Constant, Constant, Constant]:
        return self.a, self.beta, self.k

    @property
    def traced(self) -> bool:
        return self.weights is not None or not all(isinstance(c, float) for c in self.constants)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        static = [c if isinstance(c, float) else None for c in self.constants]
        arrays = [None if isinstance(c, float) else c for c in self.constants]
        return [*arrays, self.weights], (self.windows, *static)

    @classmethod
    def tree_unflatten(cls, description: Any, children: Sequence[Any]) -> LRN:
        (windows, *static), (*arrays, weights) = description, children
        a, beta, k = (v if c is None else c for c, v in zip(static, arrays, strict=True))
        return cls(windows, a, beta, k, weights)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class L2:
    """`y = x / max(norm, epsilon)`, with the norm over `axes` (negative, in order)."""

    axes: tuple[int, ...]
    epsilon: float

    def slope_at_zero(self, dtype: np.dtype) -> float:
        """The derivative at an all-zero input: `1 / epsilon`, or 0 if `dtype` cannot hold that."""
        return 1 / self.epsilon if self.epsilon * float(jnp.finfo(dtype).max) >= 1 else 0.0


Operation: TypeAlias = LRN | L2


def statistic_shape(op: Operation, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of what the forward pass caches: LRN's scale, or the L2 norm."""
    if isinstance(op, LRN):
        return shape
    return tuple(1 if i - len(shape) in op.axes else n for i, n in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class Target:
    """What a call is being compiled for."""

    platform: str  # "cpu", "cuda", "rocm" or "tpu"
    device_kind: str | None = None  # "NVIDIA H100 80GB HBM3"; None if there is no such device here
    partitioned: bool = False  # XLA will split the call among devices
    exporting: bool = False  # for jax.export
