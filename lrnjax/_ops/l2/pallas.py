"""L2 normalization on NVIDIA GPUs: one kernel for both layouts, forward and backward.

A few threads share each pixel, and hold all of its channels in their registers. They combine their
sums by shuffles within a warp, and through shared memory across warps. The pixel is first scaled by
the power of two that brings its largest value near 1, so that no square leaves float32's range.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._gpu import devices, mosaic, threads
from lrnjax._gpu.mosaic import BLOCK
from lrnjax._gpu.threads import WARP, WIDEST_ACCESS
from lrnjax._ops.l2.op import L2

_USUAL_VALUES, _MOST_VALUES = 32, 64  # of each operand, in one thread's registers
_MOST_CHANNELS = _MOST_VALUES * BLOCK
_SECTOR = 32  # the fewest bytes that a GPU reads from its memory
_REDUCTIONS = 3  # the largest value, the sum of squares, and the sum of g * y
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127  # of float32

Reduce = Callable[[Callable[..., jax.Array], Iterable[jax.Array]], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Sharing:
    """`sharers` threads share a pixel. In each turn, each loads `vector` of its channels."""

    channels: int
    inner: int
    vector: int
    sharers: int

    @property
    def spacing(self) -> int:
        """The distance between a pixel's threads, so that adjacent threads read adjacent memory."""
        return 1 if self.inner == 1 else BLOCK // self.sharers

    @property
    def starts(self) -> range:
        """The channel at which each turn starts."""
        return range(0, self.channels, self.sharers * self.vector)

    @property
    def adjacent(self) -> int:
        """How many contiguous elements adjacent threads load together."""
        if self.inner > 1:
            return min(self.spacing, self.inner)
        return self.sharers * self.vector if len(self.starts) > 1 else WARP


