"""GDN and its derivative.

    scale = beta + mix(|x|**alpha, gamma)
    y     = x * scale**-exponent

Each is written twice. The fast form is a matrix product or a convolution, and gives NaN where its
range may not suffice. The slow form then adds up the scale term by term, in `Wide` numbers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._core import jax_compat
from lrnjax._core.dtypes import widen
from lrnjax._core.op import Constant, Pytree, Tangents
from lrnjax._core.redo import redo_if
from lrnjax._math.elementwise import along_axis, inverse_power, one_if_zero
from lrnjax._math.mixing import mix_axis, mix_window
from lrnjax._math.padding import Padding, fold, pad
from lrnjax._math.pieces import count_pieces, map_pieces
from lrnjax._math.ranges import any_in_batch, has_nan, nan_unless, recomputed
from lrnjax._math.slices import centred_reach, slice_from, sliced_sum
from lrnjax._math.wide import Wide

T = TypeVar("T")

# As fractions of the dtype's largest exponent:
_SHARE_OF_RANGE = 0.7  # how large or small `gain / scale` may be in the fast form
_FLOOR_SHARE_OF_RANGE = 0.8  # how small the floor of an energy is
_PIECES = 8


@dataclasses.dataclass(frozen=True)
class GDN(Pytree):
    """One call, apart from its input. Axes are negative."""

    gamma: jax.Array
    beta: jax.Array
    alpha: Constant
    exponent: Constant  # epsilon, or -epsilon for the inverse
    axis: int
    window_axes: tuple[int, ...]
    depthwise: bool
    padding: Padding
    precision: Any  # "highest", or None for the user's setting
    plain: bool  # use the fast form alone, with no custom rule, branch or barrier

    @property
    def reach(self) -> dict[int, tuple[int, int]]:
        return {a: centred_reach(self.gamma.shape[i]) for i, a in enumerate(self.window_axes)}


def normalize(call: GDN, x: jax.Array) -> jax.Array:
    if x.size == 0:
        return x
    dtype = widen(x).dtype
    gamma = call.gamma.astype(dtype)
    for i, axis in enumerate(call.window_axes):
        gamma = fold(gamma, i, x.shape[axis], call.padding)
    channels = x.shape[call.axis]
    beta = along_axis(jnp.broadcast_to(call.beta.astype(dtype), (channels,)), x, call.axis)
    if call.depthwise:  # each tap's weights lie along the channel axis, as beta does
        window = gamma.shape[:-2]
        gamma = jnp.broadcast_to(gamma, (*window, 1, channels)).reshape(*window, *beta.shape)
    call = dataclasses.replace(call, gamma=gamma, beta=beta)
    return _fast(call, x)[0] if call.plain else _with_rule(call, x)


@jax.custom_jvp
def _with_rule(call: GDN, x: jax.Array) -> jax.Array:
    return _forward(call, x)[0]


def _forward(call: GDN, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`y`, the fast form's sums, and whether the fast form failed."""
    y, sums = _fast(call, x)
    failed = has_nan(y, call.axis)
    return redo_if(_slow, failed, y, call, x), sums, failed


@functools.partial(_with_rule.defjvp, symbolic_zeros=True)
def _jvp(primals: tuple[GDN, jax.Array], tangents: Any) -> tuple[jax.Array, jax.Array]:
    (call, x), (dcall, dx) = primals, tangents
    named = {name: getattr(dcall, name) for name in ("gamma", "beta", "alpha", "exponent")}
    varying = jax_compat.varying_tangents(**named, x=dx)
    with jax_compat.keeping_float64(x):
        y, sums, failed = _forward(call, x)
        return y, _tangent(call, x, sums, failed, varying)


