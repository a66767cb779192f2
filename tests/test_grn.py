"""`global_response_norm`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import lrnjax


def arguments(channels=4):
    gamma, beta = oracle.random((2, channels), seed=1)
    return {"x": oracle.random((2, 5, 3, 4)), "gamma": gamma, "beta": beta}


@pytest.mark.parametrize(
    ("channels", "kwargs"), [(4, {}), (5, {"axis": 1, "epsilon": 2}), (4, {"spatial_axes": 1})]
)
def test_values_and_every_gradient(channels, kwargs):
    point, g = arguments(channels), oracle.random((2, 5, 3, 4), seed=2)
    y, pullback = jax.vjp(lambda point: lrnjax.global_response_norm(**point, **kwargs), point)
    oracle.assert_close(y, oracle.grn(**point, **kwargs))

    def loss(name, value):
        return (oracle.grn(**point | {name: value}, **kwargs) * g).sum()

    for name, grad in pullback(g)[0].items():
        oracle.assert_close(grad, oracle.slope(functools.partial(loss, name), point[name]))


@pytest.mark.parametrize(("dtype", "size"), [(np.float16, 300), (np.float32, 1e25)])
def test_squares_beyond_the_dtype(dtype, size):
    point = arguments()
    point["x"] = (point["x"] * size).astype(dtype)
    y = lrnjax.global_response_norm(**point)
    assert y.dtype == dtype
    oracle.assert_close(y, oracle.grn(**point))


@pytest.mark.parametrize("zero", [np.s_[..., 1], np.s_[0]], ids=["channel", "image"])
def test_gradients_are_finite_at_zero(zero):
    point = arguments()
    point["x"][zero] = 0
    grads = jax.grad(lambda point: lrnjax.global_response_norm(**point).sum())(point)
    assert all(jnp.isfinite(grad).all() for grad in grads.values())
    np.testing.assert_array_equal(grads["x"][zero], 1)  # from the residual connection alone


def test_a_checkpoints_shapes_and_scalars():
    x, gamma, _ = arguments().values()
    y = lrnjax.global_response_norm(x, gamma.reshape(1, 1, 1, 4), 0.5)
    oracle.assert_close(y, oracle.grn(x, gamma, [0.5]))
