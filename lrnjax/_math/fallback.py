"""The redo of `ranges`, for an operator that is ordinary JAX code and has no back ends.

JAX differentiates and batches such code itself, so its derivative must be able to branch too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.dtypes import widen
from lrnjax._core.op import Target
from lrnjax._math import ranges

T = TypeVar("T")


def nan_unless(trusted: jax.Array, v: jax.Array) -> jax.Array:
    """`v` where it is `trusted`. Elsewhere it is NaN, and so are its derivatives."""
    return ranges.nan_unless(trusted, v, Target("any"))


def has_nan(v: jax.Array, axis: int = -1) -> jax.Array:
    """It keeps `axis` at first. A GPU can then fuse this sum with that of a bias's gradient."""
    others = [a for a in range(-v.ndim, 0) if a != axis]
    return any_in_batch(jnp.isnan(jnp.sum(widen(lax.stop_gradient(v)), others)))


@jax.custom_batching.custom_vmap
def any_in_batch(flags: jax.Array) -> jax.Array:
    """One flag, under `vmap` too. With one for each example, `cond` would run both branches."""
    return flags.any()


@any_in_batch.def_vmap
def _any_under_vmap(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags), False


def recomputed(f: Callable[..., T]) -> Callable[..., T]:
    """`f`, whose gradient saves only its inputs. A branch or a loop would store all the rest."""
    return jax.checkpoint(f, prevent_cse=False)


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def redo_if(slow: Callable[..., T], failed: jax.Array, result: T, *operands: Any) -> T:
    """`slow(*operands) if failed else result`.

    It is a loop of no or one step, since XLA would copy `result` out of a `cond`.
    """

    def redo(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        # The barrier keeps XLA from moving the work out of the loop, where it would always run.
        failed, inputs = lax.optimization_barrier((state[0], operands))
        return ~failed, slow(*inputs)

    return lax.while_loop(lambda state: state[0], redo, (failed, result))[1]


@redo_if.defjvp
def _redo_if_jvp(slow: Callable[..., T], primals: Any, tangents: Any) -> tuple[T, T]:
    """For higher derivatives, since reverse mode cannot pass through a `while_loop`."""

    def by_cond(result: T, *operands: Any) -> T:
        return lax.cond(primals[0], lambda: slow(*operands), lambda: result)

    return jax.jvp(by_cond, primals[1:], tangents[1:])
