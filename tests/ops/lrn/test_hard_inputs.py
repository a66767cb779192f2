"""The kinds of input on which other LRNs fail, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.support import check_lrn, skip_if_refused

NAN, INF = np.nan, np.inf

# x, then size, before, alpha, beta and k for reduction="sum", then y worked out from the formula.
FAULTS = {
    "a running sum cancels": (
        [3e4, 100, 0, 0, 0, 1, 1, 1],
        (3, 1, 1, 0.75, 1),
        [3e4 / 900010001**0.75, 100 / 900010001**0.75, 0, 0, 0, 3**-0.75, 4**-0.75, 3**-0.75],
    ),
    "a NaN leaves its window": ([NAN, 1, 1, 1], (3, 1, 1, 1, 1), [NAN, NAN, 1 / 4, 1 / 3]),
    "an infinity leaves its window": ([INF, 1, 1, 1], (3, 1, 1, 1, 1), [NAN, 0, 1 / 4, 1 / 3]),
    "an even window leans back": ([1, 2, 4], (2, 1, 0.5, 1, 0), [2, 0.8, 0.4]),
    "an even window leans on": ([1, 2, 4], (2, 0, 0.5, 1, 0), [0.4, 0.2, 0.5]),
    "the window is wider than the axis": ([3, 4], (9, 4, 1, 0.5, 0), [0.6, 0.8]),
    "size is taken as a radius": ([1] * 5, (5, 2, 1, 1, 1), [1 / 4, 1 / 5, 1 / 6, 1 / 5, 1 / 4]),
    "k is dropped": ([1], (1, 0, 1, 1, 2), [1 / 3]),
    "the sign is lost": ([-3, 0, 3], (3, 1, 1, 1, 1), [-0.3, 0, 0.3]),
    "beta is negative": ([1, 2, 3], (3, 1, 1, -1, 1), [6, 30, 42]),
    "x is 0": ([0, 1, 2], (3, 1, 1, 1, 1), [0, 1 / 6, 1 / 3]),
}

# Enough lines, along the axis or across it, for the kernels' vector and unrolled paths.
in_both_layouts = pytest.mark.parametrize("axis", [1, 0], ids=["last", "first"])


def lines(values, axis, dtype=np.float32):
    return np.moveaxis(np.tile(np.asarray(values, dtype), (640, 1)), 1, axis)


@in_both_layouts
@pytest.mark.parametrize("fault", FAULTS)
def test_known_faults(implementation, fault, axis):
    x, (size, before, alpha, beta, k), expected = FAULTS[fault]
    kwargs = {"before": before, "alpha": alpha, "beta": beta, "k": k, "reduction": "sum"}
    y, _ = check_lrn(implementation, lines(x, axis), size, axis=axis, **kwargs)
    np.testing.assert_allclose(y, lines(expected, axis), rtol=3e-6)  # the small values too


@pytest.mark.parametrize(("reduction", "k", "middle"), [("sum", 2, 23.2368), ("mean", 1, 59.4604)])
def test_the_alexnet_paper_and_caffe_differ(implementation, reduction, k, middle):
    y, _ = check_lrn(implementation, lines([100] * 5, 1), 5, k=k, reduction=reduction)
    assert y[0, 2] == pytest.approx(middle, abs=1e-4)


@pytest.mark.parametrize(
    ("x", "size", "first", "second"),
    [([2], 1, [-3 / 25], [4 / 125]), ([0, 1, 2], 3, [1 / 2, 0, -1 / 6], [-5 / 9, -11 / 18, 1 / 9])],
)
def test_derivatives_worked_out_by_hand(implementation, x, size, first, second):
    kwargs = {"alpha": 1, "beta": 1, "reduction": "sum", "implementation": implementation}
    grad = jax.grad(lambda x: lrnjax.local_response_norm(x, size, **kwargs).sum())
    x = jnp.array(x, jnp.float32)
    for actual, expected in zip(jax.jvp(grad, [x], [x * 0 + 1]), (first, second), strict=True):
        oracle.assert_close(actual, expected)


@pytest.mark.parametrize("axis", [0, 2, (0, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_bad_value_stays_in_its_window(implementation, axis, bad):
    x = oracle.random((9, 40, 33))
    x[0, 0, 0] = x[4, 20, 32] = x[-1, 21, 0] = bad
    check_lrn(implementation, x, 3, alpha=2.0, axis=axis)


@in_both_layouts
def test_squares_that_overflow_float16(implementation, axis):
    y, _ = check_lrn(implementation, lines([300] * 5, axis, np.float16), 5, axis=axis)
    assert y.min() == pytest.approx(300 * 10**-0.75, rel=5e-4)


@in_both_layouts
@pytest.mark.parametrize("beta", [0.75, 0.5, 0.6, 1])
def test_squares_that_overflow_float32_give_zero(implementation, axis, beta):
    x = lines([1e30, 1, 0, 0, 2], axis)
    kwargs = {"alpha": 3, "beta": beta, "axis": axis, "implementation": implementation}
    expected_dx = [0, 0, 2**-beta, 5**-beta, 5**-beta * (1 - 8 / 5 * beta)]

    def step(x, g, cache_scale):
        f = functools.partial(lrnjax.local_response_norm, size=3, cache_scale=cache_scale, **kwargs)
        y, pullback = jax.vjp(f, x)
        return y, *pullback(g)

    for y, dx in jax.jit(lambda *a: [step(*a, True), step(*a, False)])(x, np.ones_like(x)):
        oracle.assert_close(y, lines([0, 0, 0, 0, 2 * 5**-beta], axis))
        oracle.assert_close(dx, lines(expected_dx, axis))


def test_alpha_zero_ignores_squares_that_overflow(implementation):
    check_lrn(implementation, lines([1e30, 1, -2], 1), 3, alpha=0, k=2)


@in_both_layouts
@pytest.mark.parametrize("beta", [0.75, 0.6, 0, -1])
def test_k_zero_on_an_all_zero_window(implementation, axis, beta):
    x = lines([0, 0, 0, 0, 1, 2], axis)
    y, dx = check_lrn(implementation, x, 3, alpha=1, beta=beta, k=0, axis=axis)
    assert not np.take(y, range(3), axis).any() and not np.take(dx, range(3), axis).any()


@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0), (2, 0, 3)])
def test_empty_arrays(implementation, shape):
    check_lrn(implementation, np.zeros(shape, np.float16), 3)
    y, norm = lrnjax.l2_normalize(np.zeros(shape), return_norm=True, implementation=implementation)
    assert (y.shape, norm.shape, norm.any()) == (shape, (*shape[:-1], 1), False)


@pytest.mark.parametrize("size", [10**6, 10**15])
def test_a_huge_size_divides_alpha_but_builds_nothing(implementation, size):
    check_lrn(implementation, oracle.random((3, 8)), size, alpha=float(size))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64, bool])
def test_integer_images(implementation, dtype):
    x = np.random.default_rng(0).integers(0, 256, (4, 8)).astype(dtype)
    y = lrnjax.local_response_norm(x, alpha=1.0, implementation=implementation)
    assert y.dtype == np.float32
    oracle.assert_close(y, oracle.lrn(x, alpha=1.0))


def test_numpy_scalars_do_not_widen_the_result(implementation, x64):
    kwargs = {"alpha": np.float64(2), "beta": np.float16(0.75), "k": np.int8(2)}
    x = oracle.random((4, 8), np.float16)
    y = lrnjax.local_response_norm(
        x,
        np.int64(4),
        axis=np.int32(1),
        before=np.uint8(2),
        implementation=implementation,
        **kwargs,
    )
    assert y.dtype == np.float16
    oracle.assert_close(y, oracle.lrn(x, 4, alpha=2, k=2, before=2))


@pytest.mark.parametrize("beta", [0.75, 0.5, 0.6])
def test_a_traced_k_that_makes_the_scale_negative_shows_as_nan(implementation, beta):
    f = functools.partial(lrnjax.local_response_norm, beta=beta, implementation=implementation)
    with skip_if_refused(
        implementation, lrnjax.local_response_norm, jnp.ones(3), k=jnp.array(-1.0)
    ):
        y, pullback = jax.vjp(jax.jit(lambda x, k: f(x, k=k)), jnp.ones(3), -1.0)
    assert np.isnan(y).all() and np.isnan(pullback(jnp.ones(3))[0]).all()
