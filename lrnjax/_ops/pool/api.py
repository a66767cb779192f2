"""Bias, ReLU, LRN and max pooling in one call."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from lrnjax._core import autodiff, checks
from lrnjax._core.checks import ArrayLike, Ints
from lrnjax._core.dtypes import statistic_dtype
from lrnjax._core.op import Backends, Implementation
from lrnjax._ops.lrn.api import BACKENDS as LRN_BACKENDS
from lrnjax._ops.lrn.api import Reduction, make_lrn_op
from lrnjax._ops.pool import native, pallas
from lrnjax._ops.pool.op import Pool, PoolWindow
from lrnjax._ops.pool.xla import AroundLRN

BACKENDS = Backends(
    native=native,
    pallas=pallas,
    xla=AroundLRN(LRN_BACKENDS["xla"]),
    conv=AroundLRN(LRN_BACKENDS["conv"]),
)

PoolPadding = str | int | Sequence[int | Sequence[int]]


def local_response_norm_pool(
    x: ArrayLike,
    size: Ints = 5,
    *,
    bias: ArrayLike | None = None,
    relu: bool = False,
    window_shape: Ints = (3, 3),
    strides: Ints | None = 2,
    padding: PoolPadding = "VALID",
    ceil_mode: bool = False,
    pool_first: bool = False,
    alpha: ArrayLike = 1e-4,
    beta: ArrayLike = 0.75,
    k: ArrayLike = 1.0,
    axis: Ints = -1,
    reduction: Reduction = "mean",
    before: Ints | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`y = max_pool(local_response_norm(relu(x + bias)))`, as one operator.

    It is many times faster than the separate calls, above all backward. A tie's gradient goes to
    the first maximum in row-major order, and a NaN reaches the windows that hold it. 16-bit types
    are computed in float32, and rounded once at the end. For dilation, average pooling or a
    within-channel window, call `local_response_norm` and then pool.

    >>> import jax.numpy as jnp, lrnjax
    >>> x = jnp.ones((8, 55, 55, 96))
    >>> lrnjax.local_response_norm_pool(x, 5, bias=jnp.zeros(96), relu=True).shape
    (8, 27, 27, 96)

    Args:
        x: An array with a channel axis and the pooled axes, taken as in `local_response_norm`.
        size: The length of LRN's window.
        bias: One value for each channel, added first and differentiable. It is the convolution's
            bias: what TensorFlow and ONNX call LRN's `bias` is `k`.
        relu: Whether a ReLU follows the bias.
        window_shape: The pooling window, with one length for each of 1 to 3 pooled axes. These
            are the axes before `axis` if it is last, and otherwise those after it. An int is a
            square, over two axes.
        strides: One for each pooled axis, or one for all. The default is 2, where Flax's is 1.
            None means 1.
        padding: `"VALID"`, `"SAME"`, or a `(low, high)` pair for each pooled axis, as in Flax's
            `max_pool`. An int pads both ends. Padding never wins.
        ceil_mode: As in PyTorch, ONNX and Caffe: keep a last, partial window if it starts before
            the end padding. Without padding Caffe also keeps one that starts past the input, and
            this does not.
        pool_first: Pool before LRN, as CaffeNet does.
        axis: The channel axis, one int.

    The other arguments are those of `local_response_norm`.
    """
    x = checks.array("x", x)
    geometry = window_shape, strides, padding, ceil_mode
    lrn = size, alpha, beta, k, axis, reduction, before
    op = make_pool_op(x, bias, relu, pool_first, *geometry, *lrn)
    return autodiff.apply(BACKENDS, op, x, implementation=implementation)


def make_pool_op(
    x: jax.Array | jax.ShapeDtypeStruct,
    bias: Any,
    relu: Any,
    pool_first: Any,
    window_shape: Any,
    strides: Any,
    padding: Any,
    ceil_mode: Any,
    size: Any,
    alpha: Any,
    beta: Any,
    k: Any,
    axis: Any,
    reduction: Any,
    before: Any,
) -> Pool:
    """Checks the arguments, and describes the call."""
    axis = checks.integer("axis", axis)
    lrn = make_lrn_op(x, size, alpha, beta, k, axis, reduction, before)
    (channel,) = lrn.axes
    sizes, strides, padding = check_pooling(window_shape, strides, padding)
    axes = checks.window_axes(f"window_shape={window_shape}", len(sizes), axis, x.shape)
    lengths = [x.shape[a] for a in axes]
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(lengths, sizes, strides, padding)
    ceil_mode = checks.flag("ceil_mode", ceil_mode)
    windows = tuple(
        _fitted(PoolWindow(a, n, stride, *pads), x.shape[a], ceil_mode)
        for a, n, stride, pads in zip(axes, sizes, strides, padding, strict=True)
    )
    bias = None if bias is None else _bias(bias, x.shape[channel]).astype(statistic_dtype(x.dtype))
    return Pool(
        lrn, bias, checks.flag("relu", relu), checks.flag("pool_first", pool_first), windows
    )


