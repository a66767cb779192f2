"""Comparisons of a result with the oracle's."""

import jax.numpy as jnp
import numpy as np


def _compare(actual, expected, tolerance, magnitude):
    dtype = np.dtype(actual.dtype)
    actual = np.asarray(actual, np.float64)
    assert actual.shape == expected.shape
    if tolerance is None:
        tolerance = 1e-13 if dtype == np.float64 else 3e-6
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    allowed = tolerance * magnitude
    if dtype.itemsize == 2:
        info = jnp.finfo(dtype)
        allowed = allowed + float(info.smallest_subnormal) / 2 + float(info.eps) / 2 * abs(expected)
    with np.errstate(invalid="ignore"):
        wrong = finite & ~(abs(actual - expected) <= allowed)
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong. The first, at {first}, is "
            f"{actual[first]:.9g}, and should be within "
            f"{np.broadcast_to(allowed, wrong.shape)[first]:.3g} of {expected[first]:.9g}"
        )


def assert_close(actual, expected, tolerance=None):
    """Within 3e-6 of the largest value (1e-13 in float64), plus one rounding in 16-bit types.

    NaNs and infinities must be in the same places.
    """
    expected = np.asarray(expected, np.float64)
    _compare(actual, expected, tolerance, abs(expected[np.isfinite(expected)]).max(initial=0))


def assert_each_close(actual, expected, tolerance=None, *, terms=None):
    """As `assert_close`, but each element is judged against its own size.

    Where an element is a sum that may cancel, `terms` gives the sum of its terms' sizes instead.
    """
    expected = np.asarray(expected, np.float64)
    _compare(actual, expected, tolerance, abs(expected) if terms is None else terms)


def dx_terms(step, x, g, *args, **kwargs):
    """`terms` for the dx of an operator that divides x by a function of its neighbours' sizes.

    `step` is the operator's oracle, such as `lrn_step`.
    """
    x, g = abs(np.float64(x)), abs(np.float64(g))
    y, gradients = step(x, g, *args, **kwargs)
    direct = np.where(x == 0, gradients["x"], g * y / np.where(x == 0, 1, x))
    through_divisor = gradients["x"] - direct
    return direct + abs(through_divisor)


def slope(f, value, step=1e-6):
    """The gradient of a scalar function, by central differences."""
    value = np.asarray(value, np.float64)
    steps = step * np.eye(value.size).reshape(-1, *value.shape)
    return np.reshape([(f(value + h) - f(value - h)) / (2 * step) for h in steps], value.shape)
