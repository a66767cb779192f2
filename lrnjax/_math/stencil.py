"""A window over one or more axes. A tap is one position in it, and reads a shifted array."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._math.padding import Padding, pad


@dataclasses.dataclass(frozen=True)
class Window:
    """The neighbours `i - before ... i + after` along a negative axis."""

    axis: int
    before: int
    after: int

    @property
    def size(self) -> int:
        return self.before + 1 + self.after


@dataclasses.dataclass(frozen=True)
class Stencil:
    """Windows in axis order, with a weight for each tap. `weights=None` means all 1."""

    windows: tuple[Window, ...]
    weights: jax.Array | None = None
    padding: Padding = "zeros"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(window.size for window in self.windows)

    @property
    def taps(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> dict[int, tuple[int, int]]:
        """`(before, after)`, by axis."""
        return {w.axis: (w.before, w.after) for w in self.windows}

    @property
    def centre(self) -> int:
        """The row-major index of the tap that reads the element itself."""
        return functools.reduce(lambda index, w: index * w.size + w.before, self.windows, 0)

    def mirrored(self) -> Stencil:
        """The flipped stencil. With zero padding, its sum is the transpose of this one's."""
        windows = tuple(Window(w.axis, w.after, w.before) for w in self.windows)
        return Stencil(windows, None if self.weights is None else jnp.flip(self.weights))

    def extend(self, v: jax.Array) -> jax.Array:
        """`v`, padded by each window's `before` and `after`."""
        return pad(v, self.reach, self.padding)

    def read(self, extended: jax.Array, tap: Sequence[int | jax.Array]) -> jax.Array:
        """What one tap reads from an extended array, for every position of the window."""
        start: list[Any] = [0] * extended.ndim
        shape = list(extended.shape)
        for window, offset in zip(self.windows, tap, strict=True):
            start[window.axis] = offset
            shape[window.axis] -= window.size - 1
        if isinstance(tap[0], int):
            return lax.slice(extended, start, list(map(operator.add, start, shape)))
        return lax.dynamic_slice(extended, [jnp.asarray(i, jnp.int32) for i in start], shape)

    def shifts(self, v: jax.Array) -> list[jax.Array]:
        """What each tap reads from `v`, in row-major order."""
        extended = self.extend(v)
        return [self.read(extended, tap) for tap in itertools.product(*map(range, self.shape))]

    def add(self, terms: Iterable[jax.Array]) -> jax.Array:
        """The weighted sum of one array for each tap."""
        if self.weights is not None:
            terms = map(operator.mul, jnp.unstack(self.weights.ravel()), terms)
        return functools.reduce(operator.add, terms)
