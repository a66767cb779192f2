"""Redoing a call whose numbers overflowed or underflowed.

Squares leave the range of a float long before a result does. So a fast formula checks its own sums,
and gives NaN wherever it could be wrong. A slower form, which rescales its numbers, then redoes the
call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.dtypes import widen

T = TypeVar("T")


def is_not_finite(arrays: Sequence[jax.Array]) -> jax.Array:
    """Whether any of them holds a NaN or an infinity."""
    return ~jnp.isfinite(sum(jnp.sum(widen(v)) for v in arrays))


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def redo_if(redo: Callable[..., T], failed: jax.Array, result: T, *operands: Any) -> T:
    """`redo(*operands) if failed else result`.

    It is a loop that runs once or never. XLA would copy `result` out of a `cond`, and under `vmap`
    would run both of its branches.
    """

    def step(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        # Barriers keep XLA from moving the work out of the loop, where it would always run.
        # Each operand has its own, so that one which `redo` does not read can be freed.
        inputs = jax.tree.map(lambda v: lax.optimization_barrier((state[0], v))[1], operands)
        return ~state[0], redo(*inputs)

    return lax.while_loop(lambda state: state[0], step, (failed, result))[1]


@redo_if.defjvp
def _redo_if_jvp(redo: Callable[..., T], primals: Any, tangents: Any) -> tuple[T, T]:
    """For higher derivatives, since reverse mode cannot pass through a `while_loop`."""

    def by_cond(result: T, *operands: Any) -> T:
        return lax.cond(primals[0], lambda: redo(*operands), lambda: result)

    return jax.jvp(by_cond, primals[1:], tangents[1:])
