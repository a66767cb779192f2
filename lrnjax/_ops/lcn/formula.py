"""Local contrast normalization and its derivative.

A window's mean and variance are taken one axis at a time, by the law of total variance:

    m' = Σ w m        v' = Σ w (v + (m - m')²)

A mean is held as an `offset` from an `anchor`, which is the element at the window's centre. So `x`
appears only in differences between neighbours, whose rounding does not grow with the brightness.

Where a variance may have left the range, the call is redone with `x`, `k` and `minimum` rescaled by
several powers of two, called units. `y` is the same in any unit, so each element takes its result
from the one that suits its own window.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._core import jax_compat
from lrnjax._core.dtypes import widen
from lrnjax._core.op import Constant, Pytree, Tangents
from lrnjax._core.redo import redo_if
from lrnjax._math.elementwise import one_if_zero
from lrnjax._math.gaussian import NARROWEST, gaussian_weights
from lrnjax._math.padding import Padding
from lrnjax._math.pieces import count_pieces, map_pieces
from lrnjax._math.ranges import has_nan, nan_unless, recomputed
from lrnjax._math.separable import SeparableWindow

T = TypeVar("T")
Variance = Literal["window", "residual"]

_PIECE = 2**17  # elements: the temporaries of a piece stay in a CPU's cache


@dataclasses.dataclass(frozen=True)
class LCN(Pytree):
    """One call, apart from its input. Axes are negative."""

    sizes: tuple[int, ...]
    sigma: Any  # None, or a scalar array for each axis
    axes: tuple[int, ...]
    channel_axes: tuple[int, ...]  # none or one, which the window covers whole
    padding: Padding | Literal["ignore"]
    variance: Variance
    k: Constant
    minimum: Constant
    plain: bool  # use no custom rule, branch or barrier

    def weights(self, dtype: np.dtype) -> list[Any]:
        if self.sigma is None:
            return [jnp.full(n, 1 / n, dtype) for n in self.sizes]
        return list(map(gaussian_weights, self.sizes, self.sigma))

    def window(self, x: jax.Array, weights: list[Any] | None = None) -> SeparableWindow:
        weights = weights or self.weights(x.dtype)
        return SeparableWindow(weights, self.axes, self.padding, self.plain).folded(x.shape)


class Moments(NamedTuple):
    """Each has length 1 along a channel axis."""

    offset: jax.Array
    variance: jax.Array


def normalize(call: LCN, x: jax.Array) -> jax.Array:
    if x.size == 0:
        return x
    if call.sigma is not None:
        call = dataclasses.replace(call, sigma=jnp.maximum(abs(jnp.stack(call.sigma)), NARROWEST))
    return _fast(call, x)[0] if call.plain else _with_rule(call, x)


@jax.custom_jvp
def _with_rule(call: LCN, x: jax.Array) -> jax.Array:
    return _forward(call, x)[0]


def _forward(call: LCN, x: jax.Array) -> tuple[jax.Array, Moments, jax.Array, jax.Array]:
    """`y`, the moments, whether they left the range, and if so the unit of each window."""
    y, moments = _in_pieces(_fast, call, x)
    failed, unit = has_nan(y), jnp.zeros_like(moments.variance, np.int8)
    y, unit = redo_if(functools.partial(_in_pieces, _in_every_unit), failed, (y, unit), call, x)
    return y, moments, failed, unit


@functools.partial(_with_rule.defjvp, symbolic_zeros=True)
def _jvp(primals: tuple[LCN, jax.Array], tangents: Any) -> tuple[jax.Array, jax.Array]:
    (call, x), (dcall, dx) = primals, tangents
    varying = jax_compat.varying_tangents(sigma=dcall.sigma, k=dcall.k, minimum=dcall.minimum, x=dx)

    def branch(rule: Callable[..., jax.Array], saved: Any) -> Callable[[], jax.Array]:
        def rounded_once(call: LCN, x: jax.Array, saved: Any, d: Tangents) -> jax.Array:
            return rule(call, widen(x), saved, jax.tree.map(widen, varying | d)).astype(x.dtype)

        like_x = {"x": dx} if "x" in varying else {}
        return recomputed(lambda: _in_pieces(rounded_once, call, x, saved, like_x))

    with jax_compat.keeping_float64(x):
        y, moments, failed, unit = _forward(call, x)
        return y, lax.cond(failed, branch(_tangent_in_every_unit, unit), branch(_tangent, moments))


def _in_pieces(f: Callable[..., T], call: LCN, *arrays: Any) -> T:
    """`f(call, x, ...)`. On a CPU, the temporaries of a whole batch would double the time."""
    x, first = arrays[0], min(call.axes)
    if call.channel_axes or len(call.axes) == 1:  # these have few or small temporaries
        return f(call, *arrays)
    flat = jax.tree.map(lambda v: v.reshape(-1, *v.shape[first:]), arrays)
    count = count_pieces(flat[0], 0, x.size // _PIECE)
    if count == 1:
        return f(call, *arrays)

    def on_cpu() -> T:
        results = map_pieces(recomputed(functools.partial(f, call)), count, 0, *flat)
        return jax.tree.map(lambda v: v.reshape(*x.shape[:first], *v.shape[1:]), results)

    return lax.platform_dependent(cpu=on_cpu, default=lambda: f(call, *arrays))


# The formula, for a variance that is in range


def _fast(call: LCN, x: jax.Array) -> tuple[jax.Array, Moments]:
    """`y` is NaN where it, or its derivatives, might be wrong."""
    wide = widen(x)
    moments = _moments(call, wide)
    centred = _centred(call, wide, moments.offset)
    in_range = _in_range(call, wide, centred, moments.variance)
    y = centred * nan_unless(in_range, _gain(call, _std(moments.variance)))
    return y.astype(x.dtype), moments


def _in_range(call: LCN, x: jax.Array, centred: jax.Array, variance: jax.Array) -> jax.Array:
    most = _largest_std(x)
    floored = (call.k >= 1 / most) | (call.minimum >= 1 / most)  # so an underflow does not matter
    if floored is True:
        return variance <= most**2
    flat = (variance == 0) & (centred == 0) & ((x == 0) | (abs(x) >= 1 / most))
    return (variance <= most**2) & (floored | flat | (variance >= most**-2))


def _largest_std(x: jax.Array) -> float:
    """Between this and its inverse, a variance leaves half of the exponents for a tangent."""
    return 2.0 ** (jnp.finfo(x.dtype).maxexp // 4)


def _std(variance: jax.Array) -> jax.Array:
    """The root has no slope at 0, where this takes it as 0."""
    return jnp.where(variance == 0, 0.0, jnp.sqrt(one_if_zero(variance)))


def _gain(call: LCN, std: jax.Array) -> jax.Array:
    divisor = jnp.maximum(std + call.k, call.minimum)
    return jnp.where(divisor == 0, 0.0, 1 / one_if_zero(divisor))


def _centred(call: LCN, x: jax.Array, offset: jax.Array) -> jax.Array:
    """`x - mean`."""
    return x - _anchor(call, x) - offset if call.channel_axes else 0.0 - offset


def _anchor(call: LCN, x: jax.Array) -> jax.Array:
    """`x`, or with a channel axis its first channel. That cancels, so it needs no gradient."""
    if not call.channel_axes:
        return x
    return lax.stop_gradient(lax.slice_in_dim(x, 0, 1, axis=call.channel_axes[0]))


def _moments(call: LCN, x: jax.Array) -> Moments:
    window = call.window(x)
    offset, variance = _window_moments(call, window, x)
    if call.variance == "residual":
        variance = _blurred(call, window, jnp.square(_centred(call, x, offset)))
    return Moments(offset, variance)


def _window_moments(call: LCN, window: SeparableWindow, x: jax.Array) -> Moments:
    """With the variance of each window about its own mean."""
    anchors = window.padded(_anchor(call, x))
    moments: Any = jax.tree.map(window.padded, _channel_moments(call, x))
    for axis in window.axes:
        moments = _moments_along(window, axis, anchors, moments)
    return moments


def _channel_moments(call: LCN, x: jax.Array) -> Moments | None:
    if not call.channel_axes:
        return None
    differences = x - _anchor(call, x)
    offset = differences.mean(call.channel_axes, keepdims=True)
    return Moments(offset, jnp.square(differences - offset).mean(call.channel_axes, keepdims=True))


def _moments_along(
    window: SeparableWindow, axis: int, anchors: jax.Array, earlier: Moments | None
) -> Moments:
    """The moments over one more axis, from those over the `earlier` axes if there are any."""

    def mean(term: Callable[..., jax.Array], anchors: jax.Array, earlier: Any) -> jax.Array:
        """Of `term(m, v)`: a neighbour's mean as an offset from this anchor, and its variance."""
        anchors = window.crop_before(anchors, axis)
        own = window.crop(anchors, axis)

        def of_neighbour(anchor: jax.Array, offset: Any = 0.0, variance: Any = 0.0) -> jax.Array:
            return term(anchor - own + offset, variance)

        return window.mean(axis, anchors, *(earlier or ()), term=of_neighbour)

    offset = mean(lambda m, v: m, anchors, earlier)
    # With copies of its own, the variance shares no tap with the offset, which XLA would store.
    anchors, earlier, copy = window.stored((anchors, earlier, offset))
    return Moments(offset, mean(lambda m, v: v + jnp.square(m - copy), anchors, earlier))


