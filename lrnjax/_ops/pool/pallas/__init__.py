"""The fused LRN-pool on NVIDIA GPUs, channels last: one kernel forward, and one backward.

`tiles` divides the work, `march` moves the data, and the two kernels compute, with what they share
in `threads`. Neither writes the full-size activation or scale. Pallas itself is imported only when
a kernel is traced.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._gpu import devices
from lrnjax._gpu.tiles import round_up
from lrnjax._ops.lrn.pallas.maths import Maths
from lrnjax._ops.pool.op import Pool
from lrnjax._ops.pool.pallas import tiles
from lrnjax._ops.pool.pallas.tiles import Plan, PoolTile

# A kernel's code grows with these, and a thread keeps a window's shared rows in registers.
_MAX_POOLING = 4
_MAX_WINDOW = 16


def refusal(op: Pool, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if reason := devices.refusal(x, target):
        return reason
    if op.channel_axis != -1:
        return "it needs the channels on the last axis"
    if len(op.windows) != 2:
        return f"it pools over 2 axes, and this call over {len(op.windows)}"
    if op.lrn.parameters:
        return (
            "it needs Python or NumPy numbers for alpha, beta and k, not JAX arrays, traced or not"
        )
    if target.mapped:
        return "vmap over the bias, or over its gradient, is not supported"
    if (largest := max(max(w.size, w.stride) for w in op.windows)) > _MAX_POOLING:
        return f"it needs window_shape and strides of at most {_MAX_POOLING}, and one is {largest}"
    if op.lrn.taps > _MAX_WINDOW:
        return f"it needs a size of at most {_MAX_WINDOW}, and this is {op.lrn.taps}"
    if x.shape[-1] > tiles.MAX_CHANNELS:
        return f"it needs at most {tiles.MAX_CHANNELS} channels, and x has {x.shape[-1]}"
    plans = [
        _fit(v, target) for v in (tiles.forward_plan(op, x, save=True), tiles.backward_plan(op, x))
    ]
    if max(plan.size(v) for plan in plans for v in plan.results) + 2**16 >= 2**31:
        return f"it indexes in 32 bits, and x has {x.size} elements"
    return devices.shared_memory_refusal(max(plan.buffer_bytes for plan in plans), target)


def drawback(op: Pool, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    channels = x.shape[-1]
    padded = tiles.padded_channels(channels)
    if reason := devices.drawback(x, target, channels=channels, padded=padded):
        return reason
    for v in (x, op.result_types(x)[0]):
        if v.size < _row_fetch(v, channels):
            return "it would pad an array of one row, in a copy"
    return devices.NOT_TIMED


def forward(
    op: Pool,
    x: jax.Array,
    *,
    save: bool,
    target: Target,
    tile: PoolTile | None = None,
    interpret: Any = None,
) -> tuple[jax.Array, Residuals]:
    from lrnjax._ops.pool.pallas import forward_kernel

    plan = _fit(tiles.forward_plan(op, x, save=save, tile=tile), target)
    formula = _maths(op).forward(save=False)
    flat = forward_kernel.call(op, formula, plan, _flat(x, plan), _bias(op, plan), interpret)
    y, *residuals = (_shaped(v, t.shape) for v, t in zip(flat, op.result_types(x), strict=False))
    return y, tuple(residuals)


def backward(
    op: Pool,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
    tile: PoolTile | None = None,
    interpret: Any = None,
) -> tuple[Gradients, jax.Array]:
    from lrnjax._ops.pool.pallas import backward_kernel

    plan = _fit(tiles.backward_plan(op, x, tile=tile), target)
    operands = [_flat(v, plan) for v in (g, *residuals, x)[:3]]
    bias = [] if op.pool_first else _bias(op, plan)
    formula = _maths(op).backward(cached=False)
    dx, *sums = backward_kernel.call(
        op, formula, plan, operands, bias, sum_for_bias="bias" in wrt, interpret=interpret
    )
    dop = {"bias": sums[0].reshape(-1, plan.channels).sum(0)[: x.shape[-1]]} if sums else {}
    return dop, _shaped(dx, x.shape)


def _fit(plan: Plan, target: Target) -> Plan:
    """Where shared memory is short, a thread block fetches only one step ahead."""
    if devices.shared_memory_refusal(plan.buffer_bytes, target):
        return dataclasses.replace(plan, tile=plan.tile._replace(stages=1))
    return plan


def _maths(op: Pool) -> Maths:
    return Maths(op.lrn.windows[0], *map(float, op.lrn.constants))


def _pad(v: jax.Array, length: int) -> jax.Array:
    """With zeros along its last axis, up to `length`."""
    padding = [(0, 0, 0)] * (v.ndim - 1) + [(0, max(length - v.shape[-1], 0), 0)]
    return lax.pad(v, np.zeros((), v.dtype), padding)


def _bias(op: Pool, plan: Plan) -> list[jax.Array]:
    return [] if op.bias is None else [_pad(op.bias, plan.channels)]


def _flat(v: jax.Array, plan: Plan) -> jax.Array:
    """With the plan's channels, and no shorter than the fetch of a whole row."""
    return _pad(_pad(v, plan.channels).ravel(), _row_fetch(v, plan.channels))


def _row_fetch(v: Any, channels: int) -> int:
    """The most elements that the fetch of one row of `v` can take."""
    return round_up(v.shape[-2] * channels, 128)


def _shaped(flat: jax.Array, shape: Sequence[int]) -> jax.Array:
    return flat.reshape(*shape[:-1], -1)[..., : shape[-1]]
