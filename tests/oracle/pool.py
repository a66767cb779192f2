"""The block in float64 NumPy, one window at a time, sharing nothing with lrnjax."""

import math

import numpy as np

from tests import oracle


def _starts(length, size, stride, padding, ceil_mode):
    """Where each window starts along one axis; negative in the front padding."""
    if padding == "SAME":
        total = max((math.ceil(length / stride) - 1) * stride + size - length, 0)
        padding = total // 2, total - total // 2
    low, high = (0, 0) if padding == "VALID" else padding
    count = (math.ceil if ceil_mode else math.floor)((low + length + high - size) / stride) + 1
    return [i * stride - low for i in range(count) if i * stride - low < length]


def _max_pool(v, first, window_shape, strides, padding, ceil_mode):
    """The maxima over the axes from `first` on, and the flat index in `v` of each."""
    paddings = [padding] * len(window_shape) if isinstance(padding, str) else padding
    geometry = zip(v.shape[first:], window_shape, strides, paddings, strict=False)
    starts = [_starts(*axis, ceil_mode) for axis in geometry]
    end, index = first + len(starts), np.arange(v.size).reshape(v.shape)
    source = np.zeros((*v.shape[:first], *map(len, starts), *v.shape[end:]), int)
    for place in np.ndindex(*map(len, starts)):
        corner = [axis[i] for axis, i in zip(starts, place, strict=True)]
        box = [slice(max(c, 0), c + n) for c, n in zip(corner, window_shape, strict=True)]
        taps = index[(slice(None),) * first + tuple(box)]
        taps = taps.reshape(*v.shape[:first], -1, *v.shape[end:])
        winner = v.ravel()[taps].argmax(first, keepdims=True)  # the first maximum, or first NaN
        source[(slice(None),) * first + place] = np.take_along_axis(taps, winner, first).squeeze(
            first
        )
    return v.ravel()[source], source


def block_all(
    x,
    g=None,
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
    **lrn,
):
    """y, dx and dbias; or y alone if there is no cotangent."""
    x, axis = np.asarray(x, np.float64), axis % np.ndim(x)
    others = tuple(a for a in range(x.ndim) if a != axis)
    z = x if bias is None else x + np.expand_dims(np.asarray(bias, np.float64), others)
    u = np.maximum(z, 0) if relu else z
    first = axis - len(window_shape) if axis == x.ndim - 1 else axis + 1
    geometry, lrn = (first, window_shape, strides, padding, ceil_mode), lrn | {"axis": axis}
    pooled, source = _max_pool(u if pool_first else oracle.lrn(u, size, **lrn), *geometry)
    y = oracle.lrn(pooled, size, **lrn) if pool_first else pooled
    if g is None:
        return y

    def scatter(v):
        return np.bincount(source.ravel(), np.float64(v).ravel(), x.size).reshape(x.shape)

    if pool_first:
        du = scatter(oracle.lrn_grad(pooled, g, size, **lrn))
    else:
        du = oracle.lrn_grad(u, scatter(g), size, **lrn)
    dx = np.where(z <= 0, 0, du) if relu else du
    return y, dx, dx.sum(others)


def block(x, size=5, **kwargs):
    return block_all(x, None, size, **kwargs)
