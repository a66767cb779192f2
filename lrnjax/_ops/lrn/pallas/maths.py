"""The arithmetic of one run of channels, in registers. The kernels only move the data.

A run is some adjacent channels of one pixel, and its halo is the channels on either side that its
windows reach. Both are lists of float32 vectors, with one vector for each channel and one element
for each thread. A neighbouring channel is then a neighbouring list entry, so threads never
exchange values.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._gpu.types import Roots
from lrnjax._ops.lrn.op import Window

Run: TypeAlias = Sequence[jax.Array]

_TINY = float(np.finfo(np.float32).tiny)
_LARGEST = float(np.finfo(np.float32).max)
_LIFT = 2.0**64


@dataclasses.dataclass(frozen=True)
class Halo:
    """How far beyond its run a formula reads an operand. Past the axis's ends it reads `fill`."""

    before: int
    after: int
    fill: float = 0.0

    def around(self, run: int) -> range:
        return range(-self.before, run + self.after)

    def mask(self, value: jax.Array, place: jax.Array, away: int, runs: int) -> jax.Array:
        """`value`, or the fill if run number `place + away` is not one of a pixel's `runs`."""
        if away == 0:
            return value
        inside = place >= -away if away < 0 else place < runs - away
        return jnp.where(inside, value, np.float32(self.fill))


@dataclasses.dataclass(frozen=True)
class Formula:
    """`apply` takes a run of each operand, halo included, and gives a run of each result."""

    name: str
    halos: tuple[Halo, ...]
    apply: Callable[..., Sequence[Run]]
    flops: int  # for each element, roughly
    saves_scale: bool = False

    def operand_dtypes(self, dtype: np.dtype[Any]) -> list[np.dtype[Any]]:
        """Of `x`, the cotangent and the scale, or as many of those as it takes."""
        return [dtype, dtype, np.dtype(np.float32)][: len(self.halos)]

    def result_dtypes(self, dtype: np.dtype[Any]) -> list[np.dtype[Any]]:
        return [dtype, np.dtype(np.float32)] if self.saves_scale else [dtype]

    def with_roots(self, roots: Roots) -> Callable[..., Sequence[Run]]:
        """`apply`, with a kernel's own square roots."""
        return functools.partial(self.apply, roots=roots)


