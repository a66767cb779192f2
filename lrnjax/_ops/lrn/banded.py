"""`xla` for many weights on a CPU: a matrix product along one axis, a convolution along the rest.

The matrix holds the weights in a band, and zeros elsewhere. Those zeros would spread a NaN or an
infinity beyond its window, so a call that meets one runs `conv` instead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lrnjax._core.mixing import mix_axis
from lrnjax._core.op import Gradients, Residuals, Target
from lrnjax._ops.lrn import conv, padding
from lrnjax._ops.lrn.formulas import (
    constant_grads,
    lift,
    lifted_terms,
    times_power,
    zero_if_infinite,
)
from lrnjax._ops.lrn.op import LRN


def cost(op: LRN, x: jax.Array | jax.ShapeDtypeStruct, target: Target) -> float:
    """In a matrix product's multiplications for each element. Infinite where it does not apply."""
    if op.weights is None or target.platform != "cpu" or len(op.windows) > 4:
        return math.inf
    if target.mapped or target.transposed:  # vmap would run both branches; a transpose has none
        return math.inf
    if any(map(jax.export.is_symbolic_dim, x.shape)) or x.size == 0:
        return math.inf
    window = _Band(op, x.shape).dense
    length = x.shape[window.axis]
    rows = x.size / length + 64  # building the matrix takes as long as multiplying 64 rows by it
    return rows * length**2 * (op.taps / window.size) / x.size


def forward(op: LRN, x: jax.Array, *, save: bool, target: Target) -> tuple[jax.Array, Residuals]:
    assert op.weights is not None
    band, squares = _Band(op, x.shape), x * x
    matrix = band.matrix(op.weights)  # outside the branch, so that both passes can share it
    # Unless it is flat, XLA may leave the scale transposed, which slows all that reads it. On
    # several devices, flattening could move it between them.
    shape = x.shape if target.partitioned else (x.size,)

    def by_product() -> jax.Array:
        return (op.k + band.correlate(squares, matrix)).reshape(shape)

    def by_convolution() -> jax.Array:
        _, (scale,) = conv.forward(op, x, save=True, target=target)
        return scale.reshape(shape)

    scale = lax.cond(jnp.isfinite(jnp.sum(squares)), by_product, by_convolution).reshape(x.shape)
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
    assert op.weights is not None
    (scale,) = residuals
    band, terms = _Band(op, x.shape), lifted_terms(op, x, g, scale)
    matrix, to_weights = jax.vjp(band.matrix, op.weights)

    def by_product() -> tuple[Gradients, jax.Array]:
        spread, dmatrix = band.correlation_grads(zero_if_infinite(x * x), matrix, terms)
        dop = constant_grads(op, x, g, scale, wrt, energy=None)
        if "weights" in wrt:
            dop["weights"] = to_weights(dmatrix)[0] / (2 * lift(x.dtype))
        return dop, times_power(g, scale, op.beta) + x * spread / lift(x.dtype)

    by_convolution = functools.partial(conv.backward, op, x, residuals, g, wrt=wrt, target=target)
    largest_sum = jnp.sum(jnp.abs(terms)) * jnp.sum(op.weights)
    return lax.cond(jnp.isfinite(largest_sum), by_product, by_convolution)


class _Band:
    """The window as a matrix along its `dense` axis, and a convolution along any `others`."""

    def __init__(self, op: LRN, shape: tuple[int, ...]) -> None:
        self.op, self.shape = op, shape
        # The window that covers most of its axis leaves the fewest zeros in the matrix.
        self.dense = max(reversed(op.windows), key=lambda w: w.size / shape[w.axis])
        self.others = [w for w in op.windows if w != self.dense]
        self.axes = [w.axis for w in (*self.others, self.dense)]
        self.last_axes = range(-len(self.axes), 0)
        # A convolution pads with zeros itself. Any other padding takes a copy.
        self.pads = [(w.before, w.after) if op.padding == "zeros" else (0, 0) for w in self.others]

    def correlate(self, v: jax.Array, matrix: jax.Array) -> jax.Array:
        if not self.others:
            return mix_axis(v, matrix, self.dense.axis, lax.Precision.HIGHEST)
        return self.restored(_convolve(self.padded_images(v), matrix, self.pads))

    def correlation_grads(
        self, v: jax.Array, matrix: jax.Array, g: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if not self.others:
            return jax.vjp(self.correlate, v, matrix)[1](g)
        images, to_v = jax.vjp(self.padded_images, v)
        dimages, dmatrix = _convolution_grads(images, matrix, self.pads, self.images(g))
        return to_v(dimages)[0], dmatrix

    def images(self, v: jax.Array) -> jax.Array:
        """As a convolution takes them: one batch axis, the other axes, and then the dense one."""
        v = jnp.moveaxis(v, self.axes, self.last_axes)
        return v.reshape(-1, *v.shape[-len(self.axes) :])

    def padded_images(self, v: jax.Array) -> jax.Array:
        mode = self.op.padding
        return self.images(v if mode == "zeros" else padding.extend(v, self.others, mode))

    def restored(self, images: jax.Array) -> jax.Array:
        batch = [n for axis, n in enumerate(self.shape, -len(self.shape)) if axis not in self.axes]
        return jnp.moveaxis(images.reshape(*batch, *images.shape[1:]), self.last_axes, self.axes)

    def matrix(self, weights: jax.Array) -> jax.Array:
        """Its entry `[..., j, i]` is the weight of input `j` in output `i`, padding included."""
        length, reach = self.shape[self.dense.axis], (self.dense.before, self.dense.after)
        outputs = np.arange(length)
        if self.op.padding == "zeros":
            padded = np.pad(outputs, reach, constant_values=length)  # out of bounds, so dropped
        else:
            padded = np.pad(outputs, reach, self.op.padding)
        inputs = np.lib.stride_tricks.sliding_window_view(padded, length)  # by tap and output
        taps = jnp.moveaxis(weights, self.op.windows.index(self.dense), -1)
        matrix = jnp.zeros((*taps.shape[:-1], length, length), taps.dtype)
        return matrix.at[..., inputs, outputs].add(taps[..., None], mode="drop")


def _convolve(images: jax.Array, kernel: jax.Array, pads: Sequence[tuple[int, int]]) -> jax.Array:
    space = "DHW"[-len(pads) :]
    return lax.conv_general_dilated(
        images,
        kernel,
        window_strides=[1] * len(pads),
        padding=pads,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        precision=lax.Precision.HIGHEST,
    )


def _convolution_grads(
    images: jax.Array, kernel: jax.Array, pads: Sequence[tuple[int, int]], g: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Written out, since inside a branch XLA runs the forms that JAX derives 100 times slower."""
    mirrored = [
        (n - 1 - low, n - 1 - high) for n, (low, high) in zip(kernel.shape, pads, strict=False)
    ]
    dimages = _convolve(g, jnp.flip(kernel, range(len(pads))).mT, mirrored)
    dkernel = _convolve(jnp.swapaxes(images, 0, -1), jnp.moveaxis(g, 0, -2), pads)
    return dimages, jnp.moveaxis(dkernel, 0, -2)
