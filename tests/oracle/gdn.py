"""`generalized_divisive_norm`."""

import numpy as np


def _sources(shape, axes, sizes, padding):
    """For each tap, the flat position that each position reads. The one past the end holds 0."""
    count = int(np.prod(shape))
    widths = [(0, 0)] * len(shape)
    for axis, size in zip(axes, sizes, strict=True):
        widths[axis] = ((size - 1) // 2, size // 2)
    index = np.arange(count).reshape(shape)
    if sizes:
        mode = {"constant_values": count} if padding == "zeros" else {"mode": padding}
        index = np.pad(index, widths, **mode)
    for tap in np.ndindex(sizes):
        part = [slice(None)] * len(shape)
        for axis, start in zip(axes, tap, strict=True):
            part[axis] = slice(start, start + shape[axis])
        yield tap, index[tuple(part)].ravel()


def gdn_step(x, g, gamma, beta, *, inverse=False, axis=-1, alpha=2, epsilon=0.5, padding="zeros"):
    """y, and the gradients of x, gamma, beta, alpha and epsilon. beta's is for each channel."""
    axis %= np.ndim(x)
    x, g = (np.moveaxis(np.asarray(v, np.float64), axis, -1) for v in (x, g))
    gamma, beta, alpha, epsilon = (np.asarray(v, np.float64) for v in (gamma, beta, alpha, epsilon))
    shape, sizes, depthwise = x.shape, gamma.shape[:-2], gamma.shape[-2] == 1
    first = axis - len(sizes) if axis == x.ndim - 1 else axis
    sources = dict(_sources(shape[:-1], range(first, first + len(sizes)), sizes, padding))
    x, g = (v.reshape(-1, shape[-1]) for v in (x, g))

    energy = np.vstack([abs(x) ** alpha, np.zeros(shape[-1])])
    product = np.multiply if depthwise else np.matmul
    scale = beta + sum(product(energy[source], gamma[tap]) for tap, source in sources.items())
    sign = 1 if inverse else -1
    scale, zero = np.where(scale == 0, 1, scale), scale == 0
    gain = np.where(zero, 0, scale ** (sign * epsilon))
    y = x * gain

    dscale = g * sign * epsilon * y / scale
    denergy, dgamma = np.zeros_like(energy), np.zeros_like(gamma)
    for tap, source in sources.items():
        np.add.at(denergy, source, dscale * gamma[tap] if depthwise else dscale @ gamma[tap].T)
        if depthwise:
            dgamma[tap] = (energy[source] * dscale).sum(None if gamma.shape[-1] == 1 else 0)
        else:
            dgamma[tap] = energy[source].T @ dscale
    shares, nonzero = (denergy * energy)[:-1], np.where(x == 0, 1, x)
    dx = g * gain + alpha * shares / nonzero
    gradients = {
        "x": np.moveaxis(dx.reshape(shape), -1, axis),
        "gamma": dgamma,
        "beta": dscale.sum(0),
        "alpha": (shares * np.log(abs(nonzero))).sum(),
        "epsilon": (g * sign * y * np.log(scale)).sum(),
    }
    return np.moveaxis(y.reshape(shape), -1, axis), gradients


def gdn(x, gamma, beta, **kwargs):
    return gdn_step(x, np.zeros(np.shape(x)), gamma, beta, **kwargs)[0]
