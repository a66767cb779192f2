"""Padding other than zeros, for code that lacks it: extend the array, pad with zeros, and crop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._math.stencil import Stencil
from lrnjax._ops.lrn.op import LRN, Window


def _crop(v: jax.Array, windows: Sequence[Window]) -> jax.Array:
    for w in windows:
        v = lax.slice_in_dim(v, w.before, v.shape[w.axis] - w.after, axis=w.axis)
    return v


def forward(
    zero_padded: Callable[..., tuple[jax.Array, Residuals]],
    op: LRN,
    x: jax.Array,
    save: bool,
    target: Target,
) -> tuple[jax.Array, Residuals]:
    x = op.stencil.extend(x)
    y, residuals = zero_padded(
        dataclasses.replace(op, padding="zeros"), x, save=save, target=target
    )
    return _crop(y, op.windows), tuple(_crop(v, op.windows) for v in residuals)


def backward(
    zero_padded: Callable[..., tuple[Gradients, jax.Array]],
    op: LRN,
    x: jax.Array,
    scale: jax.Array,
    g: jax.Array,
    wrt: frozenset[str],
    target: Target,
) -> tuple[Gradients, jax.Array]:
    """The added elements get a cotangent of 0, so that they count only as neighbours."""
    # Widen first, so that the gradients of an element's copies are added before they are rounded.
    wide, g = x.astype(scale.dtype), g.astype(scale.dtype)
    reach = {w.axis: (w.before, w.after) for w in op.windows}
    widths = [reach.get(axis, (0, 0)) for axis in range(-x.ndim, 0)]
    with_copies = op.stencil.extend
    dop, dx = zero_padded(
        dataclasses.replace(op, padding="zeros"),
        with_copies(wide),
        (jnp.pad(scale, widths, constant_values=1),),  # a kernel would recompute a 0
        Stencil(op.windows).extend(g),
        wrt=wrt,
        target=target,
    )
    _, add_up_copies = jax.vjp(with_copies, _crop(dx, op.windows))
    return dop, add_up_copies(dx)[0].astype(x.dtype)