def _blurred(call: LCN, window: SeparableWindow, v: jax.Array) -> jax.Array:
    return window.blurred(v.mean(call.channel_axes, keepdims=True))


# Its derivative


def _tangent(
    call: LCN, x: jax.Array, moments: Moments, d: Tangents, headroom: float | None = None
) -> jax.Array:
    """The variance's cotangent is scaled up by `headroom`, or it would underflow before dx does."""
    headroom = headroom or _largest_std(x)
    std = _std(moments.variance)
    gain = _gain(call, std)
    y, above_minimum = _centred(call, x, moments.offset) * gain, std + call.k > call.minimum

    def backward(g: jax.Array) -> jax.Array:
        ddivisor = -jnp.sum(g * y, call.channel_axes, keepdims=True)
        slope = jnp.where(_divisor_depends_on_std(call, std), headroom / one_if_zero(std), 0.0)
        rule = _window_backward if call.variance == "window" else _residual_backward
        return rule(call, x, moments.offset, g * gain, ddivisor * gain * slope, headroom)

    dy = []
    if "x" in d:  # the transpose of JAX's own tangent would store an array for each tap
        dy += jax.linear_transpose(backward, x)(d["x"])
    if "k" in d:
        dy.append(jnp.where(above_minimum, -y * gain, 0.0) * d["k"])
    if "minimum" in d:
        dy.append(jnp.where(above_minimum, 0.0, -y * gain) * d["minimum"])
    if "sigma" in d:
        dy.append(_sigma_tangent(call, x, moments, d["sigma"]))
    return functools.reduce(jnp.add, dy)


