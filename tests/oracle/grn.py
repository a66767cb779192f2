"""`global_response_norm`."""

import numpy as np


def grn_step(x, g, gamma, beta, *, mask=None, axis=-1, spatial_axes=None, epsilon=1e-6):
    """y, and the gradients of x, gamma and beta. The last two have one value for each channel."""
    x, g = np.asarray(x, np.float64), np.asarray(g, np.float64)
    others = tuple(a for a in range(x.ndim) if a != axis % x.ndim)
    space = tuple(a for a in others if a) if spatial_axes is None else spatial_axes
    gamma, beta = (np.expand_dims(np.float64(v).ravel(), others) for v in (gamma, beta))
    counted = x if mask is None else np.where(mask, x, 0)
    norm = np.sqrt((counted**2).sum(space, keepdims=True))
    divisor = norm.mean(axis, keepdims=True) + epsilon
    y = gamma * x * norm / divisor + beta + x

    drelative = (g * gamma * x).sum(space, keepdims=True)
    ddivisor = -(drelative * norm / divisor**2).sum(axis, keepdims=True)
    dnorm = drelative / divisor + ddivisor / x.shape[axis]
    dx = g * gamma * norm / divisor + g + dnorm * counted / np.where(norm == 0, 1, norm)
    return y, {"x": dx, "gamma": (g * x * norm / divisor).sum(others), "beta": g.sum(others)}


def grn(x, gamma, beta, **kwargs):
    return grn_step(x, np.zeros(np.shape(x)), gamma, beta, **kwargs)[0]
