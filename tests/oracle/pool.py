"""`local_response_norm_pool`, the fused LRN-pool."""

import math

import numpy as np

from tests.oracle.compare import dx_terms
from tests.oracle.lrn import lrn, lrn_scale, lrn_step


def _starts(length, size, stride, padding, ceil_mode):
    """Where each window starts along one axis; negative in the front padding."""
    if padding == "SAME":
        total = max((math.ceil(length / stride) - 1) * stride + size - length, 0)
        padding = total // 2, total - total // 2
    low, high = (0, 0) if padding == "VALID" else padding
    count = (math.ceil if ceil_mode else math.floor)((low + length + high - size) / stride) + 1
    return [i * stride - low for i in range(count) if i * stride - low < length]


def _windows(shape, first, window_shape, strides, padding, ceil_mode):
    """Each pooled axis, the last one first, with the index of each of its windows."""
    paddings = [padding] * len(window_shape) if isinstance(padding, str) else padding
    for i in reversed(range(len(window_shape))):
        axis, size = first + i, window_shape[i]
        starts = _starts(shape[axis], size, strides[i], paddings[i], ceil_mode)
        yield axis, [(*[slice(None)] * axis, slice(max(s, 0), s + size)) for s in starts]


def max_pool(v, *geometry):
    """The maxima, and the flat index in `v` of each: the first maximum, or the first NaN.

    The first row that holds a window's maximum has the first one in row-major order.
    """
    flat, source = v.ravel(), np.arange(v.size).reshape(v.shape)
    for axis, windows in _windows(v.shape, *geometry):
        winners = [
            np.take_along_axis(source[w], v[w].argmax(axis, keepdims=True), axis) for w in windows
        ]
        source = np.concatenate(winners, axis)
        v = flat[source]
    return v, source


def _runner_up(v, *geometry):
    """The second largest value in each window."""
    second = np.full(v.shape, -np.inf)
    for axis, windows in _windows(v.shape, *geometry):
        tops, seconds = [], []
        for w in windows:
            tops.append(v[w].max(axis))
            is_top = v[w] == np.expand_dims(tops[-1], axis)
            others = np.where(is_top, second[w], v[w]).max(axis)
            seconds.append(np.where(is_top.sum(axis) > 1, tops[-1], others))
        v, second = np.stack(tops, axis), np.stack(seconds, axis)
    return second


class _Call:
    """A call's arguments, sorted by stage, and its input after the bias and the ReLU."""

    def __init__(
        self,
        x,
        size=5,
        *,
        bias=None,
        relu=False,
        window_shape=(3, 3),
        strides=(2, 2),
        padding="VALID",
        ceil_mode=False,
        pool_first=False,
        axis=-1,
        **constants,
    ):
        x, axis = np.asarray(x, np.float64), axis % np.ndim(x)
        self.others = tuple(a for a in range(x.ndim) if a != axis)
        if bias is not None:
            x = x + np.expand_dims(np.asarray(bias, np.float64), self.others)
        self.blocked = (x <= 0) & relu
        self.u = np.maximum(x, 0) if relu else x
        first = axis - len(window_shape) if axis == x.ndim - 1 else axis + 1
        self.geometry = first, window_shape, strides, padding, ceil_mode
        self.lrn = constants | {"size": size, "axis": axis}
        self.pool_first = pool_first
        self.before_pool = self.u if pool_first else lrn(self.u, **self.lrn)


def lrn_pool(x, *args, **kwargs):
    call = _Call(x, *args, **kwargs)
    pooled, _ = max_pool(call.before_pool, *call.geometry)
    return lrn(pooled, **call.lrn) if call.pool_first else pooled


def lrn_pool_step(x, g, *args, **kwargs):
    """y, and the gradients of x, bias, alpha, beta and k."""
    call = _Call(x, *args, **kwargs)
    pooled, source = max_pool(call.before_pool, *call.geometry)

    def scatter(v):
        return np.bincount(source.ravel(), np.float64(v).ravel(), call.u.size).reshape(call.u.shape)

    if call.pool_first:
        y, gradients = lrn_step(pooled, g, **call.lrn)
        du = scatter(gradients["x"])
    else:
        y, (_, gradients) = pooled, lrn_step(call.u, scatter(g), **call.lrn)
        du = gradients["x"]
    dx = np.where(call.blocked, 0, du)
    return y, gradients | {"x": dx, "bias": dx.sum(call.others)}


def lrn_pool_all(x, g, *args, **kwargs):
    """y, dx and dbias."""
    y, gradients = lrn_pool_step(x, g, *args, **kwargs)
    return y, gradients["x"], gradients["bias"]


def lrn_pool_dx_terms(x, g, *args, **kwargs):
    """The sizes of the terms of each element of dx, which are LRN's, added up."""
    call = _Call(x, *args, **kwargs)
    pooled, source = max_pool(call.before_pool, *call.geometry)

    def scatter(v):
        return np.bincount(source.ravel(), v.ravel(), call.u.size).reshape(call.u.shape)

    if call.pool_first:
        return scatter(dx_terms(lrn_step, pooled, g, **call.lrn))
    return dx_terms(lrn_step, call.u, scatter(abs(np.float64(g))), **call.lrn)


def has_clear_winner(margin, x, *args, **kwargs):
    """False at each result whose gradient could take another path after a relative error of
    `margin`. A cotangent that is 0 there has one right gradient, whatever the seed.

    A tie at 0, as after a ReLU, is exact in any precision, so it counts as clear."""
    call = _Call(x, *args, **kwargs)
    top, _ = max_pool(call.before_pool, *call.geometry)
    close = _runner_up(call.before_pool, *call.geometry) > top - margin * abs(top)
    if call.pool_first:  # LRN spreads a cotangent over its window
        close = lrn_scale(close, **call.lrn | {"alpha": 1, "k": 0}) > 0
    return ~close
