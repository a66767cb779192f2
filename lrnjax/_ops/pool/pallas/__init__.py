"""The fused LRN-pool on NVIDIA GPUs, channels last: one kernel forward, and one backward.

Neither writes the full-size activation or the scale. `march` divides the work of both.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from lrnjax._core.op import Target
from lrnjax._gpu import devices
from lrnjax._ops.pool.op import Pool
from lrnjax._ops.pool.pallas.backward_kernel import backward as backward
from lrnjax._ops.pool.pallas.backward_kernel import plan_backward
from lrnjax._ops.pool.pallas.forward_kernel import forward as forward
from lrnjax._ops.pool.pallas.forward_kernel import plan_forward
from lrnjax._ops.pool.pallas.march import RUN, formula_of

# A kernel's code grows with these, and a thread keeps the rows of a window in registers.
_LARGEST_POOLING = 4
_LARGEST_WINDOW = 16


def refusal(op: Pool, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if reason := devices.refusal(x, target):
        return reason
    if op.channel_axis != -1:
        return "it needs the channels on the last axis"
    if len(op.windows) != 2:
        return f"it pools over 2 axes, and this call over {len(op.windows)}"
    if op.lrn.parameters:
        return devices.STATIC_CONSTANTS
    if (largest := max(max(w.size, w.stride) for w in op.windows)) > _LARGEST_POOLING:
        return (
            f"it needs window_shape and strides of at most {_LARGEST_POOLING}, and one is {largest}"
        )
    if op.lrn.taps > _LARGEST_WINDOW:
        return f"it needs a size of at most {_LARGEST_WINDOW}, and this is {op.lrn.taps}"
    if x.size == 0:
        return None
    counts = plan_forward(op, x).threads, plan_backward(op, x).threads, op.result_types(x)[0].size
    return devices.size_refusal(max(counts), x)


def drawback(op: Pool, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if x.shape[-1] % RUN:
        return f"its loads are narrow unless the channels are a multiple of {RUN}"
    if not formula_of(op).suits_float32:
        return devices.EXTREME_CONSTANTS
    return devices.drawback(x)


def probe(op: Pool, x: jax.ShapeDtypeStruct) -> tuple[Pool, jax.ShapeDtypeStruct]:
    """A shape with several bands of rows, and with pixels that are split between warps."""
    window = dataclasses.replace(op.lrn.windows[0], before=1, after=2)
    lrn = dataclasses.replace(op.lrn, windows=(window,), a=0.5, beta=0.75, k=1.0)
    windows = tuple(dataclasses.replace(w, size=3, stride=2, before=0, after=0) for w in op.windows)
    bias: Any = jax.ShapeDtypeStruct((24,), "float32")
    small = jax.ShapeDtypeStruct((2, 19, 13, 24), x.dtype)
    return Pool(lrn, bias, True, op.pool_first, windows), small
