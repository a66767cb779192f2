"""LRN's arithmetic for one thread, which the kernels of LRN and of the fused LRN-pool share.

It runs in float32, and then tests whether every step stayed within range. If any thread's did not,
the whole warp runs the same formula again in float64, whose range is wide enough for any input.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._gpu import threads
from lrnjax._gpu.runs import Run

T = TypeVar("T")
# `extend(run, before, after)` adds neighbouring channels, unless the thread has loaded them itself.
Extend: TypeAlias = Callable[[Run, int, int], Run]

# The gradient's terms are scaled up by this, since they would underflow long before dx does.
_HEADROOM = 2.0**64
_SAFE_EXPONENT = 100  # in float32, the scale and its power stay within 2**±this
_LARGEST_SLOPE = 2.0**120  # for float32, with the headroom
_LARGEST_A = 2.0**40  # for float32; its inverse is the least
_HIGH_BITS = -(2**12)  # masks a float32 to 12 significant bits, so that short products are exact
_LARGEST_WIDE_EXPONENT = 500  # float32 cannot hold such a power, yet products fit in float64


@dataclasses.dataclass(frozen=True)
class Formula:
    """`y = x * scale**-beta`, with `scale = k + a * Σ x²` over the channels `before` to `after`."""

    before: int
    after: int
    a: float
    beta: float
    k: float

    @property
    def size(self) -> int:
        return self.before + 1 + self.after

    @property
    def slope(self) -> float:
        return -2 * self.a * self.beta

    def forward(self, x: Run, extend: Extend) -> tuple[Run, Run]:
        """`y` and the scale."""

        def compute(x: Run) -> tuple[Run, Run]:
            scale = self._scale(x, extend)
            return {c: x[c] * self._power(s) for c, s in scale.items()}, scale

        if not self.suits_float32:
            return _in_float64(compute, x)
        y, scale = compute(x)
        return _redone_if_out_of_range(self._in_range(x, scale), (y, scale), compute, x)

    def backward(self, x: Run, g: Run, scale: Run | None, extend: Extend) -> Run:
        """`dx`. Without a cached `scale`, or if that is out of range, it computes the scale."""

        def compute(x: Run, g: Run) -> Run:
            return self._gradient(x, g, self._scale(x, extend), extend)

        if not self.suits_float32:
            return _in_float64(compute, x, g)
        scale = scale or self._scale(x, extend)
        dx = self._gradient(x, g, scale, extend)
        in_range = self._in_range(x, scale) & (abs(_total(dx.values())) < np.inf)
        return _redone_if_out_of_range(in_range, dx, compute, x, g)

    def _scale(self, x: Run, extend: Extend) -> Run:
        sums = _window_sums({c: v * v for c, v in x.items()}, self.before, self.after, extend)
        if self.a == 0:  # an infinite x must not reach its neighbours
            return {c: jnp.full_like(total, self.k) for c, total in sums.items()}
        return {c: self.k + self.a * total for c, total in sums.items()}

    def _gradient(self, x: Run, g: Run, scale: Run, extend: Extend) -> Run:
        """`dx = direct + slope * x * Σ direct * x / scale`, summed over the mirrored window."""
        direct = {c: g[c] * self._power(s) for c, s in scale.items()}
        terms = {c: direct[c] * (x[c] * self._scaled_slope(s)) for c, s in scale.items()}
        sums = _window_sums(terms, self.after, self.before, extend)
        if self.slope == 0:  # an infinite x would make its terms NaN
            return {c: direct[c] for c in sums}
        return {c: direct[c] + x[c] * total * (1 / _HEADROOM) for c, total in sums.items()}

    def _power(self, scale: jax.Array) -> jax.Array:
        """`scale**-beta`."""
        if self.beta == 0:
            power = jnp.ones_like(scale)
        elif scale.dtype == np.float32 and self.beta in (0.5, 0.75, 1.0):
            power = root = threads.approximate("rsqrt", scale)
            if self.beta != 0.5:
                power = root * (root if self.beta == 1 else threads.approximate("sqrt", root))
        else:
            power = _any_power(scale, -self.beta)
        return self._zero_at_zero(scale, power)

    def _scaled_slope(self, scale: jax.Array) -> jax.Array:
        """`_HEADROOM * slope / scale`."""
        narrow = scale.dtype == np.float32
        root = threads.approximate("rsqrt", scale) if narrow else _any_power(scale, -0.5)
        return self._zero_at_zero(scale, root * (_HEADROOM * self.slope) * root)

    def _zero_at_zero(self, scale: jax.Array, value: jax.Array) -> jax.Array:
        return value if self.k else jnp.where(scale == 0, 0.0, value)

    def _safe_scales(self) -> tuple[float, float]:
        """The least and the greatest scale for float32.

        Between them the power is a normal number, squares that underflow do not matter, and the
        result of `_scaled_slope` is finite and at least 1.
        """
        most = 2.0 ** (_SAFE_EXPONENT / max(1, abs(self.beta)))
        scaled_slope = _HEADROOM * abs(self.slope)
        least = max(1 / most, self.a * 2.0**-_SAFE_EXPONENT, scaled_slope / _LARGEST_SLOPE)
        return least, min(most, scaled_slope or most)

    @property
    def suits_float32(self) -> bool:
        """False if the constants are so extreme that every input must run in float64."""
        least, most = self._safe_scales()
        ordinary_a = self.a == 0 or 1 / _LARGEST_A < self.a < _LARGEST_A
        return ordinary_a and (self.k == 0 or least <= self.k < most)

    def _in_range(self, x: Run, scale: Run) -> jax.Array:
        least, most = self._safe_scales()
        # Together these windows cover every channel, so the sum of their scales bounds each scale.
        *others, last = scale.values()
        in_range = _total([*others[:: self.size], last]) < most
        if self.k == 0:  # a scale of 0 is right only for a window of zeros
            for v in x.values():
                in_range &= (v == 0) | (abs(v) >= math.sqrt(least / self.a))
        return in_range


def _redone_if_out_of_range(
    in_range: jax.Array, results: T, compute: Callable[..., T], *runs: Run
) -> T:
    """`results`, or if any lane is out of range, `compute(*runs)` in float64."""
    keep = threads.in_whole_warp(in_range)
    return lax.cond(keep, lambda: results, lambda: _in_float64(compute, *runs))


def _in_float64(compute: Callable[..., T], *runs: Run) -> T:
    with jax.enable_x64():
        wide = compute(*jax.tree.map(lambda v: v.astype(np.float64), runs))
        return jax.tree.map(lambda v: v.astype(np.float32), wide)


def _total(values: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, values)


def _window_sums(run: Run, before: int, after: int, extend: Extend) -> Run:
    """The window sum for each channel whose whole window is in the extended run."""
    run = extend(run, before, after)
    return dict(enumerate(_sliding_sums(list(run.values()), before + 1 + after), min(run) + before))


def _sliding_sums(values: Sequence[jax.Array], size: int) -> Sequence[jax.Array]:
    """The sum of each `size` adjacent values. They share partial sums, and never subtract."""
    starts = range(len(values) - size + 1)
    if size == 1:
        return values
    if size % 2 == 0:
        shorter = _sliding_sums(values[:-1], size - 1)
        return [shorter[i] + values[i + size - 1] for i in starts]
    # The windows at 2j and 2j + 1 share all but one value each.
    pairs = [a + b for a, b in zip(values[1::2], values[2::2], strict=False)]
    shared = _sliding_sums(pairs, size // 2)
    return [shared[i // 2] + values[i + size - 1 if i % 2 else i] for i in starts]


def _any_power(base: jax.Array, exponent: float) -> jax.Array:
    """`base**exponent` with float32's accuracy, and the range of the dtype of `base`.

    `exp2(exponent * log2(base))` would lose digits as `base` grows. So split `base` into
    `m * 2**e`, with `m` near 1, and keep the large part of the product exact.
    """
    info, bits_type = np.finfo(base.dtype), np.dtype(f"i{base.dtype.itemsize}")
    bits = lax.bitcast_convert_type(base, bits_type)
    e_bits = (bits - np.array(0.5**0.5, base.dtype).view(bits_type)) >> info.nmant
    m = lax.bitcast_convert_type(bits - (e_bits << info.nmant), base.dtype).astype(np.float32)
    e = e_bits.astype(np.int32).astype(np.float32)

    coarse = float((np.float32(exponent).view(np.int32) & np.int32(_HIGH_BITS)).view(np.float32))
    exact, rest = coarse * e, (exponent - coarse) * e + exponent * threads.approximate("lg2", m)
    limit = float(min(info.maxexp - 2, _LARGEST_WIDE_EXPONENT))
    whole = jnp.minimum(jnp.maximum(exact + rest, -limit), limit).astype(np.int32)
    fraction = jnp.minimum(exact - whole.astype(np.float32) + rest, 2.0)
    two_to_whole = (whole.astype(bits_type) + (info.maxexp - 1)) << info.nmant
    power = threads.approximate("ex2", fraction).astype(base.dtype)
    power *= lax.bitcast_convert_type(two_to_whole, base.dtype)
    at_infinity = base if exponent > 0 else jnp.where(base == np.inf, 0.0, base)
    return jnp.where(base < np.inf, power, at_infinity)
