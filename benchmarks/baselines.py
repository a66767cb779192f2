"""Each operator as users write it in JAX, with the gradient left to autodiff.

Each takes the public function's arguments. Where no one form is always the fastest, there are more.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Axis = int | tuple[int, ...]


def _axes(axis: Axis) -> tuple[int, ...]:
    return axis if isinstance(axis, tuple) else (axis,)


def _space(x: jax.Array, channel_axis: int) -> tuple[int, ...]:
    return tuple(a for a in range(1, x.ndim) if a != channel_axis)


def along(v: Any, x: jax.Array, axis: int) -> jax.Array:
    """A vector in the dtype of x, along its `axis`. It is cast last, so that its gradient is
    summed in float32."""
    v = v.reshape([-1 if a == axis else 1 for a in range(x.ndim)])
    return jnp.broadcast_to(v, x.shape).astype(x.dtype)


def _pad(v: jax.Array, axes: Sequence[int], window: Sequence[int], padding: str) -> jax.Array:
    widths = [(0, 0)] * v.ndim
    for axis, n in zip(axes, window, strict=True):
        widths[axis] = (n - 1) // 2, n // 2
    return jnp.pad(v, widths, "constant" if padding == "zeros" else padding)


def _shifts(
    v: jax.Array, axes: Sequence[int], window: Sequence[int], padding: str
) -> Iterator[tuple[tuple[int, ...], jax.Array]]:
    """Each index in a centred window, and `v` shifted by it."""
    padded = _pad(v, axes, window, padding)
    for tap in np.ndindex(*window):
        index = [slice(None)] * v.ndim
        for axis, start in zip(axes, tap, strict=True):
            index[axis] = slice(start, start + v.shape[axis])
        yield tap, padded[tuple(index)]


def _convolve(v: jax.Array, kernel: jax.Array, channel_axis: int, padding: str) -> jax.Array:
    """With a kernel of shape (*window, in, out), which is depthwise if `in` is 1."""
    space, rank = _space(v, channel_axis), kernel.ndim
    if padding != "zeros":
        v = _pad(v, space, kernel.shape[:-2], padding)
    image = (0, channel_axis, *space)
    return lax.conv_general_dilated(
        v,
        kernel,
        window_strides=[1] * len(space),
        padding="SAME" if padding == "zeros" else "VALID",
        dimension_numbers=lax.ConvDimensionNumbers(
            image, (rank - 1, rank - 2, *range(rank - 2)), image
        ),
        feature_group_count=v.shape[channel_axis] // kernel.shape[-2],
    )


def _mix(v: jax.Array, matrix: jax.Array, axis: int) -> jax.Array:
    """The product with a matrix of shape (in, out), along `axis`."""
    return jnp.moveaxis(jnp.moveaxis(v, axis, -1) @ matrix, -1, axis)


def _power(v: jax.Array, exponent: Any) -> jax.Array:
    """With the usual exponents written out."""
    if not isinstance(exponent, float):
        return v ** exponent.astype(v.dtype)
    usual = {
        2.0: jnp.square,
        1.0: jnp.positive,
        0.5: lax.sqrt,
        -0.5: lax.rsqrt,
        -1.0: jnp.reciprocal,
    }
    return usual[exponent](v) if exponent in usual else v**exponent


def lrn(x: jax.Array, size: int, *, alpha: Any, beta: Any, k: Any, axis: Axis) -> jax.Array:
    """From `reduce_window` and `**`."""
    window = [size if a in _axes(axis) else 1 for a in range(x.ndim)]
    total = lax.reduce_window(x * x, 0.0, lax.add, window, [1] * x.ndim, "SAME")
    return x / (k + alpha / math.prod(window) * total) ** beta


def pool_padding(length: int, window: int, stride: int, ceil_mode: bool) -> int:
    """What `ceil_mode` adds at the end of an axis."""
    return -(length - window) % stride if ceil_mode else 0


def lrn_pool(
    x: jax.Array,
    *,
    norm: Callable[..., jax.Array] = lrn,
    bias: jax.Array | None = None,
    relu: bool,
    window_shape: tuple[int, ...],
    strides: tuple[int, ...],
    padding: str = "VALID",
    ceil_mode: bool,
    pool_first: bool,
    axis: int,
    **constants: Any,
) -> jax.Array:
    """Bias, ReLU, `norm` and the `reduce_window` that Flax's `max_pool` calls."""
    window, steps, ends = [1] * x.ndim, [1] * x.ndim, [(0, 0)] * x.ndim
    for a, n, step in zip(_space(x, axis), window_shape, strides, strict=True):
        window[a] = n
        steps[a] = step
        ends[a] = (0, pool_padding(x.shape[a], n, step, ceil_mode))

    def pool(v: jax.Array) -> jax.Array:
        return lax.reduce_window(
            v, -jnp.inf, lax.max, window, steps, ends if padding == "VALID" else padding
        )

    if bias is not None:
        x = x + along(bias, x, axis)
    if relu:
        x = jax.nn.relu(x)
    if pool_first:
        return norm(pool(x), axis=axis, **constants)
    return pool(norm(x, axis=axis, **constants))


def divisive(
    x: jax.Array, weights: Any, *, beta: float, axis: Axis, padding: str = "zeros"
) -> jax.Array:
    """A weighted sum of shifted slices, which is faster than a convolution with one feature."""
    weights = weights.astype(x.dtype)
    shifts = _shifts(x * x, _axes(axis), weights.shape, padding)
    return x * _power(1 + sum(weights[tap] * squares for tap, squares in shifts), -beta)


