"""The back end for NVIDIA GPUs: which calls `pallas_kernel` takes, and with which tile."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._gpu import devices
from lrnjax._gpu.tiles import LANES, round_up, view
from lrnjax._ops.l2.op import L2

_PREFERRED_VALUES = 32  # of each operand, in one thread's registers
_MAX_VALUES = 64
_MAX_CHANNELS = _MAX_VALUES * LANES


@dataclasses.dataclass(frozen=True)
class L2Tile:
    """A thread block holds every channel of `pixels` pixels, and `threads` threads share each.

    A thread reads `vector` adjacent elements at a time.
    """

    pixels: int
    threads: int
    vector: int


def refusal(op: L2, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if reason := devices.refusal(x, target):
        return reason
    if not op.axes:
        return "it needs a norm over at least one axis"
    if op.axes[-1] - op.axes[0] >= len(op.axes):
        return f"it needs adjacent axes, and these are {tuple(a % x.ndim for a in op.axes)}"
    outer, channels, inner = view(x.shape, op.axes)
    if channels > _MAX_CHANNELS:
        return f"it needs a norm over at most {_MAX_CHANNELS} elements, and this has {channels}"
    if outer * round_up(channels, candidates(op, x)[0].threads) * inner >= 2**31:
        return f"it indexes in 32 bits, and x has {x.size} elements"
    return None


def drawback(op: L2, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    _, channels, _ = view(x.shape, op.axes)
    padded = round_up(channels, candidates(op, x)[0].threads)
    return devices.drawback(x, target, channels=channels, padded=padded) or devices.NOT_TIMED


def forward(
    op: L2,
    x: jax.Array,
    *,
    save: bool,
    target: Target,
    tile: L2Tile | None = None,
    interpret: Any = None,
) -> tuple[jax.Array, Residuals]:
    y, *norm = _call(op, [x], save, tile, interpret)
    return y, tuple(v.reshape(op.result_types(x)[1].shape) for v in norm)


def backward(
    op: L2,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
    tile: L2Tile | None = None,
    interpret: Any = None,
) -> tuple[Gradients, jax.Array]:
    """Computes the norm again from `x`, which it has to read anyway."""
    return {}, _call(op, [x, g], False, tile, interpret)[0]


def candidates(op: L2, x: Any) -> list[L2Tile]:
    """The tiles that suit a call. The first is the one to use."""
    outer, channels, inner = view(x.shape, op.axes)
    pixels, itemsize = outer if inner == 1 else inner, x.dtype.itemsize
    powers = [2**n for n in range(10)]

    def values(tile: L2Tile) -> int:
        return round_up(channels, tile.threads) * tile.pixels // LANES

    def is_valid(tile: L2Tile) -> bool:
        side_by_side = LANES // tile.threads
        if inner == 1:
            aligned = round_up(channels, tile.threads) % (tile.threads * tile.vector) == 0
        else:  # Mosaic GPU sums vectors of at most 4 across warps
            aligned = inner % tile.vector == 0 and tile.vector <= 4
            side_by_side *= tile.vector
        return aligned and side_by_side <= tile.pixels <= pixels and values(tile) <= _MAX_VALUES

    def cost(tile: L2Tile) -> tuple[int, ...]:
        contiguous = tile.vector * (tile.threads if inner == 1 else LANES // tile.threads)
        return (
            round_up(channels, tile.threads),  # padding takes a copy
            -min(contiguous * itemsize, 64),  # the bytes that adjacent threads read together
            max(values(tile), _PREFERRED_VALUES),
            -tile.vector,
            -values(tile),
            tile.threads,
        )

    vectors = [n for n in powers if n * itemsize <= 16]
    tiles = itertools.starmap(L2Tile, itertools.product(powers, powers[:8], vectors))
    best, *others = sorted(filter(is_valid, tiles), key=cost)
    return [best, *(tile for tile in others[:7] if cost(tile)[0] == cost(best)[0])]


def _call(
    op: L2, operands: Sequence[jax.Array], save: bool, tile: L2Tile | None, interpret: Any
) -> Sequence[jax.Array]:
    from lrnjax._ops.l2 import pallas_kernel

    x = operands[0]
    tile = tile or candidates(op, x)[0]
    shape = view(x.shape, op.axes)
    padding = [(0, 0, 0), (0, -shape[1] % tile.threads, 0), (0, 0, 0)]
    operands = [lax.pad(v.reshape(shape), np.zeros((), v.dtype), padding) for v in operands]
    result, *norm = pallas_kernel.call(op, operands, tile, save=save, interpret=interpret)
    return [result.reshape(operands[0].shape)[:, : shape[1]].reshape(x.shape), *norm]
