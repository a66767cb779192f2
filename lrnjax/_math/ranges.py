"""Handling overflow and underflow, so that a formula holds for inputs of any magnitude.

Squares overflow or underflow long before a result does. So the fast formula checks its own sums,
and gives NaN wherever it could be wrong. A call that gave a NaN is then redone by a slower form,
which rescales its numbers. Where a branch would cost too much, only one of the two forms runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.dtypes import widen
from lrnjax._core.op import Target

T = TypeVar("T")

_ANY_PLATFORM = Target("any")


def is_differentiated(target: Target) -> bool:
    """Whether this is code that JAX may differentiate, or that a tool may interpret."""
    return target.platform == "any"


def branches_are_cheap(target: Target) -> bool:
    """A branch stalls an accelerator, and several devices would have to agree on it."""
    return target.platform == "cpu" and not target.partitioned


def nan_unless(valid: jax.Array, v: jax.Array, target: Target = _ANY_PLATFORM) -> jax.Array:
    """`v` where it is valid. Elsewhere it is NaN, and so are its derivatives."""
    if not is_differentiated(target):
        return jnp.where(valid, v, jnp.nan)
    one = jnp.where(valid, jnp.ones_like(v), 0.0)
    return v * (one / one)  # with no constant NaN, at which `jax.debug_nans` would stop


def nan_derivatives_unless(valid: jax.Array, v: jax.Array) -> jax.Array:
    """`v` everywhere, but with NaN for its derivatives where they are not valid."""
    steep = jnp.sqrt(jnp.where(valid, 1.0, v - lax.stop_gradient(v)))  # of infinite slope at 0
    return v + (steep - steep)


def redone_unless_finite(results: T, redo: Callable[[jax.Array], T], x: jax.Array) -> T:
    """`results`, or `redo(x)` if they hold a NaN or an infinity."""
    failed = ~jnp.isfinite(sum(map(jnp.sum, jax.tree.leaves(results))))
    return _once_if(redo, failed, results, x)


def _once_if(redo: Callable[..., T], failed: jax.Array, result: T, *operands: Any) -> T:
    """`redo(*operands) if failed else result`.

    It is a loop that runs once or never. XLA would copy `result` out of a `cond`, and under `vmap`
    would run both of its branches.
    """

    def step(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        # The barrier keeps XLA from moving the work out of the loop, where it would always run.
        failed, inputs = lax.optimization_barrier((state[0], operands))
        return ~failed, redo(*inputs)

    return lax.while_loop(lambda state: state[0], step, (failed, result))[1]


# The rest is mainly for operators with no back ends, which JAX itself differentiates and batches.

redo_if = jax.custom_jvp(_once_if, nondiff_argnums=[0])


@redo_if.defjvp
def _redo_if_jvp(redo: Callable[..., T], primals: Any, tangents: Any) -> tuple[T, T]:
    """For higher derivatives, since reverse mode cannot pass through a `while_loop`."""

    def by_cond(result: T, *operands: Any) -> T:
        return lax.cond(primals[0], lambda: redo(*operands), lambda: result)

    return jax.jvp(by_cond, primals[1:], tangents[1:])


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