def refusal(op: L2, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    if reason := devices.refusal(x, target):
        return reason
    if not op.axes:
        return "it needs a norm over at least one axis"
    if op.axes[-1] - op.axes[0] >= len(op.axes):
        return f"it needs adjacent axes, and these are {tuple(a % x.ndim for a in op.axes)}"
    outer, channels, inner = devices.view(x.shape, op.axes)
    if channels > _MOST_CHANNELS:
        return f"it needs a norm over at most {_MOST_CHANNELS} elements, and this has {channels}"
    return devices.size_refusal(outer * inner * _sharing(op, x).sharers, x)


def drawback(op: L2, x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    sharing = _sharing(op, x)
    if (adjacent := sharing.adjacent * x.dtype.itemsize) < _SECTOR:
        return f"its threads would load only {adjacent} adjacent bytes"
    if sharing.channels * x.dtype.itemsize < _SECTOR:
        return f"a norm over {sharing.channels} elements is too little work for a thread"
    return devices.drawback(x)


def probe(op: L2, x: jax.ShapeDtypeStruct) -> tuple[L2, jax.ShapeDtypeStruct]:
    last = devices.view(x.shape, op.axes)[2] == 1
    return L2((-1 if last else -2,), 1e-3, 1e3), devices.probe_input(x, last)


def forward(op: L2, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    y, *norm = _launch("l2_forward", op, [x], op.result_types(x)[: 1 + save])
    return y, tuple(norm)


def backward(
    op: L2,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    """Computes the norm again from `x`, which it has to read anyway."""
    return {}, _launch("l2_backward", op, [x, g], op.result_types(x)[:1])[0]


def _sharing(op: L2, x: Any) -> _Sharing:
    _, channels, inner = devices.view(x.shape, op.axes)
    vector = math.gcd(channels, WIDEST_ACCESS // x.dtype.itemsize) if inner == 1 else 1

    def cost(sharing: _Sharing) -> tuple[int, ...]:
        """First fit in the registers, then load adjacent bytes, then use few registers."""
        values = len(sharing.starts) * vector
        return (
            max(values, _MOST_VALUES),
            -min(sharing.adjacent * x.dtype.itemsize, 2 * _SECTOR),
            max(values, _USUAL_VALUES),
        )

    choices = (_Sharing(channels, inner, vector, 2**n) for n in range(BLOCK.bit_length()))
    return min(choices, key=cost)


def _launch(
    name: str, op: L2, operands: Sequence[jax.Array], results: Sequence[jax.ShapeDtypeStruct]
) -> list[jax.Array]:
    x = operands[0]
    sharing = _sharing(op, x)
    channels, inner, vector, sharers = dataclasses.astuple(sharing)
    pixels, spacing = x.size // channels, sharing.spacing

    def body(thread: jax.Array, sources: Any, destinations: Any, shared: Any = None) -> None:
        group, sharer, beside = threads.unravel(thread, [sharers, spacing])
        wanted = group * spacing + beside
        pixel = threads.clamp(wanted, pixels)
        image, position = threads.unravel(pixel, [inner])
        origin = image * (channels * inner) + position
        start = origin + sharer * (vector * inner)

        def exists(first: int) -> jax.Array:
            return sharer * vector < channels - first

        def load(ref: Any, first: int) -> list[jax.Array]:
            if first + sharers * vector <= channels:
                return threads.load(ref, start, vector, offset=first * inner)
            index = jnp.where(exists(first), start + first * inner, origin)
            return [jnp.where(exists(first), v, 0.0) for v in threads.load(ref, index, vector)]

        values = [[v for first in sharing.starts for v in load(ref, first)] for ref in sources]
        result, norm = _normalize(op, _reducer(sharing, thread, shared), *values)
        for turn, first in enumerate(sharing.starts):
            part, where = result[turn * vector :][:vector], (wanted < pixels) & exists(first)
            threads.store(destinations[0], start, part, where, offset=first * inner)
        if len(destinations) > 1:
            threads.store(destinations[1], pixel, [norm], (wanted < pixels) & (sharer == 0))

    return mosaic.launch(
        body,
        operands,
        results,
        name=name,
        threads=-(-pixels // spacing) * spacing * sharers,
        flops=5 * len(operands) * x.size,
        shared_floats=_REDUCTIONS * BLOCK if sharers > 1 and sharers * spacing > WARP else 0,
    )


def _reducer(sharing: _Sharing, thread: jax.Array, shared: Any) -> Reduce:
    """`reduce(combine, values)`, over the values of all the threads that share a pixel."""
    distances = [sharing.spacing << n for n in range(sharing.sharers.bit_length() - 1)]
    other_warps = [d for d in distances if d >= WARP]
    partners = [sum(choice) for choice in itertools.product(*((0, d) for d in other_warps))]
    offsets = itertools.count(step=BLOCK)  # reusing a slot would take another barrier

    def reduce(combine: Callable[..., jax.Array], values: Iterable[jax.Array]) -> jax.Array:
        v = functools.reduce(combine, values)
        for distance in distances:
            if distance < WARP:
                v = combine(v, threads.shuffle(v, "bfly", distance))
        if not other_warps:
            return v
        offset, own = next(offsets), thread & (BLOCK - 1)
        threads.store(shared, own, [v], jnp.array(True), offset=offset)
        threads.barrier()
        first = own & ~sum(other_warps)
        parts = (threads.load(shared, first, offset=offset + p)[0] for p in partners)
        return functools.reduce(combine, parts)

    return reduce


def _normalize(
    op: L2, reduce: Reduce, x: Sequence[jax.Array], g: Sequence[jax.Array] | None = None
) -> tuple[list[jax.Array], jax.Array]:
    """Returns `(y, norm)`, or `(dx, norm)` if the cotangent `g` is given."""
    peak = reduce(jnp.maximum, map(abs, x))
    # From the bits of `peak`: the power of two below it, and the inverse, both normal numbers.
    bits = lax.bitcast_convert_type(peak, np.int32)
    exponent = jnp.clip(bits >> _MANTISSA_BITS, 1, 2 * _EXPONENT_BIAS - 1)
    unit, factor = (
        lax.bitcast_convert_type(e << _MANTISSA_BITS, np.float32)
        for e in (exponent, 2 * _EXPONENT_BIAS - exponent)
    )
    scaled = [v * factor for v in x]
    scaled_norm = threads.approximate("sqrt", reduce(operator.add, (v * v for v in scaled)))
    norm = scaled_norm * unit

    clamped = norm < op.epsilon
    inverse = jnp.where(clamped, unit, 1.0) / jnp.where(clamped, op.epsilon, scaled_norm)
    inverse = jnp.where(peak == 0, 0.0, inverse)
    y = [v * inverse for v in scaled]
    if g is None:
        return y, norm
    along = jnp.where(clamped, 0.0, reduce(operator.add, map(operator.mul, g, y)))
    # The slope is `inverse * factor`, applied in turn since that product may be subnormal.
    inverse = jnp.where(clamped, 1 / (op.epsilon or 1), inverse)
    inverse = jnp.where(peak == 0, op.slope_at_zero, inverse)
    factor = jnp.where(clamped | (peak == 0), 1.0, factor)
    return [(a - b * along) * inverse * factor for a, b in zip(g, y, strict=True)], norm
