"""Float64 NumPy references, written from the definitions and sharing nothing with lrnjax."""

import itertools
import math

import jax.numpy as jnp
import numpy as np


def _taps(shape, axis, size, before):
    """For each window element: its index in the window, where it lands and where it is read."""
    axes = np.atleast_1d(axis)
    sizes = np.broadcast_to(size, axes.shape)
    befores = (sizes - 1) // 2 if before is None else np.broadcast_to(before, axes.shape)
    offsets = [
        range(max(-b, 1 - shape[a]), min(n - b, shape[a]))
        for a, n, b in zip(axes, sizes, befores, strict=True)
    ]
    for offset in itertools.product(*offsets):
        to, source = [slice(None)] * len(shape), [slice(None)] * len(shape)
        for a, d in zip(axes, offset, strict=True):
            to[a] = slice(max(0, -d), shape[a] - max(0, d))
            source[a] = slice(max(0, d), shape[a] - max(0, -d))
        yield tuple(np.add(offset, befores)), tuple(to), tuple(source)


def _weighted(x, g, weight, taps, beta, k):
    """y, the scale and dx, adding up each element's share of the Jacobian."""
    x, g = np.asarray(x, np.float64), np.asarray(g, np.float64)
    with np.errstate(all="ignore"):
        scale = np.full(x.shape, float(k))
        for index, to, source in taps:
            scale[to] += weight(index) * x[source] ** 2
        power = np.where(scale == 0, 0, scale**-beta)
        slope = np.where(scale == 0, 0, -beta * x * scale ** (-beta - 1))
        dx = g * power
        for index, to, source in taps:
            dx[source] += g[to] * slope[to] * 2 * weight(index) * x[source]
        return x * power, scale, dx


def lrn_all(x, g, size=5, *, alpha=1e-4, beta=0.75, k=1.0, axis=-1, reduction="mean", before=None):
    """y, the scale and dx."""
    count = math.prod(np.broadcast_to(size, np.shape(np.atleast_1d(axis))).tolist())
    a = alpha / count if reduction == "mean" else alpha
    return _weighted(x, g, lambda _: a, list(_taps(np.shape(x), axis, size, before)), beta, k)


def lrn(x, *args, **kwargs):
    return lrn_all(x, x, *args, **kwargs)[0]


def lrn_scale(x, *args, **kwargs):
    return lrn_all(x, x, *args, **kwargs)[1]


def lrn_grad(x, g, *args, **kwargs):
    return lrn_all(x, g, *args, **kwargs)[2]


def divisive_all(x, g, weights, *, beta=0.5, k=1.0, axis=-1):
    """y, the scale and dx."""
    weights = np.asarray(weights, np.float64)
    taps = list(_taps(np.shape(x), axis, weights.shape, None))
    return _weighted(x, g, weights.__getitem__, taps, beta, k)


def divisive(x, weights, **kwargs):
    return divisive_all(x, x, weights, **kwargs)[0]


def l2_all(x, g, *, axis=-1, epsilon=1e-12):
    """y, the norm and dx."""
    x, g = np.asarray(x, np.float64), np.asarray(g, np.float64)
    norm = np.sqrt((x * x).sum(axis, keepdims=True))
    divisor = np.maximum(norm, epsilon)
    through_norm = x * (g * x).sum(axis, keepdims=True) / divisor**3
    return x / divisor, norm, g / divisor - np.where(norm < epsilon, 0, through_norm)


def l2(x, **kwargs):
    return l2_all(x, x, **kwargs)[0]


def grn(x, gamma, beta, *, axis=-1, spatial_axes=None, epsilon=1e-6):
    x = np.asarray(x, np.float64)
    if spatial_axes is None:
        spatial_axes = tuple(a for a in range(1, x.ndim) if a != axis % x.ndim)
    shape = [-1 if a == axis % x.ndim else 1 for a in range(x.ndim)]
    gamma, beta = (np.asarray(v, np.float64).reshape(shape) for v in (gamma, beta))
    response = np.sqrt((x * x).sum(spatial_axes, keepdims=True))
    return gamma * x * response / (response.mean(axis, keepdims=True) + epsilon) + beta + x


def slope(f, value, step=1e-6):
    """The gradient of a scalar function, by central differences."""
    value = np.asarray(value, np.float64)
    steps = step * np.eye(value.size).reshape(-1, *value.shape)
    return np.reshape([(f(value + h) - f(value - h)) / (2 * step) for h in steps], value.shape)


def random(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance=None):
    """Within 3e-6 of the largest value (1e-13 in float64), plus one rounding in 16-bit types.

    NaNs and infinities must be in the same places.
    """
    dtype = np.dtype(actual.dtype)
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    if tolerance is None:
        tolerance = 1e-13 if dtype == np.float64 else 3e-6
    atol, rtol = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0), 0
    if dtype.itemsize == 2:
        info = jnp.finfo(dtype)
        atol, rtol = atol + float(info.smallest_subnormal) / 2, float(info.eps) / 2
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
