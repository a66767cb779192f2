"""What a formula needs to mark, and to find, the results that may be out of range."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.dtypes import widen
from lrnjax._core.op import Target

T = TypeVar("T")

_ANY_PLATFORM = Target("any")


def nan_unless(valid: jax.Array, v: jax.Array, target: Target = _ANY_PLATFORM) -> jax.Array:
    """`v` where it is valid. Elsewhere it is NaN, and so are its derivatives."""
    if not target.inlined:
        return jnp.where(valid, v, jnp.nan)
    one = jnp.where(valid, jnp.ones_like(v), 0.0)
    return v * (one / one)  # with no constant NaN, at which `jax.debug_nans` would stop


def nan_derivatives_unless(valid: jax.Array, v: jax.Array) -> jax.Array:
    """`v` everywhere, but with NaN for its derivatives where they are not valid."""
    steep = jnp.sqrt(jnp.where(valid, 1.0, v - lax.stop_gradient(v)))  # of infinite slope at 0
    return v + (steep - steep)


def has_nan(v: jax.Array, axis: int = -1) -> jax.Array:
    """Sums over all but `axis` first, so that a GPU can fuse this with a bias's gradient."""
    others = [a for a in range(-v.ndim, 0) if a != axis]
    return any_in_batch(jnp.isnan(jnp.sum(widen(lax.stop_gradient(v)), others)))


@jax.custom_batching.custom_vmap
def any_in_batch(flags: jax.Array) -> jax.Array:
    """`flags.any()`, over `vmap`'s axis too. On a batched flag, `cond` would run both branches."""
    return flags.any()


@any_in_batch.def_vmap
def _any_under_vmap(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags), False


def recomputed(f: Callable[..., T]) -> Callable[..., T]:
    """`f`, whose gradient saves only its inputs. A branch or a loop would store all the rest."""
    return jax.checkpoint(f, prevent_cse=False)
