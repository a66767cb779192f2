"""LRN on NVIDIA GPUs. Values go from memory to registers and back, with no shared memory.

With the channels last, adjacent threads take adjacent runs of channels, as `_gpu.runs` describes.
Otherwise they take adjacent pixels. Each then loads a longer run, one channel at a time, together
with the channels that its windows reach. Other threads load those too, so the cache serves them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._gpu import devices, mosaic, threads
from lrnjax._gpu.formula import Extend, Formula
from lrnjax._gpu.runs import Run, Runs
from lrnjax._gpu.threads import WARP
from lrnjax._ops.lrn.op import LRN

_LARGEST_WINDOW = 32  # a thread keeps its windows in registers
_RUN = 4  # a thread's channels, with the channels last: their scale is one 16-byte access
_LONG_RUN = 16  # the most channels of a thread, with the channels first
_BYTES_IN_FLIGHT = 32  # a thread loads at least this much before it computes


class _Pass(NamedTuple):
    """A kernel's arithmetic: `compute(runs, extend)` gives a run of each result."""

    name: str
    compute: Callable[[Sequence[Run], Extend], Sequence[Run]]
    reaches: Sequence[tuple[int, int]]  # how far it reads each operand, before and after its run
    flops: int  # for each element, roughly


def refusal(op: LRN, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if reason := devices.refusal(x, target):
        return reason
    if op.weights is not None:
        return "it has no weighted windows"
    if len(op.windows) != 1:
        return f"it needs a window along one axis, and this one has {len(op.windows)}"
    if op.parameters:
        return devices.STATIC_CONSTANTS
    if op.taps > _LARGEST_WINDOW:
        return f"it needs a size of at most {_LARGEST_WINDOW}, and this is {op.taps}"
    _, channels, inner = devices.view(x.shape, op.axes)
    runs = x.size // math.gcd(channels, _RUN) if inner == 1 else 0
    return devices.size_refusal(2 * runs, x)  # up to half of the threads are spare


def drawback(op: LRN, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    _, channels, inner = devices.view(x.shape, op.axes)
    if inner == 1 and channels % _RUN:
        return f"its loads are narrow unless the channels are a multiple of {_RUN}"
    if 1 < inner < WARP:
        return f"its loads are scattered with only {inner} elements after the window's axis"
    if not _formula(op).suits_float32:
        return devices.EXTREME_CONSTANTS
    return devices.drawback(x)


def probe(op: LRN, x: jax.ShapeDtypeStruct) -> tuple[LRN, jax.ShapeDtypeStruct]:
    last = devices.view(x.shape, op.axes)[2] == 1
    window = dataclasses.replace(op.windows[0], axis=-1 if last else -2, before=1, after=2)
    return LRN((window,), 0.5, 0.75, 1.0), devices.probe_input(x, last)


def forward(op: LRN, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    formula, types = _formula(op), op.result_types(x)[: 1 + save]

    def compute(runs: Sequence[Run], extend: Extend) -> Sequence[Run]:
        return formula.forward(runs[0], extend)[: len(types)]

    step = _Pass("lrn_forward", compute, [(formula.before, formula.after)], op.taps + 4)
    y, *scale = _launch(step, op, [x], types)
    return y, tuple(scale)


def backward(
    op: LRN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    formula = _formula(op)

    def compute(runs: Sequence[Run], extend: Extend) -> Sequence[Run]:
        return [formula.backward(runs[0], runs[1], runs[2] if residuals else None, extend)]

    # Recomputing the scales of the mirrored window reads x up to `taps - 1` channels each way.
    mirrored, both = (formula.after, formula.before), (op.taps - 1, op.taps - 1)
    reaches = [both, mirrored, mirrored][: 2 + len(residuals)]
    step = _Pass("lrn_backward", compute, reaches, 2 * op.taps + 10)
    return {}, _launch(step, op, [x, g, *residuals], op.result_types(x)[:1])[0]


def _formula(op: LRN) -> Formula:
    (window,) = op.windows
    return Formula(window.before, window.after, *map(float, op.constants))


def _launch(
    step: _Pass, op: LRN, operands: Sequence[jax.Array], results: Sequence[jax.ShapeDtypeStruct]
) -> list[jax.Array]:
    outer, channels, inner = shape = devices.view(operands[0].shape, op.axes)
    runs = Runs(outer, channels, math.gcd(channels, _RUN), reach=max(step.reaches[0]))
    # Short runs with wide windows would leave most lanes idle, so they take the other kernel.
    if inner == 1 and runs.per_warp >= WARP // 2:
        loaded = _RUN * sum(v.dtype.itemsize for v in operands)
        body, count = _channels_last(step, runs, repeats=-(-_BYTES_IN_FLIGHT // loaded))
        name = f"{step.name}_channels_last"
    else:
        body, count = _channels_first(step, *shape)
        name = f"{step.name}_channels_first"
    flops = step.flops * operands[0].size
    return mosaic.launch(body, operands, results, name=name, threads=count, flops=flops)


def _channels_last(step: _Pass, runs: Runs, repeats: int) -> tuple[Callable[..., None], int]:
    """The kernel, and its thread count. Each warp does the work of `repeats` warps."""

    def body(thread: jax.Array, operands: Sequence[Any], results: Sequence[Any]) -> None:
        warp, index = threads.unravel(thread, [WARP])
        lanes = [runs.lane(warp * repeats + repeat, index) for repeat in range(repeats)]
        loaded = [[lane.load(ref, lane.pixel) for ref in operands] for lane in lanes]
        for lane, values in zip(lanes, loaded, strict=True):
            for ref, run in zip(results, step.compute(values, lane.extend), strict=True):
                lane.store(ref, lane.pixel, run)

    return body, -(-runs.warps // repeats) * WARP


def _channels_first(
    step: _Pass, outer: int, channels: int, inner: int
) -> tuple[Callable[..., None], int]:
    """The kernel, and its number of threads."""
    groups = -(-channels // _LONG_RUN)
    length = -(-channels // groups)
    shortest = channels - (groups - 1) * length
    count = outer * groups * inner

    def body(thread: jax.Array, operands: Sequence[Any], results: Sequence[Any]) -> None:
        image, group, pixel = threads.unravel(threads.clamp(thread, count), [groups, inner])
        first = group * length
        start = (image * channels + first) * inner + pixel

        def exists(channel: int) -> jax.Array:
            return first >= -channel if channel < 0 else first < channels - channel

        def load(ref: Any, channel: int, fill: float) -> jax.Array:
            if 0 <= channel < shortest:
                return threads.load(ref, start, offset=channel * inner)[0]
            if abs(channel) >= channels:
                return jnp.float32(fill)
            (v,) = threads.load(ref, jnp.where(exists(channel), start + channel * inner, start))
            return jnp.where(exists(channel), v, fill)

        fills = 0.0, 0.0, 1.0  # of x, the cotangent and the scale
        loaded = [
            {c: load(ref, c, fill) for c in range(-before, length + after)}
            for ref, (before, after), fill in zip(operands, step.reaches, fills, strict=False)
        ]
        for ref, run in zip(results, step.compute(loaded, lambda run, *_: run), strict=True):
            for c, v in run.items():
                where = thread < count if c < shortest else (thread < count) & exists(c)
                threads.store(ref, start, [v], where, offset=c * inner)

    return body, count
