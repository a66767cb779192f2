"""Each kernel is right for any finite input: every element, judged by its own size."""

import numpy as np
import pytest

import lrnjax
from lrnjax._ops.lrn import pallas as lrn_pallas
from tests import oracle
from tests.gpu.calls import describe
from tests.ptx import checks

CONSTANTS = [
    {"alpha": 1e-4, "beta": 0.75, "k": 1.0},
    {"alpha": 3.0, "beta": 0.5, "k": 0.0},
    {"alpha": 1e3, "beta": 0.3, "k": 1e-12},
    {"alpha": 1.0, "beta": 1.0, "k": 1e-35},  # these always compute in float64
    {"alpha": 2.0, "beta": -0.2, "k": 2.0},
]
TINY, LARGEST = np.finfo(np.float32).tiny, np.finfo(np.float32).max


def every_magnitude(channels):
    """Two rows of each size from 1e-37 to 1e37, which fill warps, and then rows that mix them."""
    sizes = np.repeat(10.0 ** np.arange(-37, 38, 2), 2)[:, None]
    values = oracle.random((len(sizes), channels), np.float64)
    even = np.float32(np.sign(values) * (1 + abs(values)) * sizes)
    return np.concatenate([even, oracle.mixed_magnitudes((52, channels), decades=37)])


def assert_right(actual, expected, terms=None):
    """Wherever float32 holds it, to within the smallest normal number, and elsewhere infinite."""
    terms = abs(expected) if terms is None else terms
    fits = terms < LARGEST / 2
    assert fits.mean() > 0.5
    oracle.assert_each_close(actual[fits], expected[fits], terms=terms[fits] + TINY / 3e-6)
    assert not np.isfinite(actual[abs(expected) > 2 * float(LARGEST)]).any()


@pytest.mark.parametrize("last", [True, False], ids=["last", "first"])
@pytest.mark.parametrize("constants", CONSTANTS, ids=str)
def test_lrn(run, constants, last):
    x = every_magnitude(64)
    x, kwargs = x if last else x.T.copy(), constants | {"axis": int(last), "size": 4}
    g = checks.cotangent(x)
    op = describe(lrnjax.local_response_norm, x, **kwargs)
    forward, backward = checks.passes(run, lrn_pallas, op, x)
    y, (scale,) = forward(save=True)
    expected_y, expected_scale, dx = oracle.lrn_all(x, g, **kwargs)
    assert_right(y, expected_y)
    assert_right(scale, expected_scale)
    terms = oracle.dx_terms(oracle.lrn_step, x, g, **kwargs)
    for residuals in [(scale,), ()]:
        assert_right(backward(residuals, g)[1], dx, terms)


@pytest.mark.parametrize("gain", [1e-30, 1e30])
def test_lrn_with_extreme_cotangents(run, gain):
    checks.check_lrn(run, oracle.random((8, 16)) * np.float32(1e3), ["cached"], gain=gain)


@pytest.mark.parametrize("pool_first", [False, True])
@pytest.mark.parametrize("magnitude", [1e-25, 1e25])
def test_the_fused_lrn_pool(run, magnitude, pool_first):
    x = oracle.random((1, 5, 5, 24)) * np.float32(magnitude)
    kwargs = {"beta": 0.25, "k": 0.0, "relu": True, "pool_first": pool_first}
    checks.check_pool(run, x, close=oracle.assert_each_close, **kwargs)


@pytest.mark.parametrize(("axis", "epsilon"), [(1, 0.0), (0, 1e-12), (1, 100.0)])
def test_l2(run, axis, epsilon):
    x = every_magnitude(64)
    x[-1] = LARGEST * np.sign(x[-1])  # its norm overflows
    x = x if axis else x.T.copy()
    g = checks.cotangent(x)
    y, norm, dx = checks.run_l2(run, x, g, axis=axis, epsilon=epsilon)
    expected_y, expected_norm, expected_dx = oracle.l2_all(x, g, axis=axis, epsilon=epsilon)
    assert_right(y, expected_y)
    assert_right(norm, expected_norm)
    assert_right(dx, expected_dx, abs(expected_dx).max(axis, keepdims=True) + 0 * expected_dx)
