"""A float64 NumPy reference for weighted windows, with every gradient."""

import numpy as np


def reference(x, g, weights, beta, k, axis, padding="zeros"):
    """y and the gradients in float64. Each tap looks its neighbours up in a padded index array."""
    x, g, weights = (np.asarray(v, np.float64) for v in (x, g, weights))
    axes, widths = np.atleast_1d(axis), [(0, 0)] * x.ndim
    for a, n in zip(axes, weights.shape, strict=True):
        widths[a] = ((n - 1) // 2, n // 2)
    index = 1 + np.arange(x.size).reshape(x.shape)  # index 0 is the zero of the padding
    index = np.pad(index, widths, "constant" if padding == "zeros" else padding)
    flat, sources = np.append(0, x), {}
    for tap in np.ndindex(weights.shape):
        part = [slice(None)] * x.ndim
        for a, start in zip(axes, tap, strict=True):
            part[a] = slice(start, start + x.shape[a])
        sources[tap] = index[tuple(part)]
    scale = k + sum(weights[tap] * flat[source] ** 2 for tap, source in sources.items())
    y = x * scale**-beta
    ds = -beta * g * y / scale
    dx, dweights = np.append(0, g * scale**-beta), np.zeros_like(weights)
    for tap, source in sources.items():
        dx += np.bincount(source.ravel(), (2 * weights[tap] * flat[source] * ds).ravel(), dx.size)
        dweights[tap] = (ds * flat[source] ** 2).sum()
    dbeta = -(g * y * np.log(scale)).sum()
    return y, {"x": dx[1:].reshape(x.shape), "weights": dweights, "beta": dbeta, "k": ds.sum()}
