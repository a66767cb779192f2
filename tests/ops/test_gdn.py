"""`generalized_divisive_norm`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax import generalized_divisive_norm as gdn
from lrnjax._core import taps
from tests import oracle
from tests.family import run

SHAPE = (2, 4, 3, 6)
GDN1 = {"alpha": 1, "epsilon": 1}


def arguments(shape=SHAPE, axis=-1, dtype=np.float32, window=(), depthwise=False):
    n = shape[axis]
    gamma = abs(oracle.random((*window, 1 if depthwise else n, n), seed=1))
    beta = 0.5 + abs(oracle.random(n, seed=2))
    return {"x": oracle.random(shape, dtype), "gamma": gamma, "beta": beta}


def step(point, g, implementation=None, **options):
    """y, and a gradient for everything in `point`."""

    def both(point, g):
        y, pullback = jax.vjp(lambda point: gdn(**point, **options), point)
        return y, pullback(g)[0]

    with lrnjax.prefer_implementation(implementation):
        return run(both, point, g)


def check(point, implementation=None, **options):
    x = point["x"]
    g = oracle.random(x.shape, x.dtype, seed=3) + x / 2  # so that a scalar's sum does not cancel
    y, grads = step(point, g, implementation, **options)
    expected_y, expected = oracle.gdn_step(g=g, **point, **options)
    assert y.dtype == x.dtype
    oracle.assert_close(y, expected_y)
    for name, grad in grads.items():
        assert grad.dtype == point[name].dtype
        oracle.assert_close(grad, expected[name])
    return y


def test_the_oracles_gradients_are_the_slopes_of_its_values():
    point = arguments((2, 4, 3), window=(2,)) | {"alpha": 1.5, "epsilon": 0.7}
    g = oracle.random((2, 4, 3), seed=3)
    for name, grad in oracle.gdn_step(g=g, **point, padding="edge")[1].items():

        def loss(value, name=name):
            return np.vdot(oracle.gdn(**point | {name: value}, padding="edge"), g)

        oracle.assert_close(grad, oracle.slope(loss, point[name]), 1e-7)


def test_tensorflow_compressions_default():
    y = gdn(np.float32([3, -4]), np.eye(2) / 10, 1.0, **GDN1)
    oracle.assert_close(y, [3 / 1.3, -4 / 1.4])


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "options"),
    [
        (SHAPE, -1, np.float32, GDN1),
        (SHAPE, 1, np.float32, {"inverse": True}),
        ((5,), 0, np.float32, {"inverse": True, **GDN1}),
        (SHAPE, 2, jnp.bfloat16, {}),
        (SHAPE, -1, np.float16, {"inverse": True, "alpha": 0.7, "epsilon": 1.5}),
    ],
)
@pytest.mark.parametrize("implementation", [None, "plain"])
def test_values_and_every_gradient_with_one_rounding(shape, axis, dtype, options, implementation):
    check(arguments(shape, axis, dtype), implementation, axis=axis, **options)


@pytest.mark.parametrize(
    ("shape", "axis", "window", "depthwise", "padding"),
    [
        (SHAPE, -1, (2, 3), False, "reflect"),
        (SHAPE, 1, (3, 4), False, "zeros"),
        (SHAPE, 1, (2,), False, "edge"),  # an axis follows the window's
        ((4, 3), -1, (11,), False, "symmetric"),  # no batch, and a window wider than its axis
        ((3, 2, 3, 2), -1, (2, 2, 2), False, "zeros"),
        (SHAPE, -1, (2, 3), True, "zeros"),
        (SHAPE, 1, (8, 2), True, "wrap"),
    ],
)
def test_windows(shape, axis, window, depthwise, padding):
    point = arguments(shape, axis, window=window, depthwise=depthwise)
    check(point, axis=axis, padding=padding, **GDN1)


def test_one_window_for_every_channel():
    check(arguments() | {"gamma": abs(oracle.random((3, 2, 1, 1)))}, epsilon=np.float32(0.01))


def test_a_depthwise_window_with_too_many_taps_to_unroll(monkeypatch):
    monkeypatch.setattr(taps, "_MOST_UNROLLED", 2)
    check(arguments((1, 7, 6, 2), window=(3, 4), depthwise=True))


def test_float64_with_traced_exponents(x64):
    point = arguments(window=(3, 2), depthwise=True) | {"alpha": 1.5, "epsilon": 0.7}
    check(jax.tree.map(np.float64, point), inverse=True)


def test_second_derivatives_in_every_argument(x64):
    point = jax.tree.map(np.float64, arguments((3, 4)) | {"alpha": 1.5, "epsilon": 0.7})
    g = oracle.random((3, 4), np.float64, seed=3)
    slope = jax.grad(lambda point: jnp.vdot(gdn(**point), g))
    curvature = run(lambda point: jax.jvp(slope, [point], [point])[1], point)
    above, below = (
        oracle.gdn_step(g=g, **{name: v * factor for name, v in point.items()})[1]
        for factor in (1 + 1e-6, 1 - 1e-6)
    )
    for name, actual in curvature.items():
        oracle.assert_close(actual, (above[name] - below[name]) / 2e-6, 1e-7)


def test_integers_a_scalar_beta_and_squares_beyond_float16():
    gamma = np.array([[1, 0], [2, 1]])
    for x in (np.array([3, 4]), np.array([3e3, 4e3], np.float16)):
        oracle.assert_close(gdn(x, gamma, 2), oracle.gdn(x, gamma, 2))


@pytest.mark.parametrize(("shape", "window"), [((0, 3), ()), ((2, 0, 3), (3,)), ((2, 0), ())])
def test_an_empty_input(shape, window):
    point = arguments(shape, window=window)
    y, grads = step(point, point["x"], padding="reflect")
    assert y.shape == shape and not grads["gamma"].any()


@pytest.mark.parametrize("options", [{}, GDN1, {"epsilon": 0.7}])
@pytest.mark.parametrize("inverse", [False, True])
def test_a_divisor_of_zero(inverse, options):
    point = arguments() | {"beta": np.zeros(6, np.float32)}
    point["x"][0] = 0
    point["gamma"][:, 2] = 0

    def curvature(point):
        slope = jax.grad(lambda point: gdn(**point, **options, inverse=inverse).sum())
        return jax.jvp(slope, [point], [jax.tree.map(jnp.ones_like, point)])

    y, grads = step(point, oracle.random(SHAPE), inverse=inverse, **options)
    assert not y[0].any() and not y[..., 2].any() and not grads["x"][0].any()
    assert all(np.isfinite(v).all() for v in jax.tree.leaves((grads, run(curvature, point))))


@pytest.mark.parametrize("implementation", [None, "plain"])
@pytest.mark.parametrize("alpha", [0.5, 1.0])
def test_every_gradient_is_right_at_zero(alpha, implementation):
    point = arguments() | {"alpha": np.float32(alpha), "epsilon": np.float32(0.7)}
    point["x"] = np.maximum(point["x"], 0)
    check(point, implementation)


@pytest.mark.parametrize(
    ("size", "gamma", "cotangent", "options"),
    [
        (1e17, np.ones((2, 2)), 1e-3, {}),
        (1e18, np.ones((2, 2)), 1e-15, {}),
        (1e-19, np.ones((2, 2)), 1e-3, {}),
        (1e2, np.full((2, 2), 1e30), 1e-3, {}),
        (1e12, np.ones((2, 2)), 1e-6, {"epsilon": 1}),
        (1e11, np.ones((2, 2)), 1e-6, {"alpha": 3, "epsilon": 0.4}),
        (1e17, np.ones((3, 2, 2)), 1e-6, {}),
        (1e17, np.ones((3, 1, 2)), 1e-6, {}),
    ],
)
def test_gradients_hold_where_the_scales_cotangent_leaves_the_range(
    size, gamma, cotangent, options
):
    x, g = np.float32([[6, 8], [5, 7]]) * np.float32(size), np.float32([[cotangent, 0], [0, 0]])
    point = {"x": x, "gamma": np.float32(gamma)}
    grads = step(point, g, beta=0, **options)[1]
    expected = oracle.gdn_step(x, g, gamma, 0, **options)[1]
    oracle.assert_each_close(grads["x"], expected["x"])
    if gamma.max() == 1:  # or its gradient is below the range
        oracle.assert_each_close(grads["gamma"], expected["gamma"])


@pytest.mark.parametrize(("window", "options"), [((), {}), ((), GDN1), ((2, 3), {"epsilon": 0.7})])
def test_each_element_of_mixed_magnitudes(window, options):
    point = arguments(window=window) | {"x": oracle.mixed_magnitudes(SHAPE, decades=9)}
    point["gamma"] *= point["gamma"] > 1  # so that a large element does not dominate every sum
    g = oracle.random(SHAPE, seed=3)
    y, grads = step(point, g, **options)
    expected_y, expected = oracle.gdn_step(g=g, **point, **options)
    oracle.assert_each_close(y, expected_y)
    terms = oracle.dx_terms(oracle.gdn_step, g=g, **point, **options)
    oracle.assert_each_close(grads["x"], expected["x"], terms=terms)


@pytest.mark.parametrize("depthwise", [False, True])
def test_a_nan_or_an_infinity_stays_inside_its_window(depthwise, x64):
    point = jax.tree.map(np.float64, arguments((2, 9, 4), window=(3,), depthwise=depthwise))
    point["x"][:, 4, 1] = np.nan, np.inf
    g = oracle.random((2, 9, 4), np.float64, seed=3)
    y, grads = step(point, g)
    with np.errstate(all="ignore"):
        expected_y, expected = oracle.gdn_step(g=g, **point)
    oracle.assert_close(y, expected_y)
    beyond = np.ones((2, 9, 4), bool)
    beyond[:, 2:7, 1 if depthwise else slice(None)] = False
    oracle.assert_close(np.asarray(grads["x"])[beyond], expected["x"][beyond])


@pytest.mark.parametrize("options", [{}, {"inverse": True}, {"alpha": 1.5, "epsilon": 0.7}])
def test_the_backward_pass_keeps_two_arrays(options):
    f = functools.partial(gdn, **options)
    saved = jax.eval_shape(lambda *args: jax.vjp(f, *args)[1], *arguments().values())
    assert sum(v.size == np.prod(SHAPE) for v in jax.tree.leaves(saved)) <= 2


@pytest.mark.parametrize(
    ("axis", "spec", "window", "depthwise"),
    [
        (-1, ("a", None, None, "b"), (), False),
        (1, ("a", "b"), (), False),
        (-1, (), (), False),
        (-1, ("a", "b"), (3, 2), False),
        (-1, (None, "a", None, "b"), (3, 2), True),
    ],
)
def test_explicit_sharding_with_split_parameters(axis, spec, window, depthwise):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    point = arguments(axis=axis, window=window, depthwise=depthwise)
    specs = {
        "x": jax.P(*spec),
        "gamma": jax.P(*[None] * len(window), None, "b"),
        "beta": jax.P("a"),
    }
    with jax.set_mesh(mesh):
        placed = jax.device_put(point, specs)
        g = oracle.random(SHAPE, seed=3)
        y, grads = step(placed, jax.device_put(g, specs["x"]), axis=axis)
    assert y.sharding.is_equivalent_to(placed["x"].sharding, y.ndim)
    expected_y, expected = oracle.gdn_step(g=g, **point, axis=axis)
    jax.tree.map(oracle.assert_close, (y, grads), (expected_y, {n: expected[n] for n in grads}))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gamma": np.ones(6)}, ValueError, r"gamma must have shape \(6, 6\).* got \(6,\)"),
        ({"gamma": np.ones((1, 6))}, ValueError, r"gamma must have shape \(6, 6\).* got \(1, 6\)"),
        ({"gamma": np.ones((3, 2, 6))}, ValueError, r"\(6, 6\), or \(1, 6\) .* got \(3, 2, 6\)"),
        ({"gamma": np.ones((0, 6, 6))}, ValueError, "gamma must have a non-empty window"),
        ({"gamma": np.ones((1, 1, 1, 1, 6, 6))}, ValueError, "needs 4 axes before axis=-1"),
        ({"gamma": -np.eye(6)}, ValueError, "gamma must be finite and at least 0, got -1.0"),
        ({"gamma": "eye"}, TypeError, "gamma must be an array"),
        ({"beta": np.ones(5)}, ValueError, r"beta must have shape \(6,\).* got \(5,\)"),
        ({"beta": np.nan}, ValueError, "beta must be finite and at least 0, got nan"),
        ({"alpha": -1}, ValueError, "alpha is an exponent, and must be greater than 0, got -1"),
        ({"alpha": np.ones(6)}, TypeError, "alpha must be a real scalar"),
        ({"epsilon": 0}, ValueError, "epsilon is an exponent, and must be at least 0.01, got 0"),
        ({"epsilon": 1e-6}, ValueError, "got 1e-06. It is beta that stabilizes"),
        ({"padding": "SAME"}, ValueError, "padding must be one of 'zeros'"),
        ({"inverse": "no"}, TypeError, "inverse must be a static True or False"),
        ({"axis": (1, 2)}, TypeError, "axis must be an integer"),
    ],
)
def test_bad_arguments_are_named_under_jit_too(change, error, message):
    point = arguments() | change
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda x: gdn(x, **point), point.pop("x"))
