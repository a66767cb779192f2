"""`local_contrast_norm`, tap by tap over the whole window."""

import functools

import numpy as np


def _window(axes, size, sigma):
    sizes = np.broadcast_to(size, len(axes))
    sigmas = np.broadcast_to(np.float64(np.inf if sigma is None else sigma), len(axes))
    distances = [np.arange(n) - (n - 1) // 2 for n in sizes]
    bells = [np.exp(-0.5 * (d / s) ** 2) for d, s in zip(distances, sigmas, strict=True)]
    window = functools.reduce(np.multiply.outer, bells)
    return window / window.sum()


def _taps(shape, axes, window, padding):
    """Each tap's weight at each position, and the flat index that it reads. Index 0 holds 0."""
    widths = [(0, 0)] * len(shape)
    for axis, n in zip(axes, window.shape, strict=True):
        widths[axis] = ((n - 1) // 2, n // 2)
    index = 1 + np.arange(np.prod(shape)).reshape(shape)
    index = np.pad(index, widths, "constant" if padding in ("zeros", "ignore") else padding)
    sources = {}
    for tap in np.ndindex(window.shape):
        part = [slice(None)] * len(shape)
        for axis, start in zip(axes, tap, strict=True):
            part[axis] = slice(start, start + shape[axis])
        sources[tap] = index[tuple(part)]
    if padding != "ignore":
        return lambda: ((window[tap], source) for tap, source in sources.items())
    inside = sum(window[tap] * (source > 0) for tap, source in sources.items())
    return lambda: ((window[tap] * (s > 0) / inside, s) for tap, s in sources.items())


def lcn_all(
    x,
    g,
    size=7,
    *,
    sigma=None,
    axis=None,
    channel_axis=None,
    variance="window",
    k=0.0,
    minimum=1e-4,
    padding="ignore",
):
    """y, the gradients of x, k and minimum, the std, and 1 over the divisor."""
    if axis is None:
        axis = (0, 1) if np.ndim(x) == 2 else (-3, -2)
    x, g, axes = np.asarray(x, np.float64), np.asarray(g, np.float64), np.atleast_1d(axis)
    taps = _taps(x.shape, axes, _window(axes, size, sigma), padding)
    channels = () if channel_axis is None else (channel_axis,)

    def average(v, term=lambda v: v):
        flat = np.append(0, v)
        return sum(w * term(flat[source]) for w, source in taps()).mean(channels, keepdims=True)

    def spread(cotangent, factor=lambda source: 1):
        """`average` transposed. The cotangent has the shape of x."""
        share = np.broadcast_to(cotangent.mean(channels, keepdims=True), x.shape)
        terms = ((source.ravel(), (w * share * factor(source)).ravel()) for w, source in taps())
        return sum(np.bincount(*term, x.size + 1) for term in terms)[1:].reshape(x.shape)

    mean = average(x)
    centred = x - mean
    about_mean = variance == "window"
    std = np.sqrt(average(x, lambda v: (v - mean) ** 2) if about_mean else average(centred**2))
    divisor = np.maximum(std + k, minimum)
    divisor = np.where(divisor == 0, np.inf, divisor)
    y = centred / divisor

    ddivisor = -g * y / divisor
    dstd = np.where(std + k > minimum, ddivisor, 0)
    dvariance = dstd / (2 * np.where(std == 0, np.inf, std))
    if about_mean:
        flat = np.append(0, x)
        dcentred, dx = g / divisor, spread(dvariance, lambda source: 2 * (flat[source] - mean))
    else:
        dcentred, dx = g / divisor + 2 * centred * spread(dvariance), 0
    dx = dx + dcentred - spread(dcentred)
    return y, {"x": dx, "k": dstd.sum(), "minimum": (ddivisor - dstd).sum()}, std, 1 / divisor


def lcn_step(*args, **kwargs):
    return lcn_all(*args, **kwargs)[:2]


def lcn(x, *args, **kwargs):
    return lcn_step(x, np.zeros(np.shape(x)), *args, **kwargs)[0]