def check_pooling(
    window_shape: Any, strides: Any, padding: Any
) -> tuple[list[int], list[int], str | list[tuple[int, int]]]:
    """Returns each argument with one entry for each pooled axis. A named padding stays a name."""
    lengths = window_shape if checks.is_sequence(window_shape) else [window_shape] * 2
    if not 1 <= len(lengths) <= 3:
        raise ValueError(
            "window_shape must have one length for each of 1 to 3 pooled axes, such as (3, 3), "
            f"got {window_shape!r}"
        )
    sizes = [checks.integer("window_shape", n, minimum=1) for n in lengths]
    if math.prod(sizes) >= 2**31:
        raise ValueError(f"window_shape must hold fewer than 2**31 elements, got {window_shape}")

    def for_each_axis(name: str, value: Any) -> Sequence[Any]:
        if checks.is_sequence(value) and len(value) != len(sizes):
            raise ValueError(
                f"{name} must have one entry for each of window_shape={window_shape}, got {value}"
            )
        return value if checks.is_sequence(value) else [value] * len(sizes)

    def pair(entry: Any) -> tuple[int, int]:
        ends = entry if checks.is_sequence(entry) else (entry, entry)
        if len(ends) != 2:
            raise ValueError(f"padding must have a (low, high) pair for each axis, got {padding}")
        low, high = (checks.integer("padding", n, minimum=0) for n in ends)
        return low, high

    strides = for_each_axis("strides", 1 if strides is None else strides)
    strides = [checks.integer("strides", n, minimum=1) for n in strides]
    if isinstance(padding, str):
        name = checks.one_of("padding", padding.upper(), ("VALID", "SAME", "SAME_LOWER"))
        return sizes, strides, name
    return sizes, strides, [pair(entry) for entry in for_each_axis("padding", padding)]


def _fitted(window: PoolWindow, length: int, ceil_mode: bool) -> PoolWindow:
    """Checks that `window` has positions along an axis of `length`, each of which holds some x."""
    size, stride, before, after = window.size, window.stride, window.before, window.after
    if ceil_mode:  # a window that would start in the end padding is dropped
        window = dataclasses.replace(window, after=min(after + stride, size) - 1)
    if jax.export.is_symbolic_dim(length):
        return window
    if (outputs := window.output_length(length)) < 1:
        overhang = f", or with ceil_mode overhang it by less than the stride of {stride}"
        raise ValueError(
            f"window_shape must fit in the padded input{overhang if ceil_mode else ''}, "
            f"got a window of {size} for axis {window.axis}, whose length is {length} "
            f"with padding {(before, after)}"
        )
    if length == 0 or before >= size or (outputs - 1) * stride - before >= length:
        raise ValueError(
            f"padding must leave part of x in every window, got {(before, after)} for a window "
            f"of {size} on axis {window.axis}, whose length is {length}"
        )
    return _without_needless_padding(window, length, outputs)


def _without_needless_padding(window: PoolWindow, length: int, outputs: int) -> PoolWindow:
    """The smallest window that pools the same elements, so that large padding costs nothing.

    It does so if its first position ends, and its last one starts, at the same elements of x.
    """
    first_end = min(window.size - window.before, length)
    last_start = max((outputs - 1) * window.stride - window.before, 0)
    stride = min(window.stride, length)
    before = (outputs - 1) * stride - last_start
    size = before + first_end
    return PoolWindow(window.axis, size, stride, before, max(last_start + size - length, 0))


def _bias(value: Any, channels: int) -> jax.Array:
    bias = checks.array("bias", value, scalar=True)
    if bias.shape != (channels,):
        hint = "a scalar. TensorFlow's and ONNX's `bias` is `k` here"
        raise ValueError(
            f"bias must have shape {(channels,)}, one value for each channel, "
            f"got {bias.shape if bias.ndim else hint}"
        )
    return bias