def _sigma_tangent(call: LCN, x: jax.Array, moments: Moments, dsigma: jax.Array) -> jax.Array:
    @recomputed
    def add_axis(dy: jax.Array, along: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        index, tangent = along
        # The barrier keeps JAX from computing each tap's differences before the loop.
        slope = _sigma_slope(call, *lax.optimization_barrier((x, moments, index)))
        return dy + slope * tangent, None

    indices = np.arange(len(dsigma), dtype=np.int32)
    return lax.scan(add_axis, jnp.zeros_like(x), (indices, dsigma))[0]


def _sigma_slope(call: LCN, x: jax.Array, moments: Moments, index: jax.Array) -> jax.Array:
    """The derivative of `y` in the sigma of one axis, with no array for each tap.

    As sigma grows, any mean moves towards the mean under the wider weights `w (1 + distance²)`,
    at a rate of `Σ w (1 + distance²) / sigma³`.
    """
    weights = call.weights(x.dtype)
    for i, n in enumerate(call.sizes):
        distance = jnp.arange(n, dtype=x.dtype) - (n - 1) // 2
        weights[i] *= jnp.where(index == i, 1 + distance**2, 1.0)
    window, wider = call.window(x), call.window(x, [w / w.sum() for w in weights])
    rate = math.prod(w.sum() for w in weights) / call.sigma[index] ** 3
    for own, other in zip(window.border_factors(x), wider.border_factors(x), strict=True):
        rate *= own / other

    centred = _centred(call, x, moments.offset)
    offset, spread = _window_moments(call, wider, x)
    if call.variance == "residual":
        spread = _blurred(call, wider, centred**2)
        # Each neighbour's own mean moves too, at its own rate.
        spread -= 2 * _blurred(call, window, centred * rate * (offset - moments.offset)) / rate

    # What follows waits for the passes above, so that it can reuse their memory.
    offset, spread, moments = lax.optimization_barrier((offset, spread, moments))
    dmean, std = offset - moments.offset, _std(moments.variance)
    dvariance = spread - moments.variance + (dmean**2 if call.variance == "window" else 0.0)
    dstd = jnp.where(_divisor_depends_on_std(call, std), dvariance / (2 * one_if_zero(std)), 0.0)
    gain = _gain(call, std)
    return -(dmean + _centred(call, x, moments.offset) * gain * dstd) * gain * rate


def _divisor_depends_on_std(call: LCN, std: jax.Array) -> jax.Array:
    """Whether the divisor has a slope in the variance."""
    return (std + call.k > call.minimum) & (std > 0) & jnp.isfinite(std)


def _window_backward(
    call: LCN,
    x: jax.Array,
    offset: jax.Array,
    dcentred: jax.Array,
    slope: jax.Array,
    headroom: float,
) -> jax.Array:
    """`dx`. Each window `i` adds `w (dmean[i] + 2 dvariance[i] (x - mean[i]))`.

    `slope` is `2 dvariance`, times `headroom`.
    """

    def moved_to(
        value: jax.Array, anchor: jax.Array, danchor: jax.Array, slope: jax.Array
    ) -> jax.Array:
        """The gradient for an element equal to `value`, from that for one equal to `anchor`."""
        return danchor + slope * ((value - anchor) / headroom)

    window, anchor = call.window(x), _anchor(call, x)
    dmean = -dcentred.sum(call.channel_axes, keepdims=True)
    # The gradient that a window gives to an element that is equal to its anchor.
    danchor = window.spread_out(dmean - slope * (offset / headroom))
    slope = window.spread_out(slope)
    anchors = window.mirror_padded(window.extended(anchor))
    for axis in window.axes:
        centre = window.crop(anchors, axis, mirrored=True)
        term = functools.partial(moved_to, centre)
        danchor = window.mirrored_sum(axis, anchors, danchor, slope, term=term)
        slope = window.mirrored_sum(axis, slope)
        anchors = centre

    danchor = window.gathered(danchor, anchor)
    if not call.channel_axes:
        return dcentred + danchor
    slope = window.gathered(slope, anchor)
    return dcentred + moved_to(x, anchor, danchor, slope) / _channels(call, x)


def _residual_backward(
    call: LCN,
    x: jax.Array,
    offset: jax.Array,
    dcentred: jax.Array,
    slope: jax.Array,
    headroom: float,
) -> jax.Array:
    window = call.window(x)

    def mean_transposed(g: jax.Array) -> jax.Array:
        total = window.spread_out(g)
        for axis in window.axes:
            total = window.mirrored_sum(axis, total)
        return window.gathered(total, offset) / _channels(call, x)

    dcentred += mean_transposed(slope) * (_centred(call, x, offset) / headroom)
    return dcentred - mean_transposed(dcentred.sum(call.channel_axes, keepdims=True))


def _channels(call: LCN, x: jax.Array) -> int:
    return math.prod(x.shape[axis] for axis in call.channel_axes)


# The rest of the range


def _factors(x: jax.Array) -> jax.Array:
    """Powers of two from the least to the largest. One brings any window's std into range."""
    step = (jnp.finfo(x.dtype).maxexp - 2) // 3
    return jnp.asarray(2.0 ** (step * np.arange(-3, 4)), x.dtype)


def _rescaled(call: LCN, x: jax.Array, factor: jax.Array) -> tuple[LCN, jax.Array]:
    """The call and `x`, times `factor`. Overflows are clipped: their windows use another unit."""
    most = _largest_std(x) ** 2 / 8
    k, minimum = (jnp.minimum(v * factor, most) for v in (call.k, call.minimum))
    x = jnp.where(jnp.isinf(x), x, jnp.clip(x * factor, -most, most))
    return dataclasses.replace(call, k=k, minimum=minimum), x


def _in_every_unit(call: LCN, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`y`, and for each window the index of the first factor that made its divisor large enough."""
    wide = widen(x)
    factors = _factors(wide)
    last = np.int8(len(factors) - 1)

    def try_unit(found: tuple[jax.Array, jax.Array], index: jax.Array) -> Any:
        y, unit = found
        scaled_call, scaled = _rescaled(call, wide, factors[index])
        moments = _moments(scaled_call, scaled)
        gain = _gain(scaled_call, _std(moments.variance))
        scaled_y = _centred(call, scaled, moments.offset) * gain
        floored = jnp.maximum(scaled_call.k, scaled_call.minimum) >= 1
        too_small = (moments.variance < _largest_std(wide) ** -2) & ~floored & (index < last)
        unsettled = unit == index
        y = jnp.where(unsettled, scaled_y.astype(x.dtype), y)
        return (y, jnp.where(unsettled & too_small, index + 1, unit)), None

    start = jnp.zeros_like(x), jnp.zeros_like(_anchor(call, x), np.int8)
    return lax.scan(try_unit, start, jnp.arange(last + 1, dtype=np.int8))[0]


def _tangent_in_every_unit(call: LCN, x: jax.Array, unit: jax.Array, d: Tangents) -> jax.Array:
    factors = _factors(x)

    @recomputed
    def add_unit(dy: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        factor, chosen = factors[index], unit == index
        scaled_call, scaled = _rescaled(call, x, factor)
        offset, variance = _moments(scaled_call, scaled)
        # An infinite variance gives the windows of other units a gain of 0.
        moments = Moments(offset, jnp.where(chosen, variance, jnp.inf))
        if "sigma" in d:
            dy += _sigma_tangent(scaled_call, scaled, moments, d["sigma"])
        # With half of the factor on each side, neither a tangent nor a cotangent leaves the range.
        half = jnp.sqrt(factor)
        if scaled_d := {name: v * half for name, v in d.items() if name != "sigma"}:
            scaled_dy = _tangent(scaled_call, scaled, moments, scaled_d, headroom=1.0)
            dy += jnp.where(chosen, scaled_dy * half, 0.0)
        return dy, None

    return lax.scan(add_unit, jnp.zeros_like(x), np.arange(len(factors), dtype=np.int8))[0]
