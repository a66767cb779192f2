"""The types that operators compute in."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np


def statistic_dtype(dtype: np.dtype) -> np.dtype:
    """The type that sums are computed and cached in: at least float32."""
    return np.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def widen(x: jax.Array) -> jax.Array:
    return x.astype(statistic_dtype(x.dtype))
