"""How a formula comes to hold over the whole range of its floats.

Squares leave the range long before a result does. So an ordinary formula checks its own sums, and
gives NaN wherever it could be wrong. A call that gave a NaN is then redone by a slower form, which
rescales its numbers. Where a branch would cost too much, an operator runs only one of the two.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.op import Target

T = TypeVar("T")


def is_differentiated(target: Target) -> bool:
    """Whether this is code that JAX may differentiate, or that a tool may interpret."""
    return target.platform == "any"


def branches_are_cheap(target: Target) -> bool:
    """A branch stalls an accelerator, and several devices would have to agree on it."""
    return target.platform == "cpu" and not target.partitioned


def nan_unless(valid: jax.Array, v: jax.Array, target: Target) -> jax.Array:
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
    """`results`, or `redo(x)` if they hold a NaN or an infinity.

    A loop that runs once or never is a branch that copies nothing, and stays one under `vmap`.
    """
    failed = ~jnp.isfinite(sum(map(jnp.sum, jax.tree.leaves(results))))

    def body(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        # The barrier keeps XLA from moving the work out of the loop, where it would always run.
        failed, same_x = lax.optimization_barrier((state[0], x))
        return ~failed, redo(same_x)

    return lax.while_loop(lambda state: state[0], body, (failed, results))[1]
