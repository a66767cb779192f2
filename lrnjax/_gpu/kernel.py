"""Calling a Mosaic GPU kernel. Every kernel goes through here."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref

from lrnjax._core.jax_compat import like

# Both are new in jax 0.12.
_TAKES_COST = "cost_estimate" in inspect.signature(plgpu.kernel).parameters
_READ_ONLY: Any = {"write": False} if "write" in inspect.signature(plgpu.RefType).parameters else {}


def call(
    body: Callable[..., None],
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    *,
    name: str,
    blocks: int,
    scratch: Mapping[str, Any],
    flops: int,
    transcendentals: int = 0,
    reduction_bytes: int = 0,
    interpret: Any,
) -> list[jax.Array]:
    """Runs `body(block, operand_refs, result_refs, **scratch_refs)` in each thread block.

    There are `blocks` of them, and `block` is the index of one. Pallas adds no barriers, so `body`
    must order its own accesses to shared memory. `flops` and `transcendentals` are for the whole
    call, and go to XLA's cost analysis. `reduction_bytes` is the shared memory for sums across
    warps.
    """

    def kernel(*refs: Any, **scratch_refs: Any) -> None:
        n = len(operands)
        body(lax.axis_index("block"), refs[:n], refs[n:], **scratch_refs)

    arrays: list[Any] = [*operands, *results]
    moved = sum(math.prod(v.shape) * v.dtype.itemsize for v in arrays)
    cost = pl.CostEstimate(flops=flops, transcendentals=transcendentals, bytes_accessed=moved)
    with_cost: dict[str, Any] = {"cost_estimate": cost} if _TAKES_COST else {}
    run = plgpu.kernel(
        kernel,
        out_type=tuple(like(operands[0], v.shape, v.dtype) for v in results),
        scratch_types=dict(scratch),
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            # Warpgroup semantics cannot read a column of shared memory, and is slow to lower.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=True,  # the hardware's own roots, exp2 and log2
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=reduction_bytes,
        ),
        interpret=interpret,
        **with_cost,
    )
    return _own_buffers(run(*_own_buffers(operands)))


def store(ref: Any, value: jax.Array, layout: Any, interpret: Any) -> None:
    """`ref[...] = value`, which jax 0.12 refuses unless a store fills whole 32-byte sectors."""
    if interpret:
        ref[...] = value
        return
    inline = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    inline(lambda _context, memory, v: v.store_untiled(memory, optimized=False))(ref, value)


def take(ref: Any, indices: jax.Array, layout: Any, interpret: Any) -> jax.Array:
    """`ref[indices]` for a vector, where each thread has its own index. Pallas has no such load."""
    if interpret:
        return ref[...][indices]

    def load(_context: Any, memory: Any, of_each_thread: Any) -> Any:
        def one(index: Any, _position: Any) -> Any:
            return memref.load(memory, [arith.index_cast(ir.IndexType.get(), index)])

        return of_each_thread.foreach(one, create_array=True)

    result = plgpu.ShapeDtypeStruct(indices.shape, ref.dtype, layout=layout)
    inline = plgpu.inline_mgpu(arg_types=(plgpu.RefType(**_READ_ONLY), layout), return_type=result)
    return inline(load)(ref, indices)


def _own_buffers(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Keeps XLA from handing the kernel a slice of a larger array in place.

    Such a slice may start anywhere, and Mosaic's runtime refuses a buffer that is not aligned to
    256 bytes. One barrier around all the arrays would work too, but makes XLA log warnings.
    """
    return [lax.optimization_barrier(v) for v in arrays]
