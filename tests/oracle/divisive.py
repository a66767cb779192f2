"""`divisive_norm`."""

import numpy as np

from tests.oracle.lrn import divide


@np.errstate(all="ignore")
def divisive_step(x, g, weights, beta=0.5, k=1.0, axis=-1, padding="zeros"):
    """y, and the gradients of x, weights, beta and k. `padding` is "zeros" or a mode of np.pad."""
    x, g, weights = (np.asarray(v, np.float64) for v in (x, g, weights))
    axes, widths = np.atleast_1d(axis), [(0, 0)] * x.ndim
    for a, n in zip(axes, weights.shape, strict=True):
        widths[a] = ((n - 1) // 2, n // 2)
    # Where each padded element comes from. Index 0 is the zero of the padding.
    origin = 1 + np.arange(x.size).reshape(x.shape)
    origin = np.pad(origin, widths, "constant" if padding == "zeros" else padding)
    squares = np.append(0, x)[origin] ** 2

    def part(tap):
        index = [slice(None)] * x.ndim
        for a, start in zip(axes, tap, strict=True):
            index[a] = slice(start, start + x.shape[a])
        return tuple(index)

    scale = np.full(x.shape, float(k))
    for tap in np.ndindex(weights.shape):
        scale += weights[tap] * squares[part(tap)]
    y, dx, dscale, dbeta = divide(x, g, scale, float(beta))
    dsquares, dweights = np.zeros(squares.shape), np.zeros(weights.shape)
    for tap in np.ndindex(weights.shape):
        dsquares[part(tap)] += weights[tap] * dscale
        dweights[tap] = (dscale * squares[part(tap)]).sum()
    dx += 2 * x * np.bincount(origin.ravel(), dsquares.ravel(), x.size + 1)[1:].reshape(x.shape)
    return y, {"x": dx, "weights": dweights, "beta": dbeta, "k": dscale.sum()}


def divisive(x, weights, **kwargs):
    return divisive_step(x, x, weights, **kwargs)[0]
