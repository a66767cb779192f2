"""Fused kernels for NVIDIA GPUs, on Pallas's Mosaic GPU: one forward and one backward.

`maths` is the arithmetic, and `tiles` picks how the data moves: by `channels_last`, or with
channels first by `small_maps` or `strips`. Pallas itself is imported only when a kernel is traced.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._gpu import devices
from lrnjax._gpu.tiles import GROUP, round_up, view
from lrnjax._ops.lrn.op import LRN
from lrnjax._ops.lrn.pallas import tiles
from lrnjax._ops.lrn.pallas.maths import Formula, Maths
from lrnjax._ops.lrn.pallas.tiles import LRNTile, Maps, Pixels, Problem, Strip

_MAX_WINDOW = 32  # a thread keeps its run and the halo in registers
_MIN_INNER = 64  # below this up to half of the threads have no pixel


def refusal(op: LRN, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if reason := devices.refusal(x, target):
        return reason
    if op.weights is not None:
        return "it has no weighted windows"
    if len(op.windows) != 1:
        return f"it needs a window along one axis, and this one has {len(op.windows)}"
    if op.parameters:
        return (
            "it needs Python or NumPy numbers for alpha, beta and k, not JAX arrays, traced or not"
        )
    (window,) = op.windows
    outer, channels, inner = view(x.shape, op.axes)
    if window.size > _MAX_WINDOW:
        return f"it needs a size of at most {_MAX_WINDOW}, and this is {window.size}"
    # Indices are 32-bit, and reach a halo and a tile past the array before they are clipped.
    if (outer * round_up(channels, GROUP) + window.size) * inner + 2**16 >= 2**31:
        return f"it indexes in 32 bits, and x has {x.size} elements"
    problems = [_problem(op, x, _maths(op).backward(cached=cached)) for cached in (True, False)]
    needed = max(tiles.buffer_bytes(tiles.candidates(p)[0], p) for p in problems)
    return devices.shared_memory_refusal(needed, target)


def drawback(op: LRN, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    _, channels, inner = view(x.shape, op.axes)
    if reason := devices.drawback(x, target, channels=channels, padded=round_up(channels, GROUP)):
        return reason
    if 1 < inner < _MIN_INNER:
        return f"the axes after the window's hold fewer than {_MIN_INNER} elements"
    return None


def forward(
    op: LRN,
    x: jax.Array,
    *,
    save: bool,
    target: Target,
    tile: LRNTile | None = None,
    interpret: Any = None,
) -> tuple[jax.Array, Residuals]:
    y, *scale = _call(op, _maths(op).forward(save=save), [x], tile, interpret)
    return y, tuple(scale)


def backward(
    op: LRN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
    tile: LRNTile | None = None,
    interpret: Any = None,
) -> tuple[Gradients, jax.Array]:
    formula = _maths(op).backward(cached=bool(residuals))
    return {}, _call(op, formula, [x, g, *residuals], tile, interpret)[0]


def _maths(op: LRN) -> Maths:
    return Maths(op.windows[0], float(op.a), float(op.beta), float(op.k))


def _problem(op: LRN, x: Any, formula: Formula) -> Problem:
    outer, channels, inner = view(x.shape, op.axes)
    return Problem(formula, (outer, round_up(channels, GROUP), inner), x.dtype)


def _call(
    op: LRN, formula: Formula, operands: Sequence[jax.Array], tile: LRNTile | None, interpret: Any
) -> Sequence[jax.Array]:
    from lrnjax._ops.lrn.pallas import channels_last, small_maps, strips

    kernels: dict[type, Callable[..., Sequence[jax.Array]]]
    kernels = {Pixels: channels_last.call, Maps: small_maps.call, Strip: strips.call}

    x = operands[0]
    problem = _problem(op, x, formula)
    outer, channels, inner = view(x.shape, op.axes)
    padding = [(0, 0, 0), (0, problem.shape[1] - channels, 0), (0, 0, 0)]
    operands = [
        lax.pad(v.reshape(outer, channels, inner), np.array(halo.fill, v.dtype), padding)
        for v, halo in zip(operands, formula.halos, strict=True)
    ]
    tile = tile or tiles.candidates(problem)[0]
    results = kernels[type(tile)](formula, operands, tile, interpret)
    return [v.reshape(problem.shape)[:, :channels].reshape(x.shape) for v in results]
