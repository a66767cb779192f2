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
from jax.typing import DTypeLike

from lrnjax._core import checks
from lrnjax._core.numerics import widen
from lrnjax._layers import bounds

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


def constants(layer: Any, names: Sequence[str], variables: Variables) -> dict[str, Any]:
    """The current value of each, whether it is learned or fixed."""
    return {
        name: _from_logarithm(variables[f"log_{name}"], *RANGES[name])
        if name in layer.learnable
        else checks.unwrap(getattr(layer, name))
        for name in names
    }


@functools.partial(jax.jit, static_argnums=(1, 2))
def _from_logarithm(stored: jax.Array, low: float, high: float) -> jax.Array:
    # Clipping comes first: the gradient through an exp that has overflowed is NaN.
    return jnp.exp(bounds.clip(widen(stored), math.log(low) if low else LOG_ZERO, math.log(high)))


def gdn_variables(layer: Any, channels: int) -> dict[str, jax.Array]:
    """Those for `beta = 1`, and `gamma = gamma_init * identity` at the window's centre."""
    zero, start, one = (math.sqrt(value + PEDESTAL) for value in (0, layer.gamma_init, 1))
    identity = np.zeros((*layer.kernel_size, 1 if layer.depthwise else channels, channels), bool)
    centre = tuple((size - 1) // 2 for size in layer.kernel_size)
    identity[centre] = True if layer.depthwise else np.eye(channels)
    gamma = jnp.where(identity, start, zero)
    return {
        "gamma": gamma.astype(layer.param_dtype),
        "beta": jnp.full(channels, one, layer.param_dtype),
    }


def gdn_constants(layer: Any, variables: Variables) -> dict[str, jax.Array]:
    return {
        "gamma": _from_root(variables["gamma"], 0.0),
        "beta": _from_root(variables["beta"], layer.beta_min),
    }


@functools.partial(jax.jit, static_argnums=1)
def _from_root(stored: jax.Array, minimum: float) -> jax.Array:
    return bounds.clip(widen(stored), math.sqrt(minimum + PEDESTAL), math.inf) ** 2 - PEDESTAL
