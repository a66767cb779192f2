"""The gain `scale**-exponent`, which is 0 where the scale is 0, and what its derivative needs."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.op import Constant, Pytree
from lrnjax._ops.lrn.formulas import ratio_of, times_power


@dataclasses.dataclass(frozen=True)
class GeneralGain(Pytree):
    """For any exponent. XLA stores both the scale and its power."""

    scale: jax.Array
    exponent: Constant

    def times(self, v: jax.Array) -> jax.Array:
        return times_power(v, self.scale, self.exponent)

    def over_scale(self, v: jax.Array) -> jax.Array:
        return ratio_of(v, self.scale)


@dataclasses.dataclass(frozen=True)
class UsualGain(Pytree):
    """For an exponent of ±0.5 or ±1. The gain alone gives its derivative, which saves an array."""

    gain: jax.Array
    exponent: float

    def times(self, v: jax.Array) -> jax.Array:
        return v * self.gain

    def over_scale(self, v: jax.Array) -> jax.Array:
        match self.exponent:
            case 0.5:  # the square of the gain itself underflows for the largest scales
                return 0.25 * v * jnp.square(2 * self.gain)
            case 1.0:
                return v * self.gain
            case -0.5:
                return ratio_of(v, self.gain * self.gain)
        return ratio_of(v, self.gain)


def make_gain(scale: jax.Array, exponent: Constant) -> GeneralGain | UsualGain:
    # Guard before the root or the division, so that XLA need not store the scale.
    match exponent:
        case float(0.5):
            return UsualGain(lax.rsqrt(jnp.where(scale == 0, jnp.inf, scale)), 0.5)
        case float(1.0):
            return UsualGain(1 / jnp.where(scale == 0, jnp.inf, scale), 1.0)
        case float(-0.5):
            tiny = float(jnp.finfo(scale.dtype).tiny)  # at 0 the root has no derivative
            root = lax.sqrt(jnp.where(scale == 0, tiny, scale))
            return UsualGain(jnp.where(root <= tiny**0.5, 0.0, root), -0.5)
        case float(-1.0):
            return UsualGain(jnp.where(scale == 0, 0.0, scale), -1.0)
    return GeneralGain(scale, exponent)
