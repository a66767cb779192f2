"""`xla` for a small window on an accelerator, where each pass is a single fusion.

Every element repeats its neighbours' arithmetic, so that no temporary array goes through memory.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._ops.lrn.formulas import constant_grads, ratio_of, scale_of, times_power
from lrnjax._ops.lrn.op import LRN, Window
from lrnjax._ops.lrn.shifts import MOST_SHIFTS, shifts, weighted_sum


def saves_traffic(op: LRN, target: Target) -> bool:
    small = op.weights is not None or op.taps <= MOST_SHIFTS
    return small and target.platform in ("cuda", "rocm", "tpu")


def scale_from(op: LRN, x: jax.Array) -> jax.Array:
    squares = map(jnp.square, shifts(x, op.windows))
    return scale_of(weighted_sum(squares, op.weights), op.a, op.k)


def backward(
    op: LRN, x: jax.Array, residuals: Residuals, g: jax.Array, wrt: frozenset[str]
) -> tuple[Gradients, jax.Array]:
    # Each list has an entry for each tap: the neighbour whose window holds x at that tap.
    def neighbours(v: jax.Array) -> list[jax.Array]:
        return shifts(v, op.mirrored_windows)[::-1]

    scale = residuals[0] if residuals else scale_from(op, x)
    scales = neighbours(scale) if residuals or len(op.windows) > 1 else _neighbours_scales(op, x)
    directs = [times_power(v, s, op.beta) for v, s in zip(neighbours(g), scales, strict=True)]
    ratios = [ratio_of(v, s) for v, s in zip(neighbours(x), scales, strict=True)]
    slope = -2 * op.a * op.beta * x
    terms = [direct * (ratio * slope) for direct, ratio in zip(directs, ratios, strict=True)]
    dx = directs[_centre(op)] + weighted_sum(terms, op.weights)

    # Add in reverse order, or XLA would store the forward pass's sum to use it here.
    energy = weighted_sum(map(jnp.square, reversed(shifts(x, op.windows))))
    dop = constant_grads(op, x, g, scale, wrt, energy)
    if "weights" in wrt:
        sums = jnp.stack([jnp.sum(term * x) for term in terms])
        dop["weights"] = sums.reshape([w.size for w in op.windows]) / 2
    return dop, dx


def _neighbours_scales(op: LRN, x: jax.Array) -> list[jax.Array]:
    """Computed from `x`, since shifting a computed scale would store it."""
    (window,) = op.windows
    reach = window.size - 1
    squares = [jnp.square(v) for v in shifts(x, [Window(window.axis, reach, reach)])]
    energies = [weighted_sum(squares[i:][: window.size], op.weights) for i in range(window.size)]
    return [scale_of(energy, op.a, op.k) for energy in reversed(energies)]


def _centre(op: LRN) -> int:
    """The index of the centre tap."""
    return functools.reduce(lambda index, w: index * w.size + w.before, op.windows, 0)
