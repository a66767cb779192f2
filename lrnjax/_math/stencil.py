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
class Shift:
    """`shift(v)[i]` is `v[i + offset]` along each negative axis, and 0 beyond the ends."""

    offsets: dict[int, int]
    margin: int = 0  # the least padding: shifts with a wide enough one read the same padded array

    def __call__(self, v: jax.Array) -> jax.Array:
        reach = {a: (max(self.margin, -n), max(self.margin, n)) for a, n in self.offsets.items()}
        padded = pad(v, reach)
        for axis, offset in self.offsets.items():
            start = reach[axis][0] + offset
            padded = lax.slice_in_dim(padded, start, start + v.shape[axis], axis=axis)
        return padded

    def __add__(self, other: Shift) -> Shift:
        axes = self.offsets | other.offsets
        offsets = {a: self.offsets.get(a, 0) + other.offsets.get(a, 0) for a in axes}
        return Shift(offsets, self.margin + other.margin)


NO_SHIFT = Shift({})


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

    def shifts(self) -> list[Shift]:
        """One for each tap, in row-major order. They pad with zeros."""
        offsets = itertools.product(*(range(-w.before, w.after + 1) for w in self.windows))
        # Separate padding takes a GPU fewer instructions. But with weights to learn, XLA would
        # then store an array for each tap.
        margin = 0 if self.weights is None else max(self.shape) // 2
        return [Shift(dict(zip(self.reach, offset, strict=True)), margin) for offset in offsets]

    def add(self, terms: Iterable[jax.Array]) -> jax.Array:
        """The weighted sum of one array for each tap."""
        if self.weights is not None:
            terms = map(operator.mul, jnp.unstack(self.weights.ravel()), terms)
        return functools.reduce(operator.add, terms)
