"""LRN, L2 and GRN in a type whose exponent holds any square: float64, or longdouble for float64.

Each result is a pair: its value, and the sum of the sizes of the terms that may cancel in it.
"""

import itertools

import jax.numpy as jnp
import numpy as np

# On some platforms a longdouble is only a float64.
COVERS_FLOAT64 = np.finfo(np.longdouble).maxexp > np.finfo(np.float64).maxexp


def _widen(x, *others):
    wide = np.longdouble if x.dtype == np.float64 else np.float64
    return [np.asarray(v, np.float64).astype(wide) for v in (x, *others)]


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


def lrn(x, g, weights, alpha, beta, k, axes, before=None):
    """y, the scale and the gradients, with `scale = k + alpha * Σ weights * x**2`."""
    x, g, weights, alpha, beta, k = _widen(x, g, weights, alpha, beta, k)
    before = (np.array(weights.shape) - 1) // 2 if before is None else before
    offsets = np.array(list(np.ndindex(weights.shape))) - before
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
    x, g = _widen(x, g)
    norm = np.sqrt((x * x).sum(axis, keepdims=True))
    divisor = np.maximum(norm, epsilon)
    y = x / divisor
    along = np.where(norm < epsilon, 0, g * y)
    dx = (g - y * along.sum(axis, keepdims=True)) / divisor
    size = (abs(g) + abs(y) * abs(along).sum(axis, keepdims=True)) / divisor
    return {"y": (y, abs(y)), "norm": (norm, norm), "x": (dx, size)}


def grn(x, g, gamma, beta, mask, axis, epsilon):
    """y and the gradients. The first axis of x is the batch, and one of the other two is space."""
    space = 3 - axis
    x, g, gamma, beta = _widen(x, g, *(np.expand_dims(v, (0, space)) for v in (gamma, beta)))
    counted = x if mask is None else np.where(mask, x, 0)
    norm = np.sqrt((counted * counted).sum(space, keepdims=True))
    divisor = norm.mean(axis, keepdims=True) + epsilon
    divisor = np.where(divisor == 0, 1, divisor)
    relative, unit = norm / divisor, counted / np.where(norm == 0, 1, norm)

    def y_and_dx(x, g, gamma, beta, unit, sign):
        gain = 1 + gamma * relative
        direct = gamma * (g * x).sum(space, keepdims=True) / divisor
        dnorm = direct + sign * (direct * relative).mean(axis, keepdims=True)
        return x * gain + beta, g * gain + unit * dnorm

    y, dx = y_and_dx(x, g, gamma, beta, unit, -1)
    y_size, dx_size = y_and_dx(*map(abs, (x, g, gamma, beta, unit)), 1)
    return {
        "y": (y, y_size),
        "x": (dx, dx_size),
        "gamma": _sum(g * x * relative, (0, space)),
        "beta": _sum(g, (0, space)),
        "norm": (norm, norm),
        "sum_gx": _sum(g * x, (0, space)),
    }


def assert_right(actual, expected, where, slack=1):
    """Each element is within 3e-6 of its terms (1e-13 in float64), plus one rounding in 16 bits.

    What is too large for the dtype is infinite, and what is near its least number may be 0.
    """
    value, size = expected
    info = jnp.finfo(actual.dtype)
    allowed = slack * (1e-13 if info.bits == 64 else 3e-6) * size
    if info.bits == 16:
        allowed = allowed + float(info.eps) / 2 * abs(value) + float(info.smallest_subnormal) / 2
    if actual.dtype != np.float16:
        allowed = allowed + 16 * float(info.tiny)
    (actual,) = _widen(actual)
    assert actual.shape == np.shape(value)
    overflows = np.isinf(actual) & (np.sign(actual) * value + allowed > float(info.max))
    wrong = ~(overflows | (abs(actual - value) <= allowed))
    assert not wrong.any(), (
        f"{where}: {wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}: "
        f"{actual[wrong][0]!s} for {np.asarray(value)[wrong][0]!s}"
    )


def assert_all_right(runs, expected):
    """`runs` is from `on_each_isa`. Each call gives a list of dicts, with the oracle's names."""
    for isa, calls in runs:
        for i, (results, right) in enumerate(zip(calls, expected, strict=True)):
            for name, actual in itertools.chain(*map(dict.items, results)):
                assert_right(actual, right[name], f"{name} of call {i} on {isa}")
