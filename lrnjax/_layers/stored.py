"""How variables encode the values that must stay positive.

This is a stored format, the ranges and the pedestal included: see docs/layers.md. Any change here
would change what existing checkpoints compute.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from lrnjax._core import checks
from lrnjax._core.dtypes import widen

Variables: TypeAlias = Mapping[str, jax.Array]

LRN_CONSTANTS = ("alpha", "beta", "k")
DIVISIVE_CONSTANTS = ("weights", "beta", "k")

# A learned constant is exp(stored), clipped to its range. These keep k ** (-beta - 1), the largest
# factor in the backward pass, finite in float32.
RANGES = {"alpha": (1e-12, 1e12), "beta": (1e-3, 3.0), "k": (1e-8, 1e8), "weights": (0.0, 1e12)}

# Stands for log(0). Its exp is exactly 0 in every type, and unlike -inf it survives arithmetic.
LOG_ZERO = -8192.0

# GDN stores sqrt(value + pedestal), as CompressAI does, so that a value of 0 still has a gradient.
PEDESTAL = 2.0**-36


def logarithm(start: Any, dtype: DTypeLike) -> jax.Array:
    """The variable for a learnable constant."""
    xp: Any = jnp if checks.is_traced(start) else np  # NumPy's float64 leaves one rounding
    start = xp.asarray(start, float)
    return jnp.asarray(
        xp.where(start == 0, LOG_ZERO, xp.log(xp.where(start == 0, 1, start))), dtype
    )


def current(layer: Any, names: Sequence[str], variables: Variables) -> dict[str, Any]:
    """The current value of each setting, whether it is learned or fixed."""
    return {
        name: from_logarithm(name, variables[f"log_{name}"])
        if name in getattr(layer, "learnable", ())
        else checks.unwrap(getattr(layer, name))
        for name in names
    }


@functools.partial(jax.jit, static_argnums=0)
def from_logarithm(name: str, stored: jax.Array) -> jax.Array:
    low, high = RANGES[name]
    # Clipping comes first: the gradient through an exp that has overflowed is NaN.
    return jnp.exp(_clip(widen(stored), math.log(low) if low else LOG_ZERO, math.log(high)))


def gdn_variables(layer: Any, channels: int) -> dict[str, jax.Array]:
    """Those for `beta = 1`, and `gamma = gamma_init * identity` at the window's centre."""
    gamma = np.zeros((*layer.kernel_size, 1 if layer.depthwise else channels, channels))
    centre = tuple((size - 1) // 2 for size in layer.kernel_size)
    gamma[centre] = layer.gamma_init * (1 if layer.depthwise else np.eye(channels))
    values = {"gamma": gamma, "beta": np.ones(channels)}
    return {
        name: jnp.asarray(np.sqrt(value + PEDESTAL), layer.param_dtype)
        for name, value in values.items()
    }


def gdn_constants(layer: Any, variables: Variables) -> dict[str, jax.Array]:
    return {
        "gamma": _from_root(variables["gamma"], 0.0),
        "beta": _from_root(variables["beta"], layer.beta_min),
    }


@functools.partial(jax.jit, static_argnums=1)
def _from_root(stored: jax.Array, minimum: float) -> jax.Array:
    return _clip(widen(stored), math.sqrt(minimum + PEDESTAL), math.inf) ** 2 - PEDESTAL


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _clip(v: jax.Array, low: float, high: float) -> jax.Array:
    """`jnp.clip`, except that outside the range a gradient passes if descent leads back inside.

    With the true gradient, which is 0 there, a variable that one step throws out stays out for
    good. Forward mode gives the true derivative everywhere.
    """
    return jnp.clip(v, low, high)


@_clip.defjvp
def _clip_jvp(
    low: float, high: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (v,), (tangent,) = primals, tangents
    below, above = v < low, v > high

    def forward(_: object, t: jax.Array) -> jax.Array:
        return jnp.where(below | above, 0, t)

    def backward(_: object, g: jax.Array) -> jax.Array:
        return jnp.where(below & (g > 0) | above & (g < 0), 0, g)

    # `custom_vjp` would rule out forward mode. A linear solve is JAX's public way to give a map
    # a transpose of one's own.
    return _clip(v, low, high), lax.custom_linear_solve(lambda t: t, tangent, forward, backward)
