"""`local_response_norm_pool`, the fused LRN-pool, one window at a time."""

import math

import numpy as np

from tests.oracle.lrn import lrn, lrn_scale, lrn_step


def _starts(length, size, stride, padding, ceil_mode):
    """Where each window starts along one axis; negative in the front padding."""
    if padding == "SAME":
        total = max((math.ceil(length / stride) - 1) * stride + size - length, 0)
        padding = total // 2, total - total // 2
    low, high = (0, 0) if padding == "VALID" else padding
    count = (math.ceil if ceil_mode else math.floor)((low + length + high - size) / stride) + 1
    return [i * stride - low for i in range(count) if i * stride - low < length]


def _reduce_windows(reduce, v, first, window_shape, strides, padding, ceil_mode):
    """`reduce(values, their flat indices in v)` for each window over the axes from `first` on.

    Both arguments have the window's elements along axis 0, in row-major order.
    """
    paddings = [padding] * len(window_shape) if isinstance(padding, str) else padding
    geometry = zip(v.shape[first:], window_shape, strides, paddings, strict=False)
    starts = [_starts(*axis, ceil_mode) for axis in geometry]
    end, index, flat = first + len(starts), np.arange(v.size).reshape(v.shape), v.ravel()
    result = np.zeros((*v.shape[:first], *map(len, starts), *v.shape[end:]), int)
    leading = (slice(None),) * first
    for place in np.ndindex(*map(len, starts)):
        corner = [axis[i] for axis, i in zip(starts, place, strict=True)]
        box = tuple(slice(max(c, 0), c + n) for c, n in zip(corner, window_shape, strict=True))
        taps = index[leading + box].reshape(*v.shape[:first], -1, *v.shape[end:])
        taps = np.moveaxis(taps, first, 0)
        result[leading + place] = reduce(flat[taps], taps)
    return result


def max_pool(v, *geometry):
    """The maxima, and the flat index in `v` of each: the first maximum, or the first NaN."""

    def winner(values, taps):
        return np.take_along_axis(taps, values.argmax(0, keepdims=True), 0)[0]

    source = _reduce_windows(winner, v, *geometry)
    return v.ravel()[source], source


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


def has_clear_winner(margin, x, *args, **kwargs):
    """False at each result whose gradient could take another path after a relative error of
    `margin`. A cotangent that is 0 there has one right gradient, whatever the seed."""
    call = _Call(x, *args, **kwargs)

    def near_the_top(values, _):
        top = values.max(0)
        return (values >= top - margin * abs(top)).sum(0)

    close = _reduce_windows(near_the_top, call.before_pool, *call.geometry) > 1
    if call.pool_first:  # LRN spreads a cotangent over its window
        close = lrn_scale(close, **call.lrn | {"alpha": 1, "k": 0}) > 0
    return ~close
