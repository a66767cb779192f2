"""Numbers with a float's precision and an exponent of their own, which cannot overflow."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._math.elementwise import inverse_power

_LARGEST_EXPONENT = 2**20
_EXPONENT_OF_ZERO = -(2**24)  # so low that any other number outweighs it in a sum
_SLACK = 24  # a product of a few mantissas is within a factor of 2**_SLACK of 1


@dataclasses.dataclass(frozen=True)
class Wide:
    """`mantissa * 2**exponent`. The mantissa is near 1, or is 0, infinite or NaN."""

    mantissa: jax.Array
    exponent: jax.Array  # int32

    @staticmethod
    def of(v: jax.Array, exponent: jax.Array | int = 0) -> Wide:
        """`v * 2**exponent`."""
        own = exponent_of(v)
        exponent = jnp.where(v == 0, np.int32(_EXPONENT_OF_ZERO), own + exponent)
        return Wide(v * power_of_two(-own, v.dtype), exponent)

    def __mul__(self, other: Wide) -> Wide:
        return Wide(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def __add__(self, other: Wide) -> Wide:
        exponent = jnp.maximum(self.exponent, other.exponent)
        return Wide(self._in_units_of(exponent) + other._in_units_of(exponent), exponent)

    def _in_units_of(self, exponent: jax.Array) -> jax.Array:
        lowest = jnp.finfo(self.mantissa.dtype).minexp
        shift = jnp.maximum(self.exponent - exponent, lowest)
        return self.mantissa * power_of_two(shift, self.mantissa.dtype)

    def inverse_power(self, beta: float | jax.Array) -> Wide:
        """`self**-beta`, and 0 at 0."""
        zero, dtype = self.mantissa == 0, self.mantissa.dtype
        mantissa = jnp.where(zero, 1.0, self.mantissa)
        if isinstance(beta, float) and beta in (0.5, 0.75, 1.0):
            # Make the exponent a multiple of 4, so that its product with beta is an integer.
            mantissa = inverse_power(mantissa * power_of_two(self.exponent & 3, dtype), beta)
            exponent = (self.exponent >> 2) * -int(4 * beta)
        else:
            mantissa, exponent = _power(mantissa, self.exponent, -jnp.asarray(beta, dtype))
        exponent = jnp.where(zero, np.int32(_EXPONENT_OF_ZERO), exponent)
        return Wide(jnp.where(zero, 0.0, mantissa), exponent)

    def sqrt(self) -> Wide:
        even = self.mantissa * power_of_two(self.exponent & 1, self.mantissa.dtype)
        return Wide(lax.sqrt(even), self.exponent >> 1)

    def log(self) -> jax.Array:
        """The natural logarithm, and 0 at 0."""
        log = jnp.log(self.mantissa) + math.log(2) * self.exponent.astype(self.mantissa.dtype)
        return jnp.where(self.mantissa == 0, 0.0, log)

    def times(self, v: jax.Array | float) -> jax.Array:
        """The product with a float, as a float. It is linear in `v`, so JAX can transpose it."""
        dtype = self.mantissa.dtype
        most = -jnp.finfo(dtype).minexp
        near = most - _SLACK
        # Scale in three steps, all up or all down, so that only the last can leave the range.
        excess = self.exponent - jnp.clip(self.exponent, -near, near)
        half = jnp.clip(excess >> 1, -most, most)
        rest = jnp.clip(self.exponent - 2 * half, -near - 1, near + 1)
        step = power_of_two(half, dtype)
        return v * step * step * (self.mantissa * power_of_two(rest, dtype))


def _power(mantissa: jax.Array, exponent: jax.Array, power: jax.Array) -> tuple[jax.Array, ...]:
    """`2**(power * (exponent + log2(mantissa)))`, as a mantissa and an exponent."""
    info, exponent = jnp.finfo(mantissa.dtype), exponent.astype(mantissa.dtype)
    high = lax.reduce_precision(power, info.nexp, info.nmant // 2)
    large = high * exponent  # exact, since both factors are short
    small = (power - high) * exponent + power * jnp.log2(mantissa)
    whole = jnp.clip(jnp.floor(large + small), -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    return jnp.exp2((large - whole) + small), whole.astype(np.int32)


def exponent_of(v: jax.Array) -> jax.Array:
    """`floor(log2(|v|))`, clipped so that `power_of_two` takes it with either sign."""
    info = jnp.finfo(v.dtype)
    bits = lax.bitcast_convert_type(jnp.abs(v), f"int{info.bits}")
    exponent = (bits >> info.nmant).astype(np.int32) - (info.maxexp - 1)
    return jnp.clip(exponent, info.minexp, -info.minexp)


def power_of_two(exponent: jax.Array, dtype: np.dtype) -> jax.Array:
    """`2**exponent`, which must be a normal number."""
    info = jnp.finfo(dtype)
    biased = (exponent + (info.maxexp - 1)).astype(f"int{info.bits}")
    return lax.bitcast_convert_type(biased << info.nmant, dtype)
