"""`l2_normalize`, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.support import check_l2, skip_if_refused


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
@pytest.mark.parametrize(("shape", "axis"), [((3, 5, 7, 97), -1), ((3, 19, 13, 13), 1)])
def test_dtypes_and_layouts(implementation, x64, dtype, shape, axis):
    check_l2(implementation, oracle.random(shape, dtype), axis=axis)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((5,), 0),
        ((40, 3), 1),
        ((4, 5, 6, 3), (2, 1)),
        ((4, 5, 1, 6), (1, 3)),
        ((4, 5, 6), (0, 2)),
        ((4, 5, 6), (0, 1, 2)),
        ((2, 300_000), 1),
        ((100_000, 3), 0),
    ],
)
def test_axes(implementation, shape, axis):
    check_l2(implementation, oracle.random(shape), axis=axis)


@pytest.mark.parametrize("implementation", [None, "plain"])
def test_no_axes_leave_each_element_alone(implementation):
    x = np.float32([0, 3, 0, -8, 1e30, 0.125])
    f = functools.partial(lrnjax.l2_normalize, axis=(), epsilon=0.25, implementation=implementation)
    y, norm = f(x, return_norm=True)
    np.testing.assert_array_equal(y, [0, 1, 0, -1, 1, 0.5])
    np.testing.assert_array_equal(norm, abs(x))
    oracle.assert_close(jax.grad(lambda x: f(x).sum())(x), [4, 0, 4, 0, 0, 4])


def test_a_large_epsilon_clamps_some_norms(implementation):
    x = oracle.random((64, 4))
    assert 10 < (np.linalg.norm(x, axis=1) < 1.8).sum() < 54
    check_l2(implementation, x, epsilon=1.8)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("epsilon", [0, 1e-12])
def test_squares_beyond_float32(implementation, axis, epsilon):
    sizes = [1e-30 if epsilon == 0 else 1e-9, 1e-7, 1, 1e20, 5e37]
    x = np.moveaxis(np.outer(sizes, [3, 4]), 1, axis).astype(np.float32)
    y, norm = lrnjax.l2_normalize(
        x, axis=axis, epsilon=epsilon, return_norm=True, implementation=implementation
    )
    np.testing.assert_allclose(np.moveaxis(y, axis, 1), [[0.6, 0.8]] * 5, rtol=3e-7)
    np.testing.assert_allclose(norm.ravel(), 5 * np.array(sizes), rtol=3e-7)


def test_squares_beyond_float64(implementation, x64):
    x = np.outer([1e-200, 1e200], [3, 4])
    with skip_if_refused(implementation, lrnjax.l2_normalize, x):
        y = lrnjax.l2_normalize(x, epsilon=0, implementation=implementation)
    oracle.assert_close(y, [[0.6, 0.8]] * 2)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "epsilon", "slope"),
    [("float16", 1e-12, 0), ("float16", 0.25, 4), ("float32", 1e-12, 1e12), ("float32", 0, 0)],
)
@pytest.mark.parametrize("implementation", ["xla", "plain", "native", "pallas"], indirect=True)
def test_an_all_zero_pixel(implementation, axis, dtype, epsilon, slope):
    x = jnp.zeros((3, 3), dtype)
    f = functools.partial(
        lrnjax.l2_normalize, axis=axis, epsilon=epsilon, implementation=implementation
    )
    y, pullback = jax.vjp(f, x)
    assert not y.any()
    oracle.assert_close(pullback(jnp.ones_like(x))[0], np.full(x.shape, slope))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_stays_in_its_pixel(implementation, axis):
    x = oracle.random((7, 9))
    x[3, 4] = np.nan
    y, _ = check_l2(implementation, x, axis=axis)
    assert np.isnan(y).sum() == x.shape[axis]


def test_gradient_through_the_norm(implementation):
    x, h = oracle.random((4, 6)), oracle.random((4, 1), seed=1)
    f = functools.partial(lrnjax.l2_normalize, return_norm=True, implementation=implementation)
    dx = jax.grad(lambda x: (f(x)[1] * h).sum())(x)
    oracle.assert_close(dx, h * oracle.l2(x))


def test_the_residuals_are_x_and_the_norm():
    pullback = jax.eval_shape(lambda x: jax.vjp(lrnjax.l2_normalize, x)[1], jnp.ones((4, 6)))
    assert sorted(v.shape for v in jax.tree.leaves(pullback)) == [(4, 1), (4, 6)]


def test_a_very_long_norm_does_not_drift():
    check_l2(None, np.full((1_500_000, 2), 0.3, np.float32), axis=0)
