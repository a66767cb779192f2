"""LRN's CPU kernels, in `_cpu/lrn`."""

from __future__ import annotations

import math
from typing import Final

import jax
import jax.numpy as jnp

from lrnjax import _cpu
from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._math import banded
from lrnjax._ops.lrn.op import LRN

SPLITS_BATCH: Final = True
_CONSTANTS = ("a", "beta", "k")
_LARGEST_WINDOW = 128  # the kernel adds its elements one by one, while `xla` doubles partial sums
_BANDED_OVERHEAD_IN_WEIGHTS = 48  # the fixed cost of `xla`'s matrix product
_MULTIPLICATIONS_PER_WEIGHT = 4  # in `xla`'s matrix product, they take as long as one weight here


def refusal(op: LRN, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if reason := _cpu.refusal(x, target):
        return reason
    if (count := len(_axes(op, x.shape))) > 2:
        return f"its windows span at most 2 axes, and this one spans {count}"
    return None


def drawback(op: LRN, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if op.weights is None and op.taps > _LARGEST_WINDOW:
        return f"it is slower for a window of {op.taps} elements"
    strided = len(op.windows) == 1 and op.axes != (-1,)  # each weight then takes twice as long
    product = banded.cost(op.stencil, x.shape, target) / _MULTIPLICATIONS_PER_WEIGHT
    if op.taps * (2 if strided else 1) > _BANDED_OVERHEAD_IN_WEIGHTS + product:
        return f"a matrix product is faster for {op.taps} weights"
    return None


def forward(op: LRN, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    y_type, scale_type = op.result_types(x)
    types = [y_type, scale_type if save else None]
    operands = x, _constants(op, x), op.weights
    y, scale = _cpu.call(
        "lrn_forward", types, *operands, batch=_cpu.batch_of(op, target), axes=_axes(op, x.shape)
    )
    return y, (scale,) if save else ()


def backward(
    op: LRN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    count = len(_CONSTANTS) + (op.taps if "weights" in wrt else 0)
    types = [x, jax.ShapeDtypeStruct((count,), statistic_dtype(x.dtype)) if wrt else None]
    operands = x, _constants(op, x), op.weights, g, residuals[0] if residuals else None
    dx, grads = _cpu.call(
        "lrn_backward",
        types,
        *operands,
        batch=_cpu.batch_of(op, target),
        axes=_axes(op, x.shape),
        constant_grads=not wrt.isdisjoint(_CONSTANTS),
    )
    dop = {name: grads[i] for i, name in enumerate(_CONSTANTS) if name in wrt}
    if "weights" in wrt:
        dop["weights"] = grads[len(_CONSTANTS) :].reshape([w.size for w in op.windows])
    return dop, dx


def _axes(op: LRN, shape: tuple[int, ...]) -> list[tuple[int, int, int, int]]:
    """Stride, length, before and after, for each axis that has neighbours to sum."""
    windows = [w for w in op.windows if w.size > 1] or op.windows[-1:]
    return [(math.prod(shape[w.axis :][1:]), shape[w.axis], w.before, w.after) for w in windows]


def _constants(op: LRN, x: jax.Array) -> jax.Array:
    return jnp.array(op.constants, statistic_dtype(x.dtype))
