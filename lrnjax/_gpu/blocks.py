"""Kernels that work from shared memory. A thread block does three things, once:

1. bulk-copies its part of every operand into shared memory, all copies in flight together;
2. computes from there into other shared buffers, 128 runs at a time;
3. bulk-copies those buffers out.

No buffer is both read and written by the threads, so one barrier after 1 and one after 2 are
all the ordering there is. Every copy starts and ends on a multiple of 16 bytes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from lrnjax._gpu import kernel
from lrnjax._gpu.tiles import LANES, WARPS, round_up


def layout(shape: tuple[int, ...] = (LANES,)) -> Any:
    """One element for each thread, so no access is misaligned. LLVM merges adjacent accesses."""
    return plgpu.Layout.WG_STRIDED(shape, vec_size=1)


def fetchable(n: int, itemsize: int) -> int:
    """`n` items, rounded up: Mosaic GPU fetches multiples of 128 bytes."""
    return round_up(n, 128 // math.gcd(128, itemsize))


def at_least(n: int, v: jax.Array) -> jax.Array:
    """Lengthens an operand that is too small for even one fetch."""
    padding = [(0, max(n - len(v), 0), 0)] + [(0, 0, 0)] * (v.ndim - 1)
    return v if len(v) >= n else lax.pad(v, np.zeros((), v.dtype), padding)


def lane(shape: tuple[int, ...] = (LANES,)) -> jax.Array:
    """Each thread's index along the first axis of `shape`."""
    return plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout(shape))


def read(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout(ref.shape), optimized=False).astype(jnp.float32)


def write(ref: Any, value: jax.Array) -> None:
    ref[...] = plgpu.layout_cast(value.astype(ref.dtype), layout(ref.shape))


def fetch(source: Any, buffer: Any, arrived: Any, *, may_overrun: bool = False) -> None:
    """Starts a copy in. With `may_overrun` it stops at the array's end, and leaves the rest."""
    mode = plgpu.OOBFillMode.UNDEFINED if may_overrun else plgpu.OOBFillMode.PROMISE_IN_BOUNDS
    plgpu.copy_gmem_to_smem(source, buffer, arrived, oob_mode=mode)


def send(buffer: Any, destination: Any) -> None:
    plgpu.copy_smem_to_gmem(buffer, destination, commit_group=False)


def share_among_warps(copy: Callable[..., None], arguments: Sequence[tuple[Any, ...]]) -> None:
    """Calls `copy(*a)` for each `a`. Each warp starts a quarter of the copies, side by side."""

    def start(warp: jax.Array, first: int, count: int) -> None:
        if count > 1:  # lax.switch does not lower within a warp
            half = count // 2
            low, high = (functools.partial(start, warp, n, half) for n in (first, first + half))
            return lax.cond(warp < first + half, low, high)
        for a in arguments[first::WARPS]:
            copy(*a)

    plgpu.warp_map(lambda warp: start(warp, 0, WARPS))


def synchronize() -> None:
    """Orders all threads' earlier writes before their later ones, and before any copy out."""
    plgpu.commit_smem()


def compute(runs: int, arrived: Any, step: Callable[[jax.Array], None], width: int = LANES) -> None:
    """Step 2: calls `step(first_run)` for each `width` runs, between the two barriers."""
    plgpu.barrier_wait(arrived)
    lax.fori_loop(np.int32(0), np.int32(runs // width), lambda i, _: step(i * width), None)
    synchronize()


def launch(
    body: Callable[..., None],
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    *,
    fetches: int,
    operand_buffers: Sequence[tuple[int, ...]],
    result_buffers: Sequence[tuple[int, ...]],
    **options: Any,
) -> Sequence[jax.Array]:
    """Runs `body(block, operands, results, operand_buffers, result_buffers, arrived)`.

    `fetches` counts a thread block's copies in, and `options` go to `kernel.call`.
    """

    def run(*refs: Any, inputs: Any, outputs: Any, arrived: Any) -> None:
        body(*refs, inputs, outputs, arrived)
        plgpu.commit_smem_to_gmem_group()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # shared memory must outlive the copies

    scratch = {
        "inputs": [plgpu.SMEM(n, v.dtype) for n, v in zip(operand_buffers, operands, strict=True)],
        "outputs": [plgpu.SMEM(n, v.dtype) for n, v in zip(result_buffers, results, strict=True)],
        "arrived": plgpu.Barrier(num_arrivals=fetches),
    }
    return kernel.call(run, operands, results, scratch=scratch, **options)
