"""A separable window that sums to 1, and its mean along one axis at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.numerics import along_axis
from lrnjax._core.op import Pytree
from lrnjax._core.padding import Padding, fold, pad
from lrnjax._core.taps import centred_reach, window_sum

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Window(Pytree):
    """Axes are negative. The methods that take a padded array need `"zeros"` or `"ignore"`."""

    weights: list[jax.Array]  # a vector for each of `axes`
    axes: tuple[int, ...]
    channel_axes: tuple[int, ...]  # none or one, which the window covers whole
    padding: Padding | Literal["ignore"]
    plain: bool  # use no custom rule and no barrier

    @property
    def reach(self) -> dict[int, tuple[int, int]]:
        return {a: centred_reach(len(w)) for a, w in zip(self.axes, self.weights, strict=True)}

    def folded(self, shape: tuple[int, ...]) -> Window:
        """The same window, with no more taps than an array of this shape needs."""

        def shorten(weights: jax.Array, axis: int) -> jax.Array:
            if self.padding == "zeros" or self.padding == "ignore":
                # The zeros count towards the variance, so one tap at each end keeps their weight.
                return fold(weights, 0, shape[axis] + 1, "edge")
            return fold(weights, 0, shape[axis], self.padding)

        return dataclasses.replace(self, weights=list(map(shorten, self.weights, self.axes)))

    def stored(self, arrays: T) -> T:
        """Makes XLA store `arrays`. It would otherwise compute them again for every tap."""
        return arrays if self.plain else lax.optimization_barrier(arrays)

    def padded(self, v: jax.Array, *, mirrored: bool = False) -> jax.Array:
        reach = {a: (r[1], r[0]) if mirrored else r for a, r in self.reach.items()}
        return self.stored(pad(self.stored(v), reach))

    def crop(self, v: jax.Array, axis: int, *, mirrored: bool = False) -> jax.Array:
        """Undoes `padded` along one axis."""
        before, after = self.reach[axis][:: -1 if mirrored else 1]
        return lax.slice_in_dim(v, before, v.shape[axis] - after, axis=axis)

    def mean(
        self, axis: int, *padded: jax.Array, term: Callable[..., jax.Array] = lambda v: v
    ) -> jax.Array:
        """That of `term` over the taps along `axis`, as in `window_sum`."""
        weights = self.weights[self.axes.index(axis)]
        if self.padding == "zeros":
            return self.stored(window_sum(weights, [axis], *padded, term=term))
        inside = self._inside(self.crop(padded[0], axis), axis)
        total = window_sum(weights, [axis], inside, *padded, term=lambda i, *v: i * term(*v))
        return self.stored(total * self._share(inside, axis))

    def weighted_for_border(self, g: jax.Array) -> jax.Array:
        """`g` times the factor that `mean` gives each position along every axis."""
        if self.padding == "ignore":
            for axis in self.axes:
                g *= self._share(self._inside(g, axis), axis)
        return g

    def mirrored_sum(
        self, axis: int, *padded: jax.Array, term: Callable[..., jax.Array] = lambda v: v
    ) -> jax.Array:
        """Over the windows that hold each element. With the factor above, it transposes `mean`."""
        weights = jnp.flip(self.weights[self.axes.index(axis)])
        return self.stored(window_sum(weights, [axis], *padded, term=term))

    def _inside(self, v: jax.Array, axis: int) -> jax.Array:
        """Along `axis`, 1 for each element of `v`, and 0 for its padding."""
        ones = along_axis(jnp.ones(v.shape[axis], v.dtype), v, axis)
        return self.stored(pad(ones, {axis: self.reach[axis]}))

    def _share(self, inside: jax.Array, axis: int) -> jax.Array:
        return self.stored(1 / window_sum(self.weights[self.axes.index(axis)], [axis], inside))
