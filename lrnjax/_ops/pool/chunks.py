"""The fused LRN-pool's `xla` form a few images at a time on a CPU, with the channels last."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.chunks import chunk_length, map_chunks
from lrnjax._core.op import Gradients, Target
from lrnjax._ops.pool.op import Pool

_Step = Callable[..., tuple[Gradients, Any]]


def in_chunks(step: _Step, op: Pool, target: Target, *arrays: jax.Array) -> tuple[Gradients, Any]:
    """`step(op, *arrays)`, whose results are as in `map_chunks`."""
    length = chunk_length(op, arrays[0].shape, target)
    if length is None or op.pool_first:  # after pooling, LRN's arrays are small already
        return step(op, *arrays)
    return map_chunks(functools.partial(_with_channels_last, step, op), op, length, *arrays)


def _with_channels_last(step: _Step, op: Pool, *arrays: jax.Array) -> tuple[Gradients, Any]:
    """Pooling the last axis vectorizes badly. The barriers stop XLA undoing the transposes."""
    if op.channel_axis == -1:
        return step(op, *arrays)
    lrn = dataclasses.replace(op.lrn, windows=(dataclasses.replace(op.lrn.windows[0], axis=-1),))
    windows = tuple(dataclasses.replace(w, axis=w.axis - 1) for w in op.windows)
    moved = (lax.optimization_barrier(jnp.moveaxis(v, op.channel_axis, -1)) for v in arrays)
    gradients, results = step(dataclasses.replace(op, lrn=lrn, windows=windows), *moved)

    def moved_back(v: jax.Array) -> jax.Array:
        return jnp.moveaxis(lax.optimization_barrier(v), -1, op.channel_axis)

    return gradients, jax.tree.map(moved_back, results)
