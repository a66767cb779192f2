"""What one thread can do besides arithmetic. Every instruction here exists from sm_80 on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax import lax

from lrnjax._gpu import mosaic

WARP = 32
WIDEST_ACCESS = 16  # bytes


def load(ref: Any, index: jax.Array, count: int = 1, *, offset: int = 0) -> list[jax.Array]:
    """`count` elements from `index + offset` on. `count` is a power of two that divides that."""
    step = min(count, WIDEST_ACCESS // ref.dtype.itemsize)
    return [v for i in range(0, count, step) for v in mosaic.load(ref, index, offset + i, step)]


def store(
    ref: Any, index: jax.Array, values: Iterable[jax.Array], where: jax.Array, *, offset: int = 0
) -> None:
    """The reverse of `load`, only in threads whose `where` is true. It rounds to the dtype."""
    values, step = list(values), WIDEST_ACCESS // ref.dtype.itemsize
    for i in range(0, len(values), step):
        mosaic.store(ref, index, offset + i, values[i : i + step], where)


def shuffle(v: jax.Array, mode: Literal["up", "down", "bfly"], distance: int) -> jax.Array:
    """`v` of the lane `distance` before or after this one, or of the lane `lane ^ distance`."""
    if v.dtype == np.float64:
        bits = lax.bitcast_convert_type(v, np.int64)
        high, low = (shuffle(half.astype(np.int32), mode, distance) for half in (bits >> 32, bits))
        bits = (high.astype(np.int64) << 32) | (low.astype(np.int64) & (2**32 - 1))
        return lax.bitcast_convert_type(bits, np.float64)
    # The last operands are the lane at which the shuffle stops, and the mask of all lanes.
    text = f"shfl.sync.{mode}.b32 $0, $1, {distance}, {0 if mode == 'up' else WARP - 1}, -1;"
    return mosaic.ptx(text, v, results=[v.dtype], collective=True)[0]


def in_whole_warp(condition: jax.Array) -> jax.Array:
    """Whether `condition` holds in every lane. A branch on this keeps the warp together."""
    text = "vote.sync.all.pred $0, $1, -1;"
    return mosaic.ptx(text, condition, results=[np.bool_], collective=True)[0]


def barrier() -> None:
    """Waits for the whole thread block, whose stores to shared memory can then be read."""
    mosaic.ptx("bar.sync 0;", collective=True)


def approximate(name: Literal["rsqrt", "sqrt", "ex2", "lg2"], v: jax.Array) -> jax.Array:
    """One instruction, accurate to about 2e-7. It flushes a subnormal float32 to 0."""
    return mosaic.ptx(f"{name}.approx.ftz.f32 $0, $1;", v, results=[np.float32])[0]


def unravel(index: jax.Array, inner_sizes: Sequence[int]) -> list[jax.Array]:
    """A row-major index as one index for each axis. The size of the first axis is not needed."""
    inner: list[jax.Array] = []
    for size in map(np.int32, reversed(inner_sizes)):
        index, inner = lax.div(index, size), [lax.rem(index, size), *inner]
    return [index, *inner]


def clamp(index: jax.Array, length: int) -> jax.Array:
    """The nearest index that is inside an axis of `length`."""
    return lax.min(lax.max(index, np.int32(0)), np.int32(length - 1))