@dataclasses.dataclass(frozen=True)
class Maths:
    window: Window
    a: float
    beta: float
    k: float

    def forward(self, *, save: bool) -> Formula:
        def apply(x: Run, roots: Roots) -> Sequence[Run]:
            scale = self._scale(x)
            y = [
                self._zero_at_zero_scale(s, self._times_power(v, s, roots.rsqrt(s), roots))
                for v, s in zip(x[self.window.before :], scale, strict=False)
            ]
            return (y, scale) if save else (y,)

        halo = Halo(self.window.before, self.window.after)
        return Formula("lrn_forward", (halo,), apply, self.window.size + 4, save)

    def backward(self, *, cached: bool) -> Formula:
        mirrored, size = Halo(self.window.after, self.window.before), self.window.size
        if cached:
            halos = (mirrored, mirrored, dataclasses.replace(mirrored, fill=1.0))
            return Formula("lrn_backward", halos, self._gradient, size + 8)

        def apply(x: Run, g: Run, roots: Roots) -> Sequence[Run]:
            return self._gradient(x[self.window.before :], g, self._scale(x), roots)

        return Formula("lrn_backward", (Halo(size - 1, size - 1), mirrored), apply, 2 * size + 10)

    def _gradient(self, x: Run, g: Run, scale: Run, roots: Roots) -> Sequence[Run]:
        """`dx_i = direct_i + slope * x_i * sum(direct_j * ratio_j)`, over the mirrored window.

        `direct` is `g * scale**-beta`, and `ratio` is `x / scale`. Their product can leave
        float32's range when `dx` does not. If `k` bounds both from above, multiply the product
        by a large constant so that it cannot underflow; that holds for `g` up to about 1e14.
        Otherwise multiply each ratio by `x_i` first, which costs more.
        """
        slope, size = -2 * self.a * self.beta, self.window.size
        bounded = self.k >= 1e-3 and 0 <= self.beta <= 1 and abs(slope) >= _LIFT * _TINY
        direct, ratios = [], []
        for xi, gi, s in zip(x, g, scale, strict=False):
            root = roots.rsqrt(s)
            direct.append(self._zero_at_zero_scale(s, self._times_power(gi, s, root, roots)))
            lifted = root * _LIFT if bounded else root
            ratios.append(self._zero_at_zero_scale(s, xi * root * lifted))
        centres = range(self.window.after, len(direct) - self.window.before)
        if not slope:
            return ([direct[c] for c in centres],)
        if bounded:
            sums = _window_sums([d * r for d, r in zip(direct, ratios, strict=True)], size)
            pairs = zip(centres, sums, strict=True)
            return ([direct[c] + slope / _LIFT * (x[c] * total) for c, total in pairs],)
        dx = []
        for first, c in enumerate(centres):
            factor = slope * x[c]
            terms = (direct[j] * (ratios[j] * factor) for j in range(first, first + size))
            dx.append(functools.reduce(operator.add, terms, direct[c]))
        return (dx,)

    def _scale(self, x: Run) -> Run:
        sums = _window_sums([v * v for v in x], self.window.size)
        if self.a < _TINY:  # an overflowed sum would make 0 * inf
            return [jnp.full_like(total, self.k) for total in sums]
        return [self.k + self.a * total for total in sums]

    def _zero_at_zero_scale(self, scale: jax.Array, value: jax.Array) -> jax.Array:
        """0 where the scale is 0, or subnormal. A positive `k` rules that out."""
        return value if self.k >= _TINY else jnp.where(scale < _TINY, np.float32(0), value)

    def _times_power(
        self, v: jax.Array, scale: jax.Array, root: jax.Array, roots: Roots
    ) -> jax.Array:
        """`v * scale**-beta`, given `root = scale**-0.5`."""
        match self.beta:
            case 0.75:
                return v * (root * roots.sqrt(root))
            case 0.5:
                return v * root
            case 1.0:
                return v * root * root
            case 0.0:
                return v
        limit = root if self.beta > 0 else scale
        if abs(self.beta) < 1:
            return v * jnp.where(scale < np.inf, _finite_power(scale, -self.beta), limit)
        # In two halves, since the power can leave float32's range when the product does not.
        half = jnp.minimum(_finite_power(scale, -self.beta / 2), _LARGEST)
        half = jnp.where(scale < np.inf, half, limit)
        return v * half * half


def _window_sums(values: Run, size: int) -> Run:
    """The sum of each `size` adjacent values. They share partial sums, and never subtract."""
    starts = range(len(values) - size + 1)
    if size == 1:
        return values
    if size % 2 == 0:
        shorter = _window_sums(values[:-1], size - 1)
        return [shorter[i] + values[i + size - 1] for i in starts]
    # The windows at 2j and 2j + 1 share all but one value each.
    pairs = [a + b for a, b in zip(values[1::2], values[2::2], strict=False)]
    shared = _window_sums(pairs, size // 2)
    return [shared[i // 2] + values[i + size - 1 if i % 2 else i] for i in starts]


def _finite_power(base: jax.Array, exponent: float) -> jax.Array:
    """Mosaic GPU has no `pow`, and `exp2(exponent * log2(base))` loses digits as `base` grows.

    So split `base` into `m * 2**e` with `m` near 1, and keep the large part's product exact.
    """
    bits = lax.bitcast_convert_type(base, jnp.int32)
    e = (bits - int(np.float32(0.5**0.5).view(np.int32))) >> 23
    m = lax.bitcast_convert_type(bits - (e << 23), jnp.float32)
    e = e.astype(jnp.float32)
    coarse = float((np.float32(exponent).view(np.int32) & np.int32(-256)).view(np.float32))
    # The whole power of two is built from bits, in halves so that it overflows only if the result
    # does. `exp2` gets a small argument, since not every back end's is accurate for a large one.
    n = jnp.minimum(jnp.maximum(coarse / 2 * e, -126.0), 127.0).astype(jnp.int32)
    half = lax.bitcast_convert_type((n + 127) << 23, jnp.float32)
    rest = coarse * e - 2 * n.astype(jnp.float32) + (exponent - coarse) * e
    return half * jnp.exp2(rest + exponent * _log2(m)) * half


def _log2(v: jax.Array) -> jax.Array:
    return lax.log(v) * float(1 / np.log(2))
