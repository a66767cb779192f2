"""LRN for inputs of any magnitude and for any padding: the fallback of `xla.py`.

It has the same formulas, a tap at a time, in `Wide` numbers. For a small window with the usual
constants, the forward pass takes a shortcut.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._core.op import Constant, Gradients, Residuals, Target
from lrnjax._math.elementwise import inverse_power, one_if_zero
from lrnjax._math.ranges import recomputed
from lrnjax._math.wide import Wide, exponent_of, power_of_two
from lrnjax._math.window_sum import WindowSum
from lrnjax._ops.lrn.op import LRN

_Tap = tuple[Any, ...]  # an index along each window

_LARGEST_SCALE = 2.0**120  # so that its inverse is a normal number
_SHRINK = 2.0**-72  # with the usual constants, the scale of `x * _SHRINK` cannot overflow float32
# The usual constants, as (least, most).
_USUAL_ALPHA = 1e-9, 1e4  # `a` times the taps
_USUAL_K = 1e-9, 1e9


def forward(op: LRN, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    W = WindowSum(op.stencil, target)
    if W.is_small and _has_usual_constants(op, x):
        return _from_two_scales(op, x)
    scale = _scale(op, _energy(op, x, unroll=W.branch_free))
    return scale.inverse_power(op.beta).times(x), (scale.times(1.0),)


def _has_usual_constants(op: LRN, x: jax.Array) -> bool:
    if op.parameters or x.dtype != jnp.float32:  # only weights come with other padding than zeros
        return False
    a, beta, k = map(float, op.constants)
    usual_alpha = _USUAL_ALPHA[0] <= a * op.taps <= _USUAL_ALPHA[1]
    return usual_alpha and 0 <= beta <= 1 and _USUAL_K[0] <= k <= _USUAL_K[1]


def _from_two_scales(op: LRN, x: jax.Array) -> tuple[jax.Array, Residuals]:
    """With the usual constants the scale can overflow, but not underflow.

    So it is enough to compute a second scale from `x * _SHRINK`, in half of the instructions.
    """
    neighbours = [shift(x) for shift in op.stencil.shifts()]
    scale = op.k + op.a * op.stencil.add(v * v for v in neighbours)
    shrunken = op.a * op.stencil.add(jnp.square(v * _SHRINK) for v in neighbours)  # k is negligible
    fits = scale < _LARGEST_SCALE
    scale = jnp.where(fits, scale, shrunken)
    # Undo the shrinking. Each factor is applied twice, since its square may not fit in float32.
    unit, half = (jnp.where(fits, 1.0, jnp.full_like(x, _SHRINK**p)) for p in (-1, op.beta))
    return x * inverse_power(scale, op.beta) * half * half, (scale * unit * unit,)


def backward(
    op: LRN,
    x: jax.Array,
    residuals: Residuals,
    g: jax.Array,
    *,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    """Each derivative is a `Wide`, and is multiplied by `g` last, so this is linear in `g`."""
    stencil, unroll = op.stencil, WindowSum(op.stencil, target).branch_free
    energy = _energy(op, x, unroll)
    scale = _scale(op, energy)
    power = scale.inverse_power(op.beta)
    y = Wide.of(x) * power
    dy_dscale = _wide(-op.beta, x) * y * scale.inverse_power(1.0)
    extended, add_up_copies = jax.vjp(stencil.extend, x)

    def add_shares(total: jax.Array, tap: _Tap) -> tuple[jax.Array, jax.Array]:
        neighbour, put_back = jax.vjp(lambda v: stencil.read(v, tap), extended)
        slope = dy_dscale * Wide.of(neighbour)
        weight = op.a if op.weights is None else op.weights[tap]
        (share,) = put_back((slope * Wide.of(jnp.asarray(weight, x.dtype), 1)).times(g))
        return total + share, jnp.sum((slope * Wide.of(neighbour)).times(g))

    shares, dweights = _scan_taps(op, add_shares, jnp.zeros_like(extended), unroll)
    slopes = {"a": dy_dscale * energy, "beta": y * Wide.of(-scale.log()), "k": dy_dscale}
    dop = {name: jnp.sum(slope.times(g)) for name, slope in slopes.items() if name in wrt}
    if "weights" in wrt:
        dop["weights"] = dweights.reshape(stencil.shape)
    return dop, power.times(g) + add_up_copies(shares)[0]


def _scale(op: LRN, energy: Wide) -> Wide:
    total = energy.mantissa
    total = jnp.where((op.a == 0) & jnp.isinf(total), 0.0, total)  # a = 0 turns the window off
    return _wide(op.k, total) + _wide(op.a, total) * Wide(total, energy.exponent)


def _energy(op: LRN, x: jax.Array, unroll: bool) -> Wide:
    """The weighted sum of squares. Each window is scaled so that its largest term is near 1."""
    stencil = op.stencil
    extended = stencil.extend(x)
    if op.weights is not None:
        heaviest = one_if_zero(jnp.max(op.weights))
        roots = jnp.sqrt(op.weights) / jnp.sqrt(heaviest)

    def term(tap: _Tap, factor: jax.Array | float) -> jax.Array:
        neighbour = stencil.read(extended, tap)
        if op.weights is None:
            return neighbour * factor
        # Scale up before a small weight could flush the term, but down only after it.
        return neighbour * (roots[tap] * jnp.maximum(factor, 1.0)) * jnp.minimum(factor, 1.0)

    def keep_largest(largest: jax.Array, tap: _Tap) -> tuple[jax.Array, None]:
        return jnp.maximum(largest, jnp.abs(term(tap, 1.0))), None

    exponent = exponent_of(_scan_taps(op, keep_largest, jnp.zeros_like(x), unroll)[0])
    factor = power_of_two(-exponent, x.dtype)

    def add_square(total: jax.Array, tap: _Tap) -> tuple[jax.Array, None]:
        return total + jnp.square(term(tap, factor)), None

    energy = Wide.of(_scan_taps(op, add_square, jnp.zeros_like(x), unroll)[0], 2 * exponent)
    return energy if op.weights is None else energy * Wide.of(heaviest)


def _scan_taps(
    op: LRN,
    step: Callable[[jax.Array, _Tap], tuple[jax.Array, Any]],
    start: jax.Array,
    unroll: bool,
) -> tuple[jax.Array, Any]:
    """`lax.scan` over the taps. Unrolled, XLA can fuse and partition their slices."""
    taps = list(itertools.product(*map(range, op.stencil.shape)))
    if not unroll:
        return lax.scan(recomputed(step), start, tuple(np.array(taps, np.int32).T))
    carry, results = start, []
    for tap in taps:
        carry, result = step(carry, tap)
        results.append(result)
    return carry, None if results[0] is None else jnp.stack(results)


def _wide(constant: Constant, like: jax.Array) -> Wide:
    return Wide.of(jnp.asarray(constant, like.dtype))
