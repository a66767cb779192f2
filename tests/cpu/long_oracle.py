"""LRN, L2 and GRN in `longdouble`, whose exponent holds the squares of any float64.

Each result is a pair: its value, and the sum of the sizes of the terms that may cancel in it.
"""

import jax.numpy as jnp
import numpy as np

# On some platforms a longdouble is only a float64.
COVERS_FLOAT64 = np.finfo(np.longdouble).maxexp > np.finfo(np.float64).maxexp


def _long(*arrays):
    return [np.asarray(v, np.float64).astype(np.longdouble) for v in arrays]


def _shifted(v, axes, offsets):
    """`v[i + offsets]`, with zeros beyond the ends."""
    result, to, source = np.zeros_like(v), [slice(None)] * v.ndim, [slice(None)] * v.ndim
    for axis, d in zip(axes, offsets, strict=True):
        to[axis] = slice(max(0, -d), v.shape[axis] - max(0, d))
        source[axis] = slice(max(0, d), v.shape[axis] - max(0, -d))
    result[tuple(to)] = v[tuple(source)]
    return result


def _sum(terms, axis=None):
    return terms.sum(axis), abs(terms).sum(axis)


def lrn(x, g, weights, alpha, beta, k, axes):
    """y, the scale and the gradients, with `scale = k + alpha * Σ weights * x**2`."""
    x, g, weights, alpha, beta, k = _long(x, g, weights, alpha, beta, k)
    offsets = np.array(list(np.ndindex(weights.shape))) - (np.array(weights.shape) - 1) // 2
    squares = [_shifted(x * x, axes, offset) for offset in offsets]
    energy = sum(w * v for w, v in zip(weights.flat, squares, strict=True))
    scale = k + alpha * energy
    safe = np.where(scale == 0, 1, scale)
    log = np.log(safe)
    power = np.where(scale == 0, 0, np.exp(-beta * log))
    y, direct = x * power, g * power
    dscale = -beta * direct * x / safe
    through_scales = [
        2 * alpha * w * x * _shifted(dscale, axes, -offset)
        for w, offset in zip(weights.flat, offsets, strict=True)
    ]
    dweights = np.array([_sum(alpha * dscale * v) for v in squares])
    return {
        "y": (y, abs(y)),
        "scale": (scale, scale),
        "x": _sum(np.stack([direct, *through_scales]), 0),
        "alpha": _sum(dscale * energy),
        "beta": (-(g * y * log).sum(), (abs(g * y) * (1 + abs(log))).sum()),  # the scale is rounded
        "k": _sum(dscale),
        "weights": tuple(dweights.T.reshape(2, *weights.shape)),
    }


def l2(x, g, axis, epsilon):
    """y, the norm and dx. No line may be all 0 unless epsilon is positive."""
    x, g = _long(x, g)
    norm = np.sqrt((x * x).sum(axis, keepdims=True))
    divisor = np.maximum(norm, epsilon)
    y = x / divisor
    along = np.where(norm < epsilon, 0, g * y)
    dx = (g - y * along.sum(axis, keepdims=True)) / divisor
    size = (abs(g) + abs(y) * abs(along).sum(axis, keepdims=True)) / divisor
    return {"y": (y, abs(y)), "norm": (norm, norm), "x": (dx, size)}


def grn(x, g, gamma, mask, epsilon):
    """y and the gradients, for one image of (positions, channels) and a beta of 0."""
    x, g, gamma = _long(x, g, gamma[None])
    counted = np.where(mask, x, 0)
    norm = np.sqrt((counted * counted).sum(0))
    divisor = norm.mean() + epsilon or 1
    relative, unit = norm / divisor, counted / np.where(norm == 0, 1, norm)
    gain, gain_size = 1 + gamma * relative, 1 + abs(gamma) * relative
    gx, gx_size = _sum(g * x, 0)
    direct, direct_size = gamma * gx / divisor, abs(gamma) * gx_size / divisor
    dnorm = direct - (direct * relative).mean()
    dnorm_size = direct_size + (direct_size * relative).mean()
    return {
        "y": (x * gain, abs(x) * gain_size),
        "x": (g * gain + unit * dnorm, abs(g) * gain_size + abs(unit) * dnorm_size),
        "gamma": (gx * relative, gx_size * relative),
        "beta": _sum(g, 0),
        "norm": (norm, norm),
        "sum_gx": (gx, gx_size),
    }


def assert_right(actual, expected, where, slack=1):
    """Each element is within 3e-6 of its terms (1e-13 in float64), plus one rounding in bfloat16.

    What is too large for the dtype is infinite, and what is near its least number may be 0.
    """
    value, size = expected
    info = jnp.finfo(actual.dtype)
    largest, least = _long(info.max, info.tiny)
    allowed = slack * (1e-13 if info.bits == 64 else 3e-6) * size + 16 * least
    if info.bits == 16:
        allowed = allowed + float(info.eps) / 2 * abs(value)
    (actual,) = _long(actual)
    overflows = np.isinf(actual) & (np.sign(actual) * value + allowed > largest)
    wrong = ~(overflows | (abs(actual - value) <= allowed))
    assert not wrong.any(), (
        f"{where}: {wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}: "
        f"{actual[wrong][0]!s} for {np.asarray(value)[wrong][0]!s}"
    )
