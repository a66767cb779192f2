"""Fused CPU kernels in C++, called through `jax.ffi`. They are optional: see `objection`."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from lrnjax import _compat
from lrnjax._formulas import against
from lrnjax._operations import L2, LRN, Operation, Target, statistic_dtype, statistic_shape

ISAS = ("avx512", "avx2", "baseline")  # best first; the C++ numbers them in this order
_LARGEST_BOX = 49  # a box window is summed element by element, where `xla` takes an axis at a time


@functools.cache
def _library() -> ctypes.CDLL | str:
    """The kernels, registered with XLA, or why they are not there."""
    path = next(Path(__file__).parent.glob("*lrnjax_native.*"), None)
    if path is None:
        return "it was not built: that takes a C++17 compiler when lrnjax is installed"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"its library does not load ({error})"
    jax.ffi.register_ffi_target("lrnjax_forward", jax.ffi.pycapsule(library.LrnjaxForward))
    jax.ffi.register_ffi_target("lrnjax_backward", jax.ffi.pycapsule(library.LrnjaxBackward))
    return library


def objection(op: Operation, x: jax.ShapeDtypeStruct, target: Target, *, named: bool) -> str | None:
    if target.platform != "cpu":
        return f"it runs on cpu, and this is compiled for {target.platform}"
    return "it was not built"
