"""Fused CPU kernels in C++, called through `jax.ffi`. An install without a compiler lacks them."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from lrnjax import _checks, _compat
from lrnjax._operations import L2, Operation, Target, statistic_dtype, statistic_shape

_TARGET = "lrnjax_native"
_LARGEST_WINDOW = 128  # the kernel adds its elements one by one, while `xla` doubles partial sums
_LONGEST_NORM = 256**2  # the kernel sums in two levels of 256 terms, while `xla` sums in a tree


@functools.cache
def _library() -> ctypes.CDLL | str:
    """The kernels, registered with XLA, or why they are not there."""
    # An editable install keeps the library in a second folder of this package.
    paths = [path for folder in __path__ for path in Path(folder).glob("liblrnjax_native.*")]
    if not paths:
        return "it was not built, which takes a C++17 compiler (`pip install -v` shows the build)"
    try:
        library = ctypes.CDLL(str(paths[0]))
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.LrnjaxNormalize))
    except (OSError, RuntimeError) as error:
        return f"its library does not load ({error})"
    library.LrnjaxSupports.restype = ctypes.c_bool
    return library


def instruction_sets() -> list[str]:
    """Those that this build and this processor both have, best first."""
    library = _library()
    names = [] if isinstance(library, str) else ["avx512", "avx2", "baseline"]
    return [name for name in names if library.LrnjaxSupports(name.encode())]  # type: ignore[union-attr]


def _isa() -> str:
    forced = os.environ.get("LRNJAX_ISA")
    return _checks.one_of("LRNJAX_ISA", forced, instruction_sets()) if forced else "best"


def objection(op: Operation, x: jax.ShapeDtypeStruct, target: Target, *, named: bool) -> str | None:
    if target.platform != "cpu":
        return f"it runs on a CPU, and this call is for {target.platform}"
    if isinstance(library := _library(), str):
        return library
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        return f"it needs a static shape, and this is {x.shape}"
    if isinstance(op, L2):
        return _l2_objection(op, x.shape, named)
    if (count := len(_axes(op, x.shape))) > 2:
        return f"its windows span at most 2 axes, and this one spans {count}"
    if not named and (size := math.prod(w.size for w in op.windows)) > _LARGEST_WINDOW:
        return f"it is slower for a window of {size} elements"
    return None


def _l2_objection(op: L2, shape: tuple[int, ...], named: bool) -> str | None:
    between = (shape[axis] for axis in range(op.axes[0], op.axes[-1]) if axis not in op.axes)
    if any(length > 1 for length in between):
        return "its norms are over adjacent axes, and these are apart"
    if not named and (length := math.prod(shape[axis] for axis in op.axes)) > _LONGEST_NORM:
        return f"it is less accurate for a norm of {length} elements"
    return None


def forward(
    op: Operation, x: jax.Array, *, save: bool, platform: str
) -> tuple[jax.Array, jax.Array | None]:
    statistic = _compat.like(x, statistic_shape(op, x.shape), statistic_dtype(x.dtype))
    results = _call(op, [_compat.like(x), statistic] if save else [_compat.like(x)], x)
    return results[0], results[1] if save else None


def backward(
    op: Operation, x: jax.Array, g: jax.Array, saved: jax.Array | None, *, platform: str
) -> jax.Array:
    return _call(op, [_compat.like(x)], x, g, *([] if saved is None else [saved]))[0]


def _call(
    op: Operation, results: list[jax.ShapeDtypeStruct], x: jax.Array, *more: jax.Array
) -> Sequence[jax.Array]:
    axes = np.array(_axes(op, x.shape), np.int64).ravel()
    call = jax.ffi.ffi_call(_TARGET, results)
    return call(_constants(op, x), x, *more, axes=axes, l2=isinstance(op, L2), isa=_isa())


def _axes(op: Operation, shape: tuple[int, ...]) -> list[tuple[int, int, int, int]]:
    """Stride, length, before and after, for each axis that has neighbours to sum."""
    if isinstance(op, L2):
        stride = math.prod(shape[op.axes[-1] :][1:])
        return [(stride, math.prod(shape[axis] for axis in op.axes), 0, 0)]
    windows = [w for w in op.windows if w.size > 1] or op.windows[-1:]
    return [(math.prod(shape[w.axis :][1:]), shape[w.axis], w.before, w.after) for w in windows]


def _constants(op: Operation, x: jax.Array) -> jax.Array | np.ndarray:
    """One row for each equal part of `x` that has its own constants, which `vmap` can make many."""
    dtype = statistic_dtype(x.dtype)
    if isinstance(op, L2):
        return np.array([[op.epsilon, op.slope_at_zero(x.dtype)]], dtype)
    if not op.traced:
        return np.array([op.constants], dtype)
    arrays = [jnp.asarray(c, dtype) for c in op.constants]
    parts = x.shape[: max(c.ndim for c in arrays)]
    columns = [jax.lax.broadcast_in_dim(c, parts, range(c.ndim)).ravel() for c in arrays]
    return jnp.stack(columns, axis=1)
