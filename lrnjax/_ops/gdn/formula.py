"""GDN and its derivative.

    scale = beta + mix(|x|**alpha, gamma)
    y     = x * scale**-epsilon

The cotangent of the scale is about `g * y / scale`. For a large `x` it underflows long before `dx`
does, so the derivative carries it times a `lift`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from lrnjax._core import jax_compat
from lrnjax._core.numerics import along_axis, one_if_zero, widen
from lrnjax._core.op import Constant, Pytree
from lrnjax._core.padding import Padding
from lrnjax._ops.gdn.gain import GeneralGain, make_gain
from lrnjax._ops.gdn.mix import is_depthwise, mix
from lrnjax._ops.lrn.formulas import zero_if_infinite

_SAVED = "gdn_saved"  # the name of what the backward pass keeps


@dataclasses.dataclass(frozen=True)
class GDN(Pytree):
    """One call, apart from its input. Axes are negative."""

    gamma: jax.Array
    beta: jax.Array
    alpha: Constant
    epsilon: Constant
    inverse: bool
    axis: int
    window_axes: tuple[int, ...]
    padding: Padding

    @property
    def exponent(self) -> Constant:
        """`y = x * scale**-exponent`."""
        return -self.epsilon if self.inverse else self.epsilon

    def mix(self, v: jax.Array, gamma: jax.Array) -> jax.Array:
        return mix(v, gamma, self.axis, self.window_axes, self.padding)


def plain(call: GDN, x: jax.Array) -> jax.Array:
    """For JAX's own autodiff."""
    return _widened(_normalize, call, x)


def with_rule(call: GDN, x: jax.Array) -> jax.Array:
    """Its backward pass keeps two arrays of the input's size: `x`, and the gain or the scale."""
    policy = jax.checkpoint_policies.save_only_these_names(_SAVED)
    run = functools.partial(_widened, _normalize_with_rule)
    return jax.checkpoint(run, prevent_cse=False, policy=policy)(call, x)


def _widened(normalize: Callable[..., jax.Array], call: GDN, x: jax.Array) -> jax.Array:
    """Converts `x` once, so that a 16-bit `y` and `dx` are each rounded once."""
    wide = widen(x)
    beta = along_axis(call.beta.astype(wide.dtype).ravel(), x, call.axis)
    call = dataclasses.replace(call, gamma=call.gamma.astype(wide.dtype), beta=beta)
    return normalize(call, wide).astype(x.dtype)


def _normalize(call: GDN, x: jax.Array) -> jax.Array:
    scale = call.beta + call.mix(_energy(x, call.alpha), call.gamma)
    return make_gain(scale, call.exponent).times(x)


def _energy(x: jax.Array, alpha: Constant) -> jax.Array:
    """`|x|**alpha`. Its slope at 0 is taken as 0."""
    match alpha:  # the usual powers need no general one
        case float(2.0):
            return x * x
        case float(1.0):
            return jnp.where(x == 0, 0.0, abs(x))
    return jnp.where(x == 0, 0.0, abs(one_if_zero(x)) ** alpha)


def _energy_slope(x: jax.Array, energy: jax.Array, alpha: Constant) -> jax.Array:
    match alpha:
        case float(2.0):
            return 2 * x
        case float(1.0):
            return jnp.where(x > 0, 1.0, jnp.where(x < 0, -1.0, x))
    return alpha * (energy / one_if_zero(x))


def _lift(call: GDN, x: jax.Array) -> jax.Array:
    """About the most that the scale's cotangent grows by on its way to `dx`.

    With that factor it underflows only if `dx` does. It is the same for all the elements that
    `mix` may add up, so that it cancels.
    """
    gamma, alpha, x = lax.stop_gradient((call.gamma, call.alpha, x))
    growth = jnp.max(gamma, initial=1.0).reshape([1] * x.ndim)
    if not isinstance(call.alpha, float) or call.alpha > 1:  # or a large x has no steep slope
        mixed = call.window_axes if is_depthwise(gamma) else (*call.window_axes, call.axis)
        largest = jnp.max(abs(x), mixed, keepdims=True, initial=1.0)
        growth *= largest ** (alpha - 1)
    most = 2.0 ** (jnp.finfo(x.dtype).maxexp // 2)
    return jnp.where(growth > 1, jnp.minimum(growth, most), 1.0)  # 1 for a NaN too


_normalize_with_rule = jax.custom_jvp(_normalize)


@functools.partial(_normalize_with_rule.defjvp, symbolic_zeros=True)
def _normalize_jvp(primals: tuple[GDN, jax.Array], tangents: Any) -> tuple[jax.Array, jax.Array]:
    (call, x), (dcall, dx) = primals, tangents
    energy = _energy(x, call.alpha)
    gain = make_gain(call.beta + call.mix(energy, call.gamma), call.exponent)
    y = gain.times(x)

    gain, lift = jax.tree.map(lambda v: checkpoint_name(v, _SAVED), (gain, _lift(call, x)))
    drop = 1 / lift
    slope = _energy_slope(x, zero_if_infinite(energy), call.alpha)
    dropped_energy = x * drop * slope / call.alpha  # from x, so that the energy need not be kept

    dy, denergy, dscale = [], [], []  # the terms of each, and the last two times `drop`
    if _varies(dx):
        dy.append(gain.times(dx))
        denergy.append(slope * (drop * dx))
    if _varies(dcall.alpha):
        denergy.append(dropped_energy * _log(abs(x)) * dcall.alpha)
    if denergy:
        dscale.append(call.mix(_total(denergy), call.gamma))
    if _varies(dcall.gamma):
        dscale.append(call.mix(dropped_energy, dcall.gamma))
    if dscale:
        # XLA on a CPU would compute this one's cotangent again for each transposed copy of it.
        stored = jax_compat.stored(_total(dscale), call.axis)
        dy.append(gain.times(x * gain.over_scale(-call.exponent * lift)) * stored)
    if _varies(dcall.beta):  # nothing enlarges its gradient later, so it needs no lift
        dy.append(gain.over_scale(x * gain.times(-call.exponent * dcall.beta)))
    if _varies(dcall.epsilon):
        assert isinstance(gain, GeneralGain)
        dy.append(-gain.times(x) * _log(gain.scale) * dcall.exponent)
    return y, _total(dy)


def _varies(tangent: Any) -> bool:
    """A static exponent stands in the tangent's pytree as it does in the call's."""
    return not isinstance(tangent, float) and not jax_compat.is_zero_tangent(tangent)


def _log(v: jax.Array) -> jax.Array:
    """For a factor that multiplies 0 wherever `v` is 0 or has overflowed."""
    return zero_if_infinite(jnp.log(one_if_zero(v)))


def _total(terms: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, terms)
