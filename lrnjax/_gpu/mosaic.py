"""Everything that the kernels take from Pallas and Mosaic GPU, so that a change is made once.

Pallas is imported inside the functions, since that is slow and most programs trace no kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._core.jax_compat import like

BLOCK = 128  # threads in a thread block
_HAS_COSTS_AND_READ_ONLY_REFS = jax.__version_info__ >= (0, 12)


def launch(
    body: Callable[..., None],
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    *,
    name: str,
    threads: int,
    flops: int,
    shared_floats: int = 0,
) -> list[jax.Array]:
    """Runs `body(thread, operand_refs, result_refs)` for each index of a thread.

    The references are flat. `threads` is rounded up to whole thread blocks, so `body` must mask its
    stores. With `shared_floats` it also gets that much shared memory. `flops` is for XLA's
    cost analysis.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.mosaic.gpu import utils
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def kernel(*refs: Any) -> None:
        (in_block,) = _inline(lambda: [utils.thread_idx()], [], [np.int32])
        thread = lax.axis_index("block") * BLOCK + in_block
        first, end = len(operands), len(operands) + len(results)
        body(thread, refs[:first], refs[first:end], *refs[end:])

    arrays: list[Any] = [*operands, *results]
    moved = sum(math.prod(v.shape) * v.dtype.itemsize for v in arrays)
    cost = pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=moved)
    with_cost: Any = {"cost_estimate": cost} if _HAS_COSTS_AND_READ_ONLY_REFS else {}
    run = plgpu.kernel(
        kernel,
        out_type=tuple(like(operands[0], [math.prod(v.shape)], v.dtype) for v in results),
        scratch_types=[plgpu.SMEM((shared_floats,), np.float32)] if shared_floats else [],
        grid=(-(-threads // BLOCK),),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            # Only with these semantics can a scalar have another value in each thread.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
        ),
        **with_cost,
    )
    flat = _own_buffers(run(*_own_buffers([v.ravel() for v in operands])))
    return [v.reshape(result.shape) for v, result in zip(flat, results, strict=True)]


def _own_buffers(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Keeps XLA from handing the kernel a slice of a larger array in place.

    Such a slice may start anywhere, and Mosaic's runtime refuses a buffer that is not aligned to
    256 bytes. One barrier around all the arrays would work too, but makes XLA log warnings.
    """
    return [lax.optimization_barrier(v) for v in arrays]


def ptx(
    text: str, *values: jax.Array, results: Sequence[Any] = (), collective: bool = False
) -> list[jax.Array]:
    """Inline PTX, where `$0`, `$1`... are the results, of these dtypes, and then the `values`.

    A `collective` instruction is one that several threads must reach together.
    """
    from jax.experimental.mosaic.gpu import utils

    def emit(*values: Any) -> Any:
        types = [utils.dtype_to_ir_type(dtype) for dtype in results]
        options: Any = {"has_side_effects": not results, "convergent": collective}
        return utils.inline_ptx(text, *values, result_types=types, **options)

    return _inline(emit, values, results)


def load(ref: Any, index: jax.Array, offset: int, count: int) -> list[jax.Array]:
    """`count` elements from `index + offset` on, in one aligned load, as float32 or int32."""
    from jax.experimental.mosaic.gpu import utils
    from jax.extend.mlir import ir
    from jaxlib.mlir.dialects import arith, llvm

    dtype = np.dtype(np.int32 if ref.dtype == np.uint8 else np.float32)

    def emit(memory: Any, index: Any) -> Any:
        space, address = _address(memory, index, offset)
        suffix, word, words = _words(count * ref.dtype.itemsize)
        names = ", ".join(f"${i}" for i in range(words))
        # Marked as a side effect, the load is not moved down to its first use, so it starts early.
        loaded = utils.inline_ptx(
            f"ld.{space}{suffix} {{{names}}}, [${words}];",
            address,
            result_types=[word] * words,
            has_side_effects=True,
        )
        element = memory.type.element_type
        if ref.dtype == jnp.bfloat16 and count > 1:  # LLVM's own conversion takes 1.5 instructions
            halves = [(arith.shli, utils.c(16, word)), (arith.andi, utils.c(-(2**16), word))]
            return [arith.bitcast(ir.F32Type.get(), f(v, n)) for v in loaded for f, n in halves]
        packed = ir.VectorType.get([word.width // (8 * ref.dtype.itemsize)], element)
        values = [v for bits in loaded for v in _elements(llvm.bitcast(packed, bits))][:count]
        wide = utils.dtype_to_ir_type(dtype)
        widen = arith.extui if dtype == np.int32 else arith.extf
        return values if wide == element else [widen(wide, v) for v in values]

    return _inline(emit, [ref, index], [dtype] * count)


def store(
    ref: Any, index: jax.Array, offset: int, values: Sequence[jax.Array], where: jax.Array
) -> None:
    """The reverse of `load`. It takes no branch, so the threads of a warp stay together."""
    from jax.experimental.mosaic.gpu import utils
    from jax.extend.mlir import ir
    from jaxlib.mlir.dialects import arith, llvm, vector

    def emit(memory: Any, index: Any, where: Any, *values: Any) -> Any:
        space, address = _address(memory, index, offset)
        suffix, word, words = _words(len(values) * ref.dtype.itemsize)
        count = words * word.width // (8 * ref.dtype.itemsize)
        values += values[-1:] * (count - len(values))  # one byte still takes a 16-bit register
        packed = vector.from_elements(ir.VectorType.get([count], values[0].type), values)
        if (element := memory.type.element_type) != values[0].type:
            narrow = arith.trunci if ref.dtype == np.uint8 else arith.truncf
            packed = narrow(ir.VectorType.get([count], element), packed)
        bits = _elements(llvm.bitcast(ir.VectorType.get([words], word), packed))
        names = ", ".join(f"${i + 1}" for i in range(words))
        text = f"st.{space}{suffix} [$0], {{{names}}};"
        return utils.inline_ptx(text, address, *bits, predicate=where, has_side_effects=True)

    _inline(emit, [ref, index, where, *values], [])


def _words(size: int) -> tuple[str, Any, int]:
    """For an access of `size` bytes: its PTX suffix, and its registers' type and number."""
    from jax.extend.mlir import ir

    if size < 4:
        return f".b{8 * size}", ir.IntegerType.get_signless(16), 1
    return f".v{size // 4}.b32" if size > 4 else ".b32", ir.IntegerType.get_signless(32), size // 4


def _elements(vector: Any) -> list[Any]:
    from jaxlib.mlir.dialects.vector import extract

    return [extract(vector, [], [i]) for i in range(vector.type.shape[0])]


def _address(memory: Any, index: Any, offset: int) -> tuple[str, Any]:
    """The state space, and a pointer there. A static `offset` becomes part of the instruction."""
    from jax.experimental.mosaic.gpu import utils
    from jaxlib.mlir.dialects import llvm

    space, pointer = "shared", utils.memref_ptr(memory)
    if not utils.is_smem_ref(memory):
        space, pointer = "global", llvm.addrspacecast(llvm.PointerType.get(1), pointer)
    for step in (index, offset):
        pointer = utils.getelementptr(pointer, [step], memory.type.element_type)
    return space, pointer


def _inline(emit: Callable[..., Any], arguments: Sequence[Any], dtypes: Sequence[Any]) -> Any:
    """Calls `emit` on `arguments` as MLIR values. It must return one scalar for each of `dtypes`.

    Only an `emit` that has no results may write to a reference.
    """
    from jax.experimental.mosaic.gpu import FragmentedArray
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def run(_context: Any, *arguments: Any) -> Any:
        values = (v.registers.item() if isinstance(v, FragmentedArray) else v for v in arguments)
        signed = ({"i": True, "b": False}.get(np.dtype(dtype).kind) for dtype in dtypes)
        pairs = zip(emit(*values) or (), signed, strict=True)
        return [FragmentedArray.splat(v, (), is_signed=s) for v, s in pairs]

    scalar = plgpu.Layout.WG_SPLAT(())
    access: Any = {"write": not dtypes} if _HAS_COSTS_AND_READ_ONLY_REFS else {}
    types = [plgpu.RefType(**access) if v.ndim else scalar for v in arguments]
    results = [plgpu.ShapeDtypeStruct((), dtype, layout=scalar) for dtype in dtypes]
    return plgpu.inline_mgpu(arg_types=types, return_type=results)(run)(*arguments)
