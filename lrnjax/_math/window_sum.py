"""The weighted sum over each element's window, and the choice of how to compute it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.op import Target
from lrnjax._math import banded
from lrnjax._math.convolution import convolve
from lrnjax._math.slices import sliced_sum
from lrnjax._math.stencil import NO_SHIFT, Shift, Stencil, Window

_MOST_SLICES = 49  # with more taps, one slice for each takes too long to compile
_MOST_UNWEIGHTED_SLICES = 16  # a larger window without weights is quicker from partial sums
_BANDED_OVERHEAD_IN_SLICES = 8
_MULTIPLICATIONS_PER_SLICE = 16  # of a matrix product, in the time that one slice takes


@dataclasses.dataclass(frozen=True)
class WindowSum:
    """`W(term)` adds up a term over each window, as in `W(lambda shift: shift(x) ** 2)`.

    A term is a function of a `Shift`, which it applies to every array that it reads. So it can be
    computed once and stored, or again for each tap. A NaN or an infinity reaches only its own
    windows, except in the banded product.
    """

    stencil: Stencil
    target: Target

    @property
    def is_small(self) -> bool:
        return self.stencil.taps <= _MOST_SLICES

    @property
    def branch_free(self) -> bool:
        """Whether a branch would take longer than the sum: never so on one CPU device."""
        costly = not (self.target.branches_are_cheap or self.target.inlined)
        return costly and self.is_small

    @property
    def tap_by_tap(self) -> bool:
        """Whether each tap computes its own term, so that no array of them goes through memory."""
        few = self.stencil.weights is not None or self.stencil.taps <= _MOST_UNWEIGHTED_SLICES
        return self.branch_free and few and self.stencil.padding == "zeros"

    def __call__(self, term: Callable[[Shift], jax.Array]) -> jax.Array:
        if self.tap_by_tap:
            return self.stencil.add(map(term, self.stencil.shifts()))
        return self.of_array(term(NO_SHIFT))

    def transposed(self, term: Callable[..., jax.Array], factor: jax.Array) -> jax.Array:
        """`factor` times the sum of a term over the windows that hold each element.

        `term(shift, factor)` is the term times a factor. Taken inside, the factor can keep a tiny
        term from underflowing.
        """
        mirrored = dataclasses.replace(self, stencil=self.stencil.mirrored())
        if self.tap_by_tap:
            return mirrored(lambda shift: term(shift, factor))
        terms = term(NO_SHIFT, 1.0)
        if self.stencil.padding == "zeros":  # XLA runs this faster than JAX's own transpose
            return factor * mirrored.of_array(terms)
        return factor * jax.vjp(self.of_array, factor)[1](terms)[0]

    def weights_gradient(
        self, term: Callable[..., jax.Array], factor: jax.Array, g: jax.Array
    ) -> jax.Array:
        """The gradient of the weights, if `g` is the cotangent of `transposed(term, factor)`."""
        if self.tap_by_tap:
            shifts = reversed(self.stencil.mirrored().shifts())
            sums = [jnp.sum(term(shift, factor) * g) for shift in shifts]
            return jnp.stack(sums).reshape(self.stencil.shape)

        def with_weights(weights: jax.Array | None) -> jax.Array:
            stencil = dataclasses.replace(self.stencil, weights=weights)
            return dataclasses.replace(self, stencil=stencil).of_array(factor * g)

        return jax.vjp(with_weights, self.stencil.weights)[1](term(NO_SHIFT, 1.0))[0]

    def of_array(self, v: jax.Array) -> jax.Array:
        stencil = self.stencil
        if stencil.weights is None:
            return functools.reduce(_box_sum, stencil.windows, v)
        if _prefers_banded(stencil, v.shape, self.target):
            return banded.banded_sum(v, stencil)
        if not self.is_small:
            return convolve(v, stencil, self.target)
        return sliced_sum(stencil.weights, list(stencil.reach), stencil.extend(v))


class Convolution(WindowSum):
    """Always a convolution."""

    branch_free = False

    def of_array(self, v: jax.Array) -> jax.Array:
        return convolve(v, self.stencil, self.target)


def _prefers_banded(stencil: Stencil, shape: tuple[int, ...], target: Target) -> bool:
    cost = banded.cost(stencil, shape, target) / _MULTIPLICATIONS_PER_SLICE
    if stencil.taps > _MOST_SLICES:
        return stencil.taps > _BANDED_OVERHEAD_IN_SLICES + cost
    # Prefer slices on several devices: they exchange only the edges of a split axis.
    overhead = _BANDED_OVERHEAD_IN_SLICES * len(stencil.windows)
    return not target.partitioned and stencil.taps > overhead + cost


def _box_sum(v: jax.Array, window: Window) -> jax.Array:
    """An unweighted sum. A long window adds one partial sum for each set bit of its size."""
    box = Stencil((window,))
    part = functools.partial(lax.slice_in_dim, axis=window.axis)
    runs, length, parts = box.extend(v), v.shape[window.axis], []
    if window.size <= _MOST_UNWEIGHTED_SLICES:
        return box.add(box.read(runs, [tap]) for tap in range(window.size))
    for width in (2**bit for bit in range(window.size.bit_length())):
        if half := width // 2:  # runs[i] becomes the sum of `width` elements from i on
            runs = part(runs, 0, -half) + part(runs, half, None)
        if window.size & width:
            start = window.size % width
            parts.append(part(runs, start, start + length))
    return box.add(parts)
