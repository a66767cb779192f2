"""The CPU kernels of the fused LRN-pool, in `_cpu/pool`."""

from __future__ import annotations

from typing import Any, Final

import jax
import jax.numpy as jnp

from lrnjax import _cpu
from lrnjax._core.numerics import statistic_dtype
from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._ops.pool.op import Pool

SPLITS_BATCH: Final = True
_LARGEST_WINDOW = 128  # the kernel adds LRN's window one by one, while `xla` doubles partial sums


def refusal(op: Pool, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if reason := _cpu.refusal(x, target):
        return reason
    if len(op.windows) > 2:
        return f"it pools over 1 or 2 axes, and this call over {len(op.windows)}"
    if op.axes[-1] != -1:
        return "the channel axis and the pooled axes must be the last axes of x"
    if target.wrt - {"bias"}:
        return "it has no gradient for alpha, beta or k"
    return None


def drawback(op: Pool, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    size = op.lrn.windows[0].size
    return f"it is slower for a window of {size} channels" if size > _LARGEST_WINDOW else None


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
    dx, dbias = _call(
        "pool_backward", [x, op.bias if wrt else None], op, target, x, g, winner, pooled
    )
    return {"bias": dbias} if wrt else {}, dx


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
