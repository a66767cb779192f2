"""Running an `xla` form on a part of the batch at a time, on a CPU.

XLA's CPU back end stores several arrays of the input's size for a window sum and its gradient, and
faults their pages in on every call. Those of a chunk are reused, and stay in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from lrnjax._core.op import Gradients, Op, Target

CHUNK = 2**19  # elements of x in a chunk
_LEAST = 2**15  # in a chunk of fewer elements, the loop costs more than it saves


def chunk_length(
    op: Op, shape: tuple[int, ...], target: Target, elements: int | None = None
) -> int | None:
    """How much of the flattened batch a chunk takes. None if the call is better left whole.

    A chunk has at most `elements` of x, by default `CHUNK`, unless one example alone has more.
    """
    if target.platform != "cpu" or target.partitioned or target.exporting or 0 in shape:
        return None
    batch, size = math.prod(shape[: op.axes[0]]), math.prod(shape[op.axes[0] :])
    most = max((elements or CHUNK) // size, 1)
    if batch <= most:
        return None
    length = next(n for n in range(most, 0, -1) if batch % n == 0)
    return length if length * size >= _LEAST else None


def map_chunks(
    step: Callable[..., tuple[Gradients, Any]], op: Op, length: int, *arrays: jax.Array
) -> tuple[Gradients, Any]:
    """`step(*arrays)`, which gives sums over the batch, and arrays with the batch axes of `x`."""
    first = op.axes[0]
    batch = arrays[0].shape[:first]
    chunks = [v.reshape(-1, length, *v.shape[first:]) for v in arrays]
    gradients, results = lax.map(lambda parts: step(*parts), chunks)
    results = jax.tree.map(lambda v: v.reshape(*batch, *v.shape[2:]), results)
    return {name: v.sum(0) for name, v in gradients.items()}, results
