"""`generalized_divisive_norm`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

import lrnjax
from lrnjax import generalized_divisive_norm as gdn
from tests import oracle

SHAPE = (2, 4, 3, 6)


def expected_y(x, gamma, beta, inverse=False, axis=-1):
    x = np.moveaxis(np.asarray(x, np.float64), axis, -1)
    root = np.sqrt(beta + (x[..., :, None] ** 2 * np.asarray(gamma, np.float64)).sum(-2))
    return np.moveaxis(x * root if inverse else x / root, -1, axis)


def arguments(shape=SHAPE, axis=-1, dtype=np.float32):
    n = shape[axis]
    gamma, beta = abs(oracle.random((n, n), seed=1)), 0.5 + abs(oracle.random(n, seed=2))
    return {"x": oracle.random(shape, dtype), "gamma": gamma, "beta": beta}


def step(point, g, **kwargs):
    y, pullback = jax.vjp(lambda point: gdn(**point, **kwargs), point)
    return y, pullback(g)[0]


def check(point, g, y, grads, **kwargs):
    def loss(name, value):
        return (expected_y(**point | {name: value}, **kwargs) * np.asarray(g, np.float64)).sum()

    oracle.assert_close(y, expected_y(**point, **kwargs))
    for name, grad in grads.items():
        assert grad.dtype == point[name].dtype
        slope = oracle.slope(functools.partial(loss, name), point[name])
        oracle.assert_close(grad, slope, tolerance=1e-8 if grad.dtype == np.float64 else None)


@pytest.mark.parametrize(
    ("shape", "axis", "inverse", "dtype"),
    [
        (SHAPE, -1, False, np.float32),
        (SHAPE, 1, True, np.float32),
        ((5,), 0, False, np.float32),
        (SHAPE, 2, False, jnp.bfloat16),
        (SHAPE, -1, True, np.float16),
    ],
)
def test_values_and_every_gradient(shape, axis, inverse, dtype):
    point, g = arguments(shape, axis, dtype), oracle.random(shape, dtype, seed=3)
    y, grads = jax.jit(functools.partial(step, axis=axis, inverse=inverse))(point, g)
    assert y.dtype == dtype
    check(point, g, y, grads, axis=axis, inverse=inverse)


def test_float64(x64):
    point = jax.tree.map(lambda v: v.astype(np.float64), arguments())
    g = oracle.random(SHAPE, np.float64, seed=3)
    check(point, g, *jax.jit(step)(point, g))


def test_integers_a_scalar_beta_and_squares_beyond_float16():
    gamma = np.array([[1, 0], [2, 1]])
    for x in (np.array([3, 4]), np.array([3e3, 4e3], np.float16)):
        oracle.assert_close(gdn(x, gamma, 2), expected_y(x, gamma, 2))


@pytest.mark.parametrize("inverse", [False, True])
def test_a_root_of_zero(inverse):
    point = arguments() | {"beta": np.zeros(6, np.float32)}
    point["x"][0] = 0
    y, grads = jax.jit(functools.partial(step, inverse=inverse))(point, oracle.random(SHAPE))
    assert not y[0].any() and not grads["x"][0].any()
    assert all(np.isfinite(grad).all() for grad in grads.values())


def test_the_backward_pass_keeps_two_arrays():
    saved = jax.eval_shape(lambda *args: jax.vjp(gdn, *args)[1], *arguments().values())
    assert sum(v.size == np.prod(SHAPE) for v in jax.tree.leaves(saved)) == 2


def test_taylor_series_when_plain_is_preferred():
    x, gamma, beta = arguments((5,)).values()
    with lrnjax.prefer_implementation("plain"), jax.numpy_rank_promotion("allow"):
        _, (dy,) = jet.jet(lambda x: gdn(x, gamma, beta), [x], [[x]])
    ends = [expected_y(x * np.float64(1 + h), gamma, beta) for h in (1e-6, -1e-6)]
    oracle.assert_close(dy, (ends[0] - ends[1]) / 2e-6)


@pytest.mark.parametrize(
    ("axis", "spec"), [(-1, ("a", "b")), (-1, ("a", None, None, "b")), (1, ("a", "b")), (-1, ())]
)
def test_explicit_sharding_with_split_parameters(axis, spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    point, g = arguments(axis=axis), oracle.random(SHAPE, seed=3)
    specs = {"x": jax.P(*spec), "gamma": jax.P("a", "b"), "beta": jax.P("a")}
    with jax.set_mesh(mesh):
        placed = jax.device_put(point, specs)
        y, grads = jax.jit(functools.partial(step, axis=axis))(
            placed, jax.device_put(g, specs["x"])
        )
    assert y.sharding.is_equivalent_to(placed["x"].sharding, y.ndim)
    check(point, g, y, grads, axis=axis)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gamma": np.ones(6)}, ValueError, r"gamma must have shape \(6, 6\).* got \(6,\)"),
        ({"gamma": -np.eye(6)}, ValueError, "gamma must be finite and at least 0, got -1.0"),
        ({"gamma": "eye"}, TypeError, "gamma must be an array"),
        ({"beta": np.ones(5)}, ValueError, r"beta must have shape \(6,\).* got \(5,\)"),
        ({"beta": np.nan}, ValueError, "beta must be finite and at least 0, got nan"),
        ({"inverse": "no"}, TypeError, "inverse must be a static True or False"),
        ({"axis": 4}, ValueError, "axis must be from -4 to 3"),
        ({"axis": (1, 2)}, TypeError, "axis must be an integer"),
    ],
)
def test_bad_arguments_are_named_under_jit_too(change, error, message):
    point = arguments() | change
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda x: gdn(x, **point), point.pop("x"))
