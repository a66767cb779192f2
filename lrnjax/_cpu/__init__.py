"""Calls into the C++ kernels in this folder. An install without a compiler lacks them."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lrnjax._core import checks, jax_compat
from lrnjax._core.op import Missing, Op, Target
from lrnjax._cpu import loader
from lrnjax._cpu.batch import Batch, call_on_each_shard


@functools.cache
def _library() -> ctypes.CDLL | Missing:
    return loader.load(__path__)


_library()  # on import, since a saved executable calls the kernels without tracing anything


def instruction_sets() -> list[str]:
    """Those that this build and this processor both have, best first."""
    if isinstance(library := _library(), Missing):
        return []
    names = ["avx512", "avx2", "baseline"]
    return [name for name in names if library.LrnjaxSupports(name.encode())]


def refusal(x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    """Why no CPU kernel can run this call, whatever the operator."""
    if target.platform != "cpu":
        return f"it runs on a CPU, and this call is for {target.platform}"
    if isinstance(library := _library(), Missing):
        return library
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return f"it needs a static shape, and this is {x.shape}"
    return None


def batch_of(op: Op, target: Target) -> Batch | None:
    """The `batch` for `call`."""
    return Batch(op.axes[0], target.devices) if target.partitioned else None


def call(
    entry: str,
    result_types: Sequence[Any],
    *arrays: Any,
    batch: Batch | None = None,
    **attributes: Any,
) -> list[Any]:
    """Calls a typed entry of the library. The first array is `x`.

    A result type is anything with a shape and a dtype. An optional operand or result that is absent
    is None here, and an empty array in C++. A tuple of ints arrives as `Ints`. With a `batch`, XLA
    runs the call on each device's part of it.
    """
    absent = np.zeros(0, np.float32)
    operands = [absent if a is None else a for a in arrays]
    types = [absent if t is None else t for t in result_types]
    attributes = {
        name: np.array(value, np.int64).ravel() if isinstance(value, tuple | list) else value
        for name, value in attributes.items()
    }

    def run(types: Sequence[Any], operands: Sequence[Any]) -> Sequence[jax.Array]:
        types = [jax_compat.like(operands[0], t.shape, t.dtype) for t in types]
        function = jax.ffi.ffi_call(loader.TARGET, types, vmap_method="broadcast_all")
        return function(*operands, entry=entry, isa=_instruction_set(), **attributes)

    results = call_on_each_shard(run, types, operands, batch) if batch else run(types, operands)
    return [None if t is None else r for t, r in zip(result_types, results, strict=True)]


def _instruction_set() -> str:
    forced = os.environ.get("LRNJAX_ISA")
    return checks.one_of("LRNJAX_ISA", forced, instruction_sets()) if forced else "best"
