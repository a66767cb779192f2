"""`l2_normalize`."""

import numpy as np


def l2_all(x, g, *, axis=-1, epsilon=1e-12):
    """y, the norm and dx."""
    x, g = np.asarray(x, np.float64), np.asarray(g, np.float64)
    norm = np.sqrt((x * x).sum(axis, keepdims=True))
    divisor = np.maximum(norm, epsilon)
    through_norm = x * (g * x).sum(axis, keepdims=True) / divisor**3
    return x / divisor, norm, g / divisor - np.where(norm < epsilon, 0, through_norm)


def l2_step(x, g, **kwargs):
    """y, and the gradient of x."""
    y, _, dx = l2_all(x, g, **kwargs)
    return y, {"x": dx}


def l2(x, **kwargs):
    return l2_all(x, x, **kwargs)[0]