def _tangent(call: GDN, x: jax.Array, sums: jax.Array, failed: jax.Array, d: Tangents) -> jax.Array:
    def fast(x: jax.Array, sums: jax.Array, *, in_range: bool) -> jax.Array:
        dy = _fast_tangent(call, widen(x), sums, jax.tree.map(widen, d), in_range=in_range)
        return dy.astype(x.dtype)

    def slow() -> jax.Array:
        return _slow_tangent_in_pieces(call, widen(x), jax.tree.map(widen, d)).astype(x.dtype)

    if "gamma" in d:
        failed |= _gamma_gradient_may_overflow(call, widen(x), sums)

    if call.window_axes and not call.depthwise:
        # On a CPU a convolution's gradient is 30 times slower inside a branch. So the fast form
        # always runs, and where it is not wanted a scale of 0 makes it 0.
        def fast_or_zero() -> jax.Array:
            return fast(
                jnp.where(failed, 0.0, x), jnp.where(failed, -call.beta, sums), in_range=True
            )

        slow_or_zero = lax.cond(failed, recomputed(slow), lambda: jnp.zeros_like(x))
        return recomputed(fast_or_zero)() + slow_or_zero

    def with_a_branch() -> jax.Array:
        return lax.cond(failed, recomputed(slow), recomputed(lambda: fast(x, sums, in_range=True)))

    # On an accelerator a branch would move two more arrays, so there the fast form's NaNs stay.
    without = recomputed(lambda: fast(x, sums, in_range=False))
    return lax.platform_dependent(cpu=with_a_branch, default=without)


# The fast form


