import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lrnjax
from tests import oracle
from tests.layers.cases import G, X
from tests.oracle import assert_close


def test_gaussian_weights():
    weights = lrnjax.gaussian_weights((4, 3), sigma=(1, 2))
    rows, columns = np.array([[-1], [0], [1], [2]]), np.array([-1, 0, 1])
    assert_close(weights / weights[1, 1], np.exp(-(rows**2) / 2 - columns**2 / 8))
    assert weights.sum() == pytest.approx(1)
    assert lrnjax.gaussian_weights(3, 1e-3).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    "size, sigma, message",
    [
        (0, 1, "size must be at least 1"),
        (3, 0, "sigma must be greater"),
        (3, (1, 2), "sigma must"),
        ((), 1, "size must"),
    ],
)
def test_bad_gaussian_weights(size, sigma, message):
    with pytest.raises(ValueError, match=message):
        lrnjax.gaussian_weights(size, sigma)


@pytest.mark.parametrize(
    "sigma",
    [
        np.array([1.0, 2.0]),
        jnp.array([1, 2]),
        [jnp.float32(1), 2],
        nnx.Param(jnp.array([1.0, 2.0])),
    ],
)
def test_any_concrete_sigma_gives_the_same_numpy_array(sigma):
    weights = lrnjax.gaussian_weights(np.array([4, 3]), sigma)
    assert isinstance(weights, np.ndarray)
    np.testing.assert_array_equal(weights, lrnjax.gaussian_weights((4, 3), (1, 2)), strict=True)


@pytest.mark.parametrize("sigma", [1.5, np.float32([0.7, 2.0])])
def test_the_gradient_of_sigma(sigma):
    def reference(sigma):
        rows, columns = np.broadcast_to(sigma, 2)
        bell = np.exp(-((np.c_[-1:3] / rows) ** 2 + (np.r_[-1:2] / columns) ** 2) / 2)
        return np.vdot(oracle.divisive(X, 9 * bell / bell.sum(), axis=(1, 2)), G)

    def loss(sigma):
        weights = 9 * lrnjax.gaussian_weights((4, 3), sigma)
        return jnp.vdot(lrnjax.divisive_norm(X, weights, axis=(1, 2)), G)

    assert_close(jax.jit(jax.grad(loss))(sigma), oracle.slope(reference, sigma), 3e-5)


def test_a_traced_sigma_may_vanish():
    weights = jax.jit(lambda sigma: lrnjax.gaussian_weights(3, sigma))
    for sigma in (0.0, 1e-30, jnp.bfloat16(0.01), 0):
        np.testing.assert_array_equal(weights(sigma), np.float32([0, 1, 0]), strict=True)
    slope = jax.jit(jax.grad(lambda sigma: weights(sigma)[0]))
    assert [float(slope(sigma)) for sigma in (0.0, 1e-30, 0.01)] == [0, 0, 0]
