"""Plain JAX. It runs anywhere, and XLA partitions it.

It is `conv` with a quicker window sum, from shifted slices. `banded` and `one_pass` are other forms
of the same, for many weights on a CPU and for a small window on an accelerator.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from lrnjax._core.chunks import CHUNK, chunk_length, map_chunks
from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._ops.lrn import banded, conv, one_pass, padding
from lrnjax._ops.lrn.formulas import gradients, scale_of, terms_in_range, times_power
from lrnjax._ops.lrn.op import LRN
from lrnjax._ops.lrn.shifts import shifts, weighted_sum, window_sum


def refusal(op: LRN, x: jax.ShapeDtypeStruct, target: Target) -> None:
    return None


def forward(op: LRN, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    if _takes_banded(op, x, target):
        return banded.forward(op, x, save=save, target=target)
    if _too_many_weights_for_slices(op):
        return conv.forward(op, x, save=save, target=target)
    if op.padding != "zeros":
        return padding.forward(forward, op, x, save, target)
    if one_pass.saves_traffic(op, target):
        scale = one_pass.scale_from(op, x)
    else:
        scale = scale_of(window_sum(x * x, op.weights, op.windows), op.a, op.k)
    return times_power(x, scale, op.beta), (scale,)


def backward(
    op: LRN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    if _takes_banded(op, x, target):
        return banded.backward(op, x, residuals, g, wrt=wrt, target=target)
    if _too_many_weights_for_slices(op):
        return conv.backward(op, x, residuals, g, wrt=wrt, target=target)
    if (length := chunk_length(op, x.shape, target)) and _gains_from_chunks(op, x):

        def step(x: jax.Array, g: jax.Array, *saved: jax.Array) -> tuple[Gradients, jax.Array]:
            return backward(op, x, saved, g, wrt=wrt, target=target)

        return map_chunks(step, op, length, x, g, *residuals)
    (scale,) = residuals or forward(op, x, save=True, target=target)[1]
    if op.padding != "zeros":
        return padding.backward(backward, op, x, scale, g, wrt, target)
    if one_pass.saves_traffic(op, target):
        return one_pass.backward(op, x, residuals, g, wrt)
    dop, dx = gradients(op, x, g, scale, wrt, window_sum)
    if "weights" in wrt:
        dop["weights"] = _weights_grad(op, x, g, scale)
    return dop, dx


def _weights_grad(op: LRN, x: jax.Array, g: jax.Array, scale: jax.Array) -> jax.Array:
    """Each tap's share of `dx`, times `x / 2`, summed over the array."""
    shares = [
        [x * v / factor for v in reversed(shifts(terms, op.mirrored_windows))]
        for terms, factor in terms_in_range(op, x, g, scale)
    ]
    sums = [jnp.sum(x * weighted_sum(parts)) for parts in zip(*shares, strict=True)]
    return jnp.stack(sums).reshape([w.size for w in op.windows]) / 2


def _takes_banded(op: LRN, x: jax.Array, target: Target) -> bool:
    """Slices exchange only a split axis's edges, so on several devices they stay where they can."""
    if target.partitioned and not _too_many_weights_for_slices(op):
        return False
    # The product's fixed work takes as long as 8 slices, and 16 multiplications as long as one.
    return op.taps > 8 + banded.cost(op, x, target) / 16


def _too_many_weights_for_slices(op: LRN) -> bool:
    """A slice for each of more than 7×7 weights takes too long to compile."""
    return op.weights is not None and op.taps > 49


def _gains_from_chunks(op: LRN, x: jax.Array) -> bool:
    """Weights need many temporaries. A box needs fewer, and gains only if an image fits a chunk."""
    small_box = len(op.windows) > 1 and math.prod(x.shape[op.axes[0] :]) <= CHUNK
    return op.weights is not None or small_box
