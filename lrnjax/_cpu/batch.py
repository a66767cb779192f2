"""Kernel calls that XLA can split among the devices of an automatic mesh.

XLA splits an FFI call along leading axes that all its operands and results share. Every entry takes
such axes, as `vmap` needs. So the batch is cut into groups, each group gets a copy of the
parameters, and the groups' gradients for those are added up afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core import jax_compat

# A function of result types and operands.
EntryCall = Callable[[Sequence[Any], Sequence[Any]], Sequence[jax.Array]]

# Two serve a batch under `vmap`, or a batch and a height. More would make the groups small.
_MOST_AXES = 2


class Batch(NamedTuple):
    """The axes before `first_normalized_axis`, which XLA may split among `devices`."""

    first_normalized_axis: int
    devices: int


def call_on_each_shard(
    call: EntryCall, types: Sequence[Any], operands: Sequence[Any], batch: Batch
) -> list[jax.Array]:
    """Arrays of the rank of `x`, the first operand, have its batch axes. The rest are shared."""
    x = operands[0]
    batch_shape = x.shape[: batch.first_normalized_axis][:_MOST_AXES]
    if not batch_shape:
        return list(_splittable(call, types, 0)(*operands))
    # The fewest groups that any even split of the last axis leaves whole.
    *outer, last = batch_shape
    groups = (*outer, math.gcd(last, batch.devices))

    def grouped(shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) < x.ndim:
            return (*groups, *shape)
        return (*groups, last // groups[-1], *shape[len(groups) :])

    grouped_types = [jax.ShapeDtypeStruct(grouped(t.shape), t.dtype) for t in types]
    grouped_operands = [
        lax.broadcast(v, groups) if v.ndim < x.ndim else v.reshape(grouped(v.shape))
        for v in operands
    ]
    results = _splittable(call, grouped_types, len(groups))(*grouped_operands)
    return [
        v.sum(range(len(groups))) if len(t.shape) < x.ndim else v.reshape(t.shape)
        for v, t in zip(results, types, strict=True)
    ]


def _splittable(
    call: EntryCall, types: Sequence[Any], axes: int
) -> Callable[..., Sequence[jax.Array]]:
    """`call`, marked as splittable along its first `axes` axes, and any that `vmap` adds."""

    @jax.custom_batching.custom_vmap
    def marked(*operands: jax.Array) -> list[jax.Array]:
        with jax_compat.batch_partitioning(operands, types, axes):
            return list(call(types, operands))

    @marked.def_vmap
    def _(size: int, mapped: Sequence[bool], *operands: jax.Array) -> Any:
        longer = [jax.ShapeDtypeStruct((size, *t.shape), t.dtype) for t in types]
        arrays = [
            v if has_axis else jnp.broadcast_to(v, (size, *v.shape))
            for v, has_axis in zip(operands, mapped, strict=True)
        ]
        return _splittable(call, longer, axes + 1)(*arrays), [True] * len(types)

    return marked
