"""A separable window that sums to 1: its mean along one axis at a time, and the transpose."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core import jax_compat
from lrnjax._math.elementwise import along_axis
from lrnjax._math.padding import Padding, fold, pad
from lrnjax._math.slices import centred_reach, sliced_sum

T = TypeVar("T")
Term = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class SeparableWindow:
    """Forward, an array is `padded`, and then takes a `mean` along each axis.

    Backward, a cotangent is `spread_out`, takes a `mirrored_sum` along each, and is `gathered`.
    """

    weights: list[jax.Array]  # a vector for each of `axes`
    axes: tuple[int, ...]  # negative
    padding: Padding | Literal["ignore"]
    plain: bool  # use no barrier

    @property
    def reach(self) -> dict[int, tuple[int, int]]:
        return {a: centred_reach(len(w)) for a, w in zip(self.axes, self.weights, strict=True)}

    @property
    def mode(self) -> Padding:
        return "zeros" if self.padding == "ignore" else self.padding

    def folded(self, shape: tuple[int, ...]) -> SeparableWindow:
        """The same window, with no more taps than an array of this shape needs."""

        def shorten(weights: jax.Array, axis: int) -> jax.Array:
            if self.mode == "zeros":
                # The zeros count towards the variance, so one tap at each end keeps their weight.
                return fold(weights, 0, shape[axis] + 1, "edge")
            return fold(weights, 0, shape[axis], self.mode)

        return dataclasses.replace(self, weights=list(map(shorten, self.weights, self.axes)))

    def stored(self, arrays: T) -> T:
        if self.plain:
            return arrays
        return jax.tree.map(lambda v: jax_compat.stored(v, self.axes[-1]), arrays)

    def padded(self, v: jax.Array) -> jax.Array:
        return self.stored(pad(self.stored(v), self.reach, self.mode))

    def crop(self, v: jax.Array, axis: int, *, mirrored: bool = False) -> jax.Array:
        """Undoes `padded` along one axis, or `mirror_padded`."""
        before, after = self.reach[axis][:: -1 if mirrored else 1]
        return lax.slice_in_dim(v, before, v.shape[axis] - after, axis=axis)

    def crop_before(self, v: jax.Array, axis: int) -> jax.Array:
        """Undoes `padded` along the axes that come before this one."""
        return functools.reduce(self.crop, self.axes[: self.axes.index(axis)], v)

    def mean(self, axis: int, *padded: jax.Array, term: Term = lambda v: v) -> jax.Array:
        """The weighted mean of `term` over the taps along `axis`, as in `sliced_sum`."""
        weights = self.weights[self.axes.index(axis)]
        if self.padding != "ignore":
            return self.stored(sliced_sum(weights, [axis], *padded, term=term))
        inside = self._inside(self.crop(padded[0], axis), axis)
        total = sliced_sum(weights, [axis], inside, *padded, term=lambda i, *v: i * term(*v))
        return self.stored(total * self._border_factor(inside, axis))

    def blurred(self, v: jax.Array) -> jax.Array:
        """The mean of `v` over the whole window."""
        v = self.padded(v)
        for axis in self.axes:
            v = self.mean(axis, v)
        return v

    def border_factors(self, v: jax.Array) -> list[jax.Array]:
        """A vector along each axis. Their product scales the weights at each element of `v`."""
        axes = self.axes if self.padding == "ignore" else ()
        return [self._border_factor(self._inside(v, axis), axis) for axis in axes]

    def extended(self, v: jax.Array) -> jax.Array:
        """The elements that get a gradient: `v`, and any padding that is a copy of it."""
        return v if self.mode == "zeros" else pad(v, self.reach, self.mode)

    def mirror_padded(self, v: jax.Array) -> jax.Array:
        reach = {axis: (after, before) for axis, (before, after) in self.reach.items()}
        return self.stored(pad(v, reach))

    def spread_out(self, g: jax.Array) -> jax.Array:
        """A cotangent, padded so that each `extended` element finds every window that holds it."""
        g = self.stored(functools.reduce(jnp.multiply, self.border_factors(g), g))
        return self.mirror_padded(g if self.mode == "zeros" else pad(g, self.reach))

    def mirrored_sum(self, axis: int, *padded: jax.Array, term: Term = lambda v: v) -> jax.Array:
        """The weighted sum of `term` over the windows that hold each element, along `axis`."""
        weights = jnp.flip(self.weights[self.axes.index(axis)])
        return self.stored(sliced_sum(weights, [axis], *padded, term=term))

    def gathered(self, g: jax.Array, like: jax.Array) -> jax.Array:
        """Adds up the gradients of each element's copies in `extended(like)`."""
        return jax.linear_transpose(self.extended, like)(g)[0]

    def _inside(self, v: jax.Array, axis: int) -> jax.Array:
        """Along `axis`, 1 for each element of `v`, and 0 for its padding."""
        ones = along_axis(jnp.ones(v.shape[axis], v.dtype), v, axis)
        return self.stored(pad(ones, {axis: self.reach[axis]}))

    def _border_factor(self, inside: jax.Array, axis: int) -> jax.Array:
        """What makes the weights inside the array sum to 1."""
        return self.stored(1 / sliced_sum(self.weights[self.axes.index(axis)], [axis], inside))
