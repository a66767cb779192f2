"""`divisive_norm`: values, and gradients against central differences of the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import lrnjax

WINDOWS = pytest.mark.parametrize(
    ("sizes", "axis"),
    [((3,), -1), ((4,), 1), ((9,), 2), ((3, 2), (1, 2)), ((2, 3), (3, 1)), ((3, 2, 4), (1, 2, 3))],
)


@WINDOWS
def test_values_and_every_gradient(sizes, axis):
    x, g = oracle.random((2, 5, 3, 4)), oracle.random((2, 5, 3, 4), seed=1)
    point = {"x": x, "weights": np.abs(oracle.random(sizes, seed=2)), "beta": 0.6, "k": 1.5}
    y, pullback = jax.vjp(lambda point: lrnjax.divisive_norm(**point, axis=axis), point)
    oracle.assert_close(y, oracle.divisive(**point, axis=axis))

    def loss(name, value):
        return (oracle.divisive(**point | {name: value}, axis=axis) * g).sum()

    for name, grad in pullback(g)[0].items():
        oracle.assert_close(grad, oracle.slope(functools.partial(loss, name), point[name]))


@WINDOWS
def test_equal_weights_are_lrn(sizes, axis):
    x = oracle.random((2, 5, 3, 4))
    y = lrnjax.divisive_norm(x, np.full(sizes, 0.7), beta=0.75, axis=axis)
    oracle.assert_close(y, oracle.lrn(x, sizes, alpha=0.7, axis=axis, reduction="sum"))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float64])
def test_the_result_has_the_dtype_of_x(x64, dtype):
    x, weights = oracle.random((4, 9), dtype), np.float32([0.5, 1, 2])
    y = lrnjax.divisive_norm(x, weights)
    assert y.dtype == dtype
    oracle.assert_close(y, oracle.divisive(x, weights))


def test_the_residuals_are_x_and_the_scale():
    x, weights = jnp.ones((4, 9), jnp.bfloat16), jnp.ones(3)
    pullback = jax.eval_shape(lambda *args: jax.vjp(lrnjax.divisive_norm, *args)[1], x, weights)
    kept = sorted(v.dtype.name for v in jax.tree.leaves(pullback) if v.size > 3)
    assert kept == ["bfloat16", "float32"]


@pytest.mark.parametrize("shape", [(2, 4), (0, 4)])
def test_a_zero_scale_gives_zero_gradients(shape):
    point = {"x": jnp.zeros(shape), "weights": jnp.ones(3), "beta": 0.5, "k": 0.0}
    grads = jax.grad(lambda point: lrnjax.divisive_norm(**point).sum())(point)
    assert not any(grad.any() for grad in grads.values())