@jax.ensure_compile_time_eval()  # so that fixed weights give a constant
def _banded(weights: Any, length: int, padding: str) -> jax.Array:
    """The matrix of shape (in, out) for a window along an axis of this length."""
    size = len(weights)
    mode = "constant" if padding == "zeros" else padding
    inputs = np.pad(np.arange(1, length + 1), ((size - 1) // 2, size // 2), mode) - 1
    outputs = np.arange(length)[:, None]
    taps = jnp.broadcast_to(weights, (length, size))
    # The zero padding has the index -1, which is a last row that is cut off.
    matrix = jnp.zeros((length + 1, length), weights.dtype)
    return matrix.at[inputs[outputs + np.arange(size)], outputs].add(taps)[:-1]


def divisive_by_banded_product(
    x: jax.Array, weights: Any, *, beta: float, axis: int, padding: str = "zeros"
) -> jax.Array:
    matrix = _banded(weights, x.shape[axis], padding).astype(x.dtype)
    return x * _power(1 + _mix(x * x, matrix, axis), -beta)


def divisive_by_convolution(
    x: jax.Array, weights: Any, *, beta: float, axis: tuple[int, ...], padding: str = "zeros"
) -> jax.Array:
    """For a window over space and then the channels: one dense convolution that mixes them."""
    kernel = jax.vmap(_banded, (0, None, None))(
        weights.reshape(-1, weights.shape[-1]), x.shape[axis[-1]], padding
    )
    kernel = kernel.reshape(*weights.shape[:-1], *kernel.shape[1:]).astype(x.dtype)
    return x * _power(1 + _convolve(x * x, kernel, axis[-1], padding), -beta)


def l2(x: jax.Array, *, axis: Axis) -> jax.Array:
    return x / jnp.maximum(jnp.linalg.vector_norm(x, axis=axis, keepdims=True), 1e-12)


def grn(
    x: jax.Array, gamma: jax.Array, beta: jax.Array, *, axis: int, spatial_axes: Axis | None = None
) -> jax.Array:
    response = jnp.sqrt(jnp.sum(x * x, spatial_axes or _space(x, axis), keepdims=True))
    relative = response / (response.mean(axis, keepdims=True) + 1e-6)
    return along(gamma, x, axis) * (x * relative) + along(beta, x, axis) + x


def gdn(
    x: jax.Array,
    gamma: jax.Array,
    beta: jax.Array,
    *,
    axis: int,
    inverse: bool = False,
    alpha: Any = 2.0,
    epsilon: Any = 0.5,
    padding: str = "zeros",
    convolve: Callable[..., jax.Array] = _convolve,
) -> jax.Array:
    """A matrix product, or with a window a convolution."""
    gamma = gamma.astype(x.dtype)
    powers = x * x if isinstance(alpha, float) and alpha == 2 else _power(abs(x), alpha)
    total = _mix(powers, gamma, axis) if gamma.ndim == 2 else convolve(powers, gamma, axis, padding)
    return x * _power(total + along(beta, x, axis), epsilon if inverse else -epsilon)


def gdn_by_slices(x: jax.Array, gamma: jax.Array, beta: jax.Array, **options: Any) -> jax.Array:
    """With a window, as a sum over shifted slices."""

    def convolve(v: jax.Array, kernel: jax.Array, axis: int, padding: str) -> jax.Array:
        shifts = _shifts(v, _space(v, axis), kernel.shape[:-2], padding)
        if kernel.shape[-2] == 1:
            return sum(along(kernel[tap], v, axis) * shifted for tap, shifted in shifts)
        return sum(_mix(shifted, kernel[tap], axis) for tap, shifted in shifts)

    return gdn(x, gamma, beta, convolve=convolve, **options)


def _blur_by_slices(v: jax.Array, weights: np.ndarray, axis: int, padding: str) -> jax.Array:
    shifts = _shifts(v, [axis], weights.shape, padding)
    return sum(float(weights[tap]) * shifted for tap, shifted in shifts)


def blur_by_banded_product(v: jax.Array, weights: np.ndarray, axis: int, padding: str) -> jax.Array:
    return _mix(v, _banded(weights, v.shape[axis], padding).astype(v.dtype), axis)


def blur_by_reduce_window(v: jax.Array, weights: np.ndarray, axis: int, padding: str) -> jax.Array:
    """For equal weights only."""
    window = [len(weights) if a == axis else 1 for a in range(v.ndim)]
    padded = _pad(v, [axis], weights.shape, padding)
    return lax.reduce_window(padded, 0.0, lax.add, window, [1] * v.ndim, "VALID") / len(weights)


def lcn(
    x: jax.Array,
    size: int,
    *,
    sigma: float | None = None,
    axis: tuple[int, ...],
    channel_axis: int | None = None,
    variance: str = "window",
    k: float = 0.0,
    padding: str = "ignore",
    blur: Callable[..., jax.Array] = _blur_by_slices,
) -> jax.Array:
    """From `mean(x²) - mean²`, blurring along one axis at a time."""
    offsets = np.arange(size) - (size - 1) / 2
    weights = np.exp(-0.5 * (offsets / sigma) ** 2) if sigma else np.ones(size)
    weights = np.float32(weights / weights.sum())

    def mean(v: jax.Array) -> jax.Array:
        if channel_axis is not None:
            v = v.mean(channel_axis, keepdims=True)
        for a in axis:
            if padding == "ignore":
                inside = _blur_by_slices(jnp.ones(x.shape[a]), weights, 0, "zeros")
                v = blur(v, weights, a, "zeros") * along(1 / inside, v, a)
            else:
                v = blur(v, weights, a, padding)
        return v

    centre = mean(x)
    spread = mean(x * x) - centre**2 if variance == "window" else mean((x - centre) ** 2)
    return (x - centre) / jnp.maximum(jnp.sqrt(jnp.maximum(spread, 1e-12)) + k, 1e-4)
