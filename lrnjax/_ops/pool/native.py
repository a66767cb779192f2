"""The CPU kernels of the fused LRN-pool, in `_cpu/pool`."""

from __future__ import annotations

from typing import Any, Final

import jax
import jax.numpy as jnp

from lrnjax import _cpu
from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._ops.pool.op import Pool

SPLITS_BATCH: Final = True
_CONSTANTS = ("lrn.a", "lrn.beta", "lrn.k")
_LARGEST_WINDOW = 128  # the kernel adds LRN's window one by one, while `xla` doubles partial sums
_MOST_OVERLAP = 30  # likewise for pooling: each input looks at every window that holds it
_VECTOR_LANES = 8  # with fewer channels, some of the kernel's lanes are idle


def refusal(op: Pool, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if reason := _cpu.refusal(x, target):
        return reason
    if len(op.windows) > 2:
        return f"it pools over 1 or 2 axes, and this call over {len(op.windows)}"
    if op.axes[-1] != -1:
        return "the channel axis and the pooled axes must be the last axes of x"
    return None


def drawback(op: Pool, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    size = op.lrn.windows[0].size
    if size > _LARGEST_WINDOW:
        return f"it is slower for a window of {size} channels"
    channels = x.shape[op.channel_axis]
    if channels == 1:
        return "it is slower with only 1 channel"
    overlap = max(min(w.overlap, w.output_length(x.shape[w.axis])) for w in op.windows)
    if overlap > (_MOST_OVERLAP if channels >= _VECTOR_LANES else _MOST_OVERLAP // 2):
        return f"it is slower where {overlap} pooling windows overlap along an axis"
    return None


def forward(op: Pool, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    types = op.result_types(x)[: None if save else 1]
    y, *residuals = _call("pool_forward", [*types, None, None][:3], op, target, x)
    return y, tuple(r for r in residuals if r is not None)


def backward(
    op: Pool,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    winner, pooled = residuals if op.pool_first else (*residuals, None)
    # The kernel gives the gradients in one array: of all the constants or none, then of the bias.
    constants = () if wrt.isdisjoint(_CONSTANTS) else _CONSTANTS
    entry = "pool_backward_with_constants" if constants else "pool_backward"
    count = len(constants) + (x.shape[op.channel_axis] if "bias" in wrt else 0)
    grads_type = jax.ShapeDtypeStruct((count,), statistic_dtype(x.dtype)) if wrt else None
    dx, grads = _call(entry, [x, grads_type], op, target, x, g, winner, pooled)
    dop = {name: grads[i] for i, name in enumerate(constants) if name in wrt}
    if "bias" in wrt:
        dop["bias"] = grads[len(constants) :]
    return dop, dx


def _call(
    entry: str, types: list[Any], op: Pool, target: Target, x: jax.Array, *more: Any
) -> list[Any]:
    (window,) = op.lrn.windows
    return _cpu.call(
        entry,
        types,
        x,
        jnp.array(op.lrn.constants, statistic_dtype(x.dtype)),
        op.bias,
        *more,
        batch=_cpu.batch_of(op, target),
        windows=[(w.size, w.stride, w.before) for w in op.windows],
        reach=(window.before, window.after),
        channels_first=op.channel_axis != -1,
        relu=op.relu,
        pool_first=op.pool_first,
    )