def _fast(call: GDN, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`y`, and the sums that the scale adds to beta."""
    wide = widen(x)
    sums = _mix(call, _floored_energy(call, wide), call.gamma)
    return (wide * _checked_gain(call, wide, call.beta + sums)).astype(x.dtype), sums


def _checked_gain(call: GDN, x: jax.Array, scale: jax.Array) -> jax.Array:
    """The gain, or NaN where the scale or a tangent through it may overflow or underflow."""
    gain, info = _gain(scale, call.exponent), jnp.finfo(x.dtype)
    gamma, exponent = lax.stop_gradient((call.gamma, jnp.asarray(call.exponent, x.dtype)))
    headroom = _headroom(x)

    # The scale's cotangent is a multiple of scale**-(exponent + 1).
    most = 2.0 ** (_SHARE_OF_RANGE * info.maxexp / (1 + jnp.maximum(abs(exponent), 0.5)))
    # gamma enlarges the energies that underflowed. Above the headroom, it also enlarges the
    # cotangents that underflowed, and then no scale is safe.
    least = jnp.where(gamma.max() <= headroom, jnp.maximum(gamma.max(), 1.0) / most, info.max)
    in_range = (least <= scale) & (scale <= most)
    # `y / scale` is large where a large x has no weight in its own scale.
    small_slope = abs(x) * gain <= headroom**2 * scale
    # A scale of 0 is exact if even the least weight times the least energy would have shown.
    exactly_zero = (scale == 0) & (one_if_zero(gamma).min() * _energy_floor(x) >= info.tiny)
    return nan_unless((in_range & small_slope) | exactly_zero, gain)


def _gamma_gradient_may_overflow(call: GDN, x: jax.Array, sums: jax.Array) -> jax.Array:
    """That gradient is `Σ energy * dscale`, and is computed times the headroom.

    Four factors of the headroom overflow. One is its own, and half of one is left for the sum and
    the cotangent. So the largest energy times the largest `y / scale` may take 2.5.
    """
    call, x, sums = lax.stop_gradient((call, x, sums))
    largest = jnp.maximum(x.max(), -x.min())  # XLA would store `abs(x)`
    energy, headroom = _energy(largest, call.alpha), _headroom(x)

    def with_every_slope() -> jax.Array:
        scale = call.beta + sums
        slopes = abs(x) * _gain(scale, call.exponent) / one_if_zero(scale)
        return energy * slopes.max() > headroom**2.5

    # `_checked_gain` limits a slope to two factors, so a small energy needs no pass over them.
    return any_in_batch(lax.cond(energy > headroom**0.5, with_every_slope, lambda: energy < 0))


def _floored_energy(call: GDN, x: jax.Array) -> jax.Array:
    """Where beta is 0, the floor tells a scale that has underflowed from one that is truly 0."""
    floor = (call.beta == 0).any().astype(x.dtype) * _energy_floor(x)
    return _energy(x, call.alpha) + jnp.where(x == 0, 0.0, floor)


def _energy_floor(x: jax.Array) -> float:
    """Too small to change a scale that is in range."""
    return 2.0 ** -int(_FLOOR_SHARE_OF_RANGE * jnp.finfo(x.dtype).maxexp)


def _headroom(x: jax.Array) -> float:
    """The scale's cotangent carries this factor, or it would underflow long before `dx` does."""
    return 2.0 ** (jnp.finfo(x.dtype).maxexp // 4)


def _energy(x: jax.Array, alpha: Constant) -> jax.Array:
    """`|x|**alpha`. Its slope at 0 is taken as 0."""
    match alpha:  # the usual powers need no general one
        case float(2.0):
            return x * x
        case float(1.0):
            return jnp.where(x == 0, 0.0, abs(x))
    return jnp.where(x == 0, 0.0, abs(one_if_zero(x)) ** alpha)


def _energy_slope(x: jax.Array, alpha: Constant) -> jax.Array:
    match alpha:
        case float(2.0):
            return 2 * x
        case float(1.0):
            return jnp.sign(x)
    return alpha * (_energy(x, alpha) / one_if_zero(x))


def _gain(scale: jax.Array, exponent: Constant) -> jax.Array:
    """`scale**-exponent`, and 0 where the scale is 0."""
    gain = inverse_power(one_if_zero(scale), exponent)
    return jnp.where(scale == 0, 0 * scale, gain)  # a plain 0 would hide a NaN from autodiff


def _fast_tangent(
    call: GDN, x: jax.Array, sums: jax.Array, d: Tangents, *, in_range: bool
) -> jax.Array:
    scale, energy, headroom = call.beta + sums, _floored_energy(call, x), _headroom(x)
    gain, divisor = _gain(scale, call.exponent), jnp.maximum(scale, headroom**-2)
    y = x * gain
    if not in_range:  # no branch has seen to that
        # `abs` and `maximum` change no scale. With them a GPU computes each gain again, in the
        # kernel that needs it, and does not store one to share it.
        y = x * _checked_gain(call, x, abs(scale))
        gain = _gain(jnp.maximum(scale, 0.0), call.exponent)
    # Terms to add up. Those of `denergy` and `dscale` are divided by `headroom`.
    dy, denergy, dscale = [], [], []
    if "x" in d:
        dy.append(gain * d["x"])
        denergy.append(_energy_slope(x, call.alpha) * (d["x"] / headroom))
    if "alpha" in d:
        denergy.append(energy * jnp.log(abs(one_if_zero(x))) * (d["alpha"] / headroom))
    if denergy:
        dscale.append(_mix(call, _total(denergy), call.gamma))
    if "gamma" in d and call.depthwise:  # unrolled, its gradient would store an array for each tap
        dscale.append(_sum_of_terms(call, jnp.multiply, d["gamma"] / headroom, energy))
    elif "gamma" in d:
        dscale.append(_mix(call, energy, d["gamma"] / headroom))
    if "beta" in d:
        dscale.append(d["beta"] / headroom)
    if dscale:
        total = jnp.broadcast_to(_total(dscale), x.shape)
        if in_range:  # a CPU would compute its cotangent again for each transposed copy of it
            total = jax_compat.stored(total, call.axis)
        dy.append(y * (-call.exponent * headroom / divisor) * total)
    if "exponent" in d:
        dy.append(-y * jnp.log(divisor) * d["exponent"])
    return _total(dy)


def _mix(call: GDN, v: jax.Array, gamma: jax.Array) -> jax.Array:
    """`Σ_j gamma[..., j, i] ⋆ v[j]`."""
    if not call.window_axes:
        return mix_axis(v, gamma, call.axis, call.precision)
    if call.depthwise:
        return sliced_sum(gamma, call.window_axes, pad(v, call.reach, call.padding))
    return mix_window(v, gamma, call.axis, call.reach, call.padding, call.precision)


# The slow form


def _slow(call: GDN, x: jax.Array) -> jax.Array:
    wide = widen(x)
    return _slow_scale(call, wide).inverse_power(call.exponent).times(wide).astype(x.dtype)


def _slow_energy(x: jax.Array, alpha: Constant) -> Wide:
    return Wide.of(abs(x)).inverse_power(-alpha)


def _slow_scale(call: GDN, x: jax.Array) -> Wide:
    def add_term(parts: tuple[jax.Array, ...], gamma: jax.Array, x: jax.Array) -> Any:
        total = Wide(*parts) + Wide.of(gamma) * _slow_energy(x, call.alpha)
        return total.mantissa, total.exponent

    beta = Wide.of(jnp.zeros_like(x) + call.beta)
    return Wide(*_fold_terms(call, add_term, (beta.mantissa, beta.exponent), call.gamma, x))


def _slow_tangent(call: GDN, x: jax.Array, d: Tangents) -> jax.Array:
    """Each partial derivative is a `Wide` until it is multiplied by its tangent."""
    scale = _slow_scale(call, x)
    gain = scale.inverse_power(call.exponent)
    y = Wide.of(x) * gain
    y_over_scale = y * scale.inverse_power(1.0)

    def through_term(gammas: Any, xs: Any) -> jax.Array:
        """One term's part of `y / scale * dscale`."""
        (gamma, dgamma), (x, dx) = gammas, xs
        by_gamma = y_over_scale * _slow_energy(x, call.alpha)
        share = by_gamma * Wide.of(gamma)
        parts = []
        if dx is not None:
            parts.append((share * Wide.of(x).inverse_power(1.0)).times(call.alpha * dx))
        if dgamma is not None:
            parts.append(by_gamma.times(dgamma))
        if "alpha" in d:
            parts.append(share.times(jnp.log(abs(one_if_zero(x))) * d["alpha"]))
        return _total(parts)

    dy = []
    if "x" in d:
        dy.append(gain.times(d["x"]))
    if d.keys() & {"x", "gamma", "alpha"}:
        gammas, xs = (call.gamma, d.get("gamma")), (x, d.get("x"))
        dy.append(-call.exponent * _sum_of_terms(call, through_term, gammas, xs))
    if "beta" in d:
        dy.append(y_over_scale.times(-call.exponent * d["beta"]))
    if "exponent" in d:
        dy.append(y.times(-scale.log() * d["exponent"]))
    return _total(dy)


def _slow_tangent_in_pieces(call: GDN, x: jax.Array, d: Tangents) -> jax.Array:
    """XLA reserves memory for both branches, and all of x at once would take four times more."""
    mixed = call.window_axes if call.depthwise else (*call.window_axes, call.axis)
    counts = {a: count_pieces(x, a, _PIECES) for a in range(-x.ndim, 0) if a not in mixed}
    axis = max(counts, key=counts.__getitem__, default=-1)

    def one_piece(values: dict[str, Any], tangents: Tangents) -> jax.Array:
        own = dataclasses.replace(call, **{n: v for n, v in values.items() if n != "x"})
        return _slow_tangent(own, values["x"], d | tangents)

    values = {"x": x} | ({"gamma": call.gamma, "beta": call.beta} if axis == call.axis else {})
    tangents = {name: d[name] for name in values if name in d}
    return map_pieces(recomputed(one_piece), counts.get(axis, 1), axis, values, tangents)


def _sum_of_terms(call: GDN, term: Callable[..., jax.Array], gammas: Any, xs: Any) -> jax.Array:
    zeros = jnp.zeros_like(jax.tree.leaves(xs)[0])
    return _fold_terms(call, lambda total, *v: total + term(*v), zeros, gammas, xs)


def _fold_terms(call: GDN, add: Callable[..., T], start: T, gammas: Any, xs: Any) -> T:
    """A loop of `total = add(total, gamma[tap, j], x[j] shifted by the tap)`, over taps and `j`.

    `gammas` and `xs` are pytrees of arrays like gamma and like x.
    """
    x = jax.tree.leaves(xs)[0]
    padded = jax.tree.map(lambda v: pad(v, call.reach, call.padding), xs)
    rank = len(call.window_axes) + (not call.depthwise)  # of gamma's axes that count the terms
    indices = np.indices(call.gamma.shape[:rank], np.int32).reshape(rank, -1).T
    row_shape = [-1 if a == call.axis else 1 for a in range(-x.ndim, 0)]
    rows = jax.tree.map(lambda gamma: gamma.reshape(len(indices), *row_shape), gammas)

    @recomputed
    def step(total: T, term: tuple[jax.Array, Any]) -> tuple[T, None]:
        index, row = term

        def source(v: jax.Array) -> jax.Array:
            for i, axis in enumerate(call.window_axes):
                v = slice_from(v, index[i], x.shape[axis], axis)
            return v if call.depthwise else slice_from(v, index[-1], 1, call.axis)

        return add(total, row, jax.tree.map(source, padded)), None

    return lax.scan(step, start, (indices, rows))[0]


def _total(terms: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, terms)
