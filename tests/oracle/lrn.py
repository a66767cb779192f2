"""`local_response_norm`."""

import itertools
import math

import numpy as np


def _taps(shape, axis, size, before=None):
    """For each element of the window: the part of the result that it adds to, and the part read."""
    axes = np.atleast_1d(axis)
    sizes = np.broadcast_to(size, axes.shape)
    befores = (sizes - 1) // 2 if before is None else np.broadcast_to(before, axes.shape)
    offsets = [
        range(max(-b, 1 - shape[a]), min(n - b, shape[a]))
        for a, n, b in zip(axes, sizes, befores, strict=True)
    ]
    taps = []
    for offset in itertools.product(*offsets):
        to, source = [slice(None)] * len(shape), [slice(None)] * len(shape)
        for a, d in zip(axes, offset, strict=True):
            to[a] = slice(max(0, -d), shape[a] - max(0, d))
            source[a] = slice(max(0, d), shape[a] - max(0, -d))
        taps.append((tuple(to), tuple(source)))
    return taps


@np.errstate(all="ignore")
def divide(x, g, scale, beta):
    """y = x * scale**-beta, or 0 where the scale is 0, and the gradients of x, scale and beta."""
    power = np.where(scale == 0, 0, scale**-beta)
    y = x * power
    dscale = g * np.where(scale == 0, 0, -beta * x * scale ** (-beta - 1))
    dbeta = -np.where(scale == 0, 0, g * y * np.log(scale)).sum()
    return y, g * power, dscale, dbeta


@np.errstate(all="ignore")
def _lrn(x, g, size=5, *, alpha=1e-4, beta=0.75, k=1.0, axis=-1, reduction="mean", before=None):
    x, g = np.asarray(x, np.float64), np.asarray(g, np.float64)
    alpha, beta, k = float(alpha), float(beta), float(k)
    sizes = np.broadcast_to(size, np.shape(np.atleast_1d(axis))).tolist()
    count = math.prod(sizes) if reduction == "mean" else 1
    taps = _taps(x.shape, axis, size, before)
    squares, total = x * x, np.zeros(x.shape)
    for to, source in taps:
        total[to] += squares[source]
    scale = k + alpha / count * total
    y, dx, dscale, dbeta = divide(x, g, scale, beta)
    dsquares = np.zeros(x.shape)
    for to, source in taps:
        dsquares[source] += dscale[to]
    dx += dsquares * (2 * alpha / count) * x
    dalpha = (dscale * total).sum() / count
    return y, scale, {"x": dx, "alpha": dalpha, "beta": dbeta, "k": dscale.sum()}


def lrn_step(x, g, *args, **kwargs):
    """y, and the gradients of x, alpha, beta and k."""
    y, _, gradients = _lrn(x, g, *args, **kwargs)
    return y, gradients


def lrn_all(x, g, *args, **kwargs):
    """y, the scale and dx."""
    y, scale, gradients = _lrn(x, g, *args, **kwargs)
    return y, scale, gradients["x"]


def lrn(x, *args, **kwargs):
    return lrn_all(x, x, *args, **kwargs)[0]


def lrn_scale(x, *args, **kwargs):
    return lrn_all(x, x, *args, **kwargs)[1]


def lrn_grad(x, g, *args, **kwargs):
    return lrn_all(x, g, *args, **kwargs)[2]
