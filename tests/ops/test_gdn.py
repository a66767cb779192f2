"""`generalized_divisive_norm`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax import generalized_divisive_norm as gdn
from lrnjax._math import slices
from lrnjax._ops.gdn import formula
from tests import oracle
from tests.family import QUICKLY, run

SHAPE = (2, 4, 3, 6)
GDN1 = {"alpha": 1, "epsilon": 1}
FLOAT32 = np.finfo(np.float32)

# Each is one compiled program, which many inputs go through: gamma's shape, and the options.
PROGRAMS = {
    "default": ((6, 6), {}),
    "inverse GDN1, channels first": ((4, 4), {"axis": 1, "inverse": True, **GDN1}),
    "depthwise": ((8, 2, 1, 4), {"axis": 1, "padding": "wrap"}),
    "traced exponents": ((2, 3, 6, 6), {"padding": "reflect"}),
}


def arguments(shape=SHAPE, gamma=(6, 6), axis=-1, dtype=np.float32):
    gamma = abs(oracle.random(gamma, seed=1))
    beta = 0.5 + abs(oracle.random(shape[axis], seed=2))
    return {"x": oracle.random(shape, dtype), "gamma": gamma, "beta": beta}


def exponents(alpha, epsilon):
    return {"alpha": np.float32(alpha), "epsilon": np.float32(epsilon)}


def with_gradients(**options):
    """`(point, g)` to y, and a gradient for everything in `point`."""

    def both(point, g):
        y, pullback = jax.vjp(lambda point: gdn(**point, **options), point)
        return y, pullback(g)[0]

    return jax.jit(both, compiler_options=QUICKLY)


@functools.cache
def program(name):
    """The compiled step, an ordinary point for it, and its options."""
    gamma, options = PROGRAMS[name]
    point = arguments(SHAPE, gamma, options.get("axis", -1))
    point |= exponents(1.5, 0.7) if name == "traced exponents" else {}
    return with_gradients(**options), point, options


def check(step, point, options):
    x = point["x"]
    g = oracle.random(x.shape, x.dtype, seed=3) + x / 2  # so that a scalar's sum does not cancel
    y, grads = step(point, g)
    expected_y, expected = oracle.gdn_step(g=g, **point, **options)
    assert y.dtype == x.dtype
    oracle.assert_close(y, expected_y)
    for name, grad in grads.items():
        assert grad.dtype == point[name].dtype
        oracle.assert_close(grad, expected[name])


def assert_right(actual, expected, terms, *, nan_allowed=False):
    """Each element, unless its terms overflow. A term below the least normal number may be 0."""
    actual, terms = np.asarray(actual), abs(terms)
    judged = (terms < FLOAT32.max / 4) & (np.isfinite(actual) | (not nan_allowed))
    terms = terms + 64 * float(FLOAT32.tiny) / 3e-6
    oracle.assert_each_close(actual[judged], np.asarray(expected)[judged], terms=terms[judged])
    assert not np.isfinite(actual[abs(expected) > FLOAT32.max]).any()


def check_each(step, point, options, g, **allowed):
    y, grads = step(point, g)
    expected_y, expected = oracle.gdn_step(g=g, **point, **options)
    assert_right(y, expected_y, expected_y, **allowed)
    # With x and g positive, all the terms through the divisor have one sign.
    size = point | {"x": abs(np.float64(point["x"]))}
    positive_y, terms = oracle.gdn_step(g=abs(g), **size, **options)
    direct = abs(g) * positive_y / size["x"]
    terms["x"] = direct + abs(terms["x"] - direct)
    for name in ("x", "gamma", "beta"):
        assert_right(grads[name], expected[name], terms[name], **allowed)


def extreme_points(point):
    """Every magnitude, alike and mixed, with a dense and a sparse gamma, and with beta 0 too."""
    sparse = point["gamma"] * (point["gamma"] > 1)
    alike = [point["x"] * np.float32(10.0**p) for p in (-33, -21, -12, -7, 5, 8, 12, 17, 20, 37)]
    mixed = [oracle.mixed_magnitudes(SHAPE, decades=decades) for decades in (4, 9, 36)]
    for x in alike + mixed:
        for gamma in (point["gamma"], sparse, sparse * np.float32(1e30), sparse / np.float32(1e30)):
            for beta in (point["beta"], 0 * point["beta"]):
                yield point | {"x": x, "gamma": gamma, "beta": beta}


def test_the_oracles_gradients_are_the_slopes_of_its_values():
    point = arguments((2, 4, 3), (2, 3, 3)) | {"alpha": 1.5, "epsilon": 0.7}
    g = oracle.random((2, 4, 3), seed=3)
    for name, grad in oracle.gdn_step(g=g, **point, padding="edge")[1].items():

        def loss(value, name=name):
            return np.vdot(oracle.gdn(**point | {name: value}, padding="edge"), g)

        oracle.assert_close(grad, oracle.slope(loss, point[name]), 1e-7)


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_every_gradient(name):
    step, point, options = program(name)
    check(step, point, options)
    check(step, point | {"x": np.maximum(point["x"], 0)}, options)


@pytest.mark.parametrize(("alpha", "epsilon"), [(0.5, 0.7), (1, 1.5), (8, 0.01)])
def test_other_exponents_at_zero(alpha, epsilon):
    step, point, options = program("traced exponents")
    check(step, point | exponents(alpha, epsilon) | {"x": np.maximum(point["x"], 0)}, options)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_divisor_of_zero(name):
    step, point, options = program(name)
    point = point | {key: point[key].copy() for key in ("x", "gamma")} | {"beta": 0 * point["beta"]}
    point["x"][0] = point["gamma"][..., 2] = 0
    check(step, point, options)
    assert not step(point, point["x"])[0][0].any()


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_whole_range(name):
    step, point, options = program(name)
    for extreme in extreme_points(point):
        for cotangent in (1, 1e-15):
            check_each(step, extreme, options, oracle.random(SHAPE, seed=3) * np.float32(cotangent))


@pytest.mark.parametrize(("alpha", "epsilon"), [(8, 1 / 8), (0.5, 1.5), (3, 0.4)])
def test_the_whole_range_with_any_exponents(alpha, epsilon):
    step, point, options = program("traced exponents")
    point = point | exponents(alpha, epsilon) | {"gamma": point["gamma"] * (point["gamma"] > 1.5)}
    for x in (point["x"] * np.float32(1e20), oracle.mixed_magnitudes(SHAPE, decades=30)):
        g, extreme = np.sign(x), point | {"x": x}
        check_each(step, extreme, options, g)
        grads, expected = step(extreme, g)[1], oracle.gdn_step(g=g, **extreme, **options)[1]
        for name in ("alpha", "epsilon"):
            oracle.assert_close(grads[name], expected[name])


def test_tangents_over_the_whole_range_under_vmap():
    point, g = arguments(), oracle.random(SHAPE, seed=3)
    point["x"] = point["x"] * np.float32([1, 1e25]).reshape(2, 1, 1, 1)
    dx = point["x"] * oracle.random(SHAPE, seed=4)

    def tangent(x, dx):
        return jax.jvp(lambda x: gdn(x, point["gamma"], point["beta"]), [x], [dx])[1]

    lowered = jax.jit(jax.vmap(tangent)).lower(point["x"], dx)
    compiled = lowered.compile(QUICKLY)
    assert " conditional(" in compiled.as_text()  # and so the slow form does not always run
    terms = oracle.gdn_step(g=g, **point)[1]["x"] * dx
    dy = np.float64(compiled(point["x"], dx))
    np.testing.assert_allclose((dy * g).sum(-1), terms.sum(-1), atol=3e-6 * abs(terms).max())


@pytest.mark.parametrize("where", ["plain", "accelerator"])
def test_without_the_slow_form_a_result_is_right_or_nan(where, monkeypatch):
    if where == "accelerator":  # whose derivative has no branch
        monkeypatch.setattr(formula.lax, "platform_dependent", lambda cpu, default: default())
    point = arguments(gamma=(1, 6, 6))
    step, g = with_gradients(padding="edge"), oracle.random(SHAPE, seed=3)
    with lrnjax.prefer_implementation("plain" if where == "plain" else None):
        check(step, point, {})
        check(step, point | {"x": 0 * point["x"], "beta": 0 * point["beta"]}, {})
        for extreme in extreme_points(point):
            check_each(step, extreme, {}, g, nan_allowed=True)


@pytest.mark.parametrize("name", ["default", "depthwise"])
def test_a_nan_or_an_infinity_stays_inside_its_window(name):
    step, point, options = program(name)
    x, g = point["x"].copy(), oracle.random(SHAPE, seed=3)
    x[:, 1, 1, 1] = np.nan, np.inf
    y, grads = step(point | {"x": x}, g)
    with np.errstate(all="ignore"):
        expected_y, expected = oracle.gdn_step(g=g, **point | {"x": x}, **options)
    oracle.assert_close(y, expected_y)
    beyond = np.isfinite(expected["x"])
    oracle.assert_close(np.asarray(grads["x"])[beyond], expected["x"][beyond])


@pytest.mark.parametrize(
    ("shape", "gamma", "dtype", "options"),
    [
        ((5,), (5, 5), np.float16, {"axis": 0, "inverse": True, "alpha": 0.7, "epsilon": 1.5}),
        (SHAPE, (3, 3), jnp.bfloat16, {"axis": 2, "inverse": True}),
        (SHAPE, (3, 4, 4, 4), np.float32, {"axis": 1, **GDN1}),
        (SHAPE, (2, 4, 4), np.float32, {"axis": 1, "padding": "edge"}),  # an axis follows
        ((4, 3), (11, 3, 3), np.float32, {"padding": "symmetric"}),  # wider than its axis
        ((3, 2, 3, 2), (2, 2, 2, 2, 2), np.float32, {}),
    ],
)
def test_layouts_and_windows(shape, gamma, dtype, options):
    """All implementations share the mixing, and "plain" compiles fastest."""
    point = arguments(shape, gamma, options.get("axis", -1), dtype)
    with lrnjax.prefer_implementation("plain"):
        check(with_gradients(**options), point, options)


def test_one_window_for_every_channel_in_bfloat16(monkeypatch):
    monkeypatch.setattr(slices, "_MOST_UNROLLED", 2)  # as for a window with too many taps to unroll
    point, step = arguments((1, 7, 6, 3), (3, 2, 1, 1), dtype=jnp.bfloat16), with_gradients(**GDN1)
    check(step, point, GDN1)
    huge = point["x"] * jnp.bfloat16(1e30)
    y = step(point | {"x": huge}, point["x"])[0]
    oracle.assert_close(y, oracle.gdn(**point | {"x": huge}, **GDN1))


def test_float64_inside_a_float32_jit():
    point = arguments(gamma=(3, 2, 1, 6)) | {"alpha": 1.5, "epsilon": 0.7}

    def wide(point):
        with jax.enable_x64(True):
            return gdn(**point, inverse=True)

    def both(point, g):
        y, pullback = jax.vjp(wide, point)
        return y, pullback(g)[0]

    step = jax.jit(both, compiler_options=QUICKLY)

    def in_float32_mode(*args):
        with jax.enable_x64(True):
            args = jax.device_put(args)
        jax.config.update("jax_explicit_x64_dtypes", "allow")
        try:
            return step(*args)
        finally:
            jax.config.update("jax_explicit_x64_dtypes", "warn")

    point = jax.tree.map(np.float64, point)
    for factor in (1, 1e-130, 1e90):
        check(
            in_float32_mode,
            point | {"x": factor * point["x"], "beta": (factor == 1) * point["beta"]},
            {"inverse": True},
        )


def test_second_derivatives_in_every_argument(x64):
    point = jax.tree.map(np.float64, arguments((3, 4), (4, 4)) | {"alpha": 1.5, "epsilon": 0.7})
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
        oracle.assert_close(run(lambda x: gdn(x, gamma, 2), x), oracle.gdn(x, gamma, 2))


@pytest.mark.parametrize(("shape", "gamma"), [((0, 3), (3, 3)), ((2, 0, 3), (3, 3, 3))])
def test_an_empty_input(shape, gamma):
    point = arguments(shape, gamma)
    y, grads = with_gradients(padding="reflect")(point, point["x"])
    assert y.shape == shape and not np.asarray(grads["gamma"]).any()


@pytest.mark.parametrize("gamma", [(6, 6), (3, 6, 6)])
@pytest.mark.parametrize(("setting", "expected"), [(None, "HIGHEST"), ("bfloat16", "DEFAULT")])
def test_products_keep_float32_unless_the_user_says(gamma, setting, expected):
    point = arguments(gamma=gamma)
    with jax.default_matmul_precision(setting):
        text = str(with_gradients().trace(point, point["x"]).jaxpr)
    assert set(re.findall(r"precision=\(?(?:Precision.)?(\w+)", text)) == {expected}


def test_the_backward_pass_keeps_two_arrays():
    saved = jax.eval_shape(lambda point: jax.vjp(lambda p: gdn(**p), point)[1], arguments())
    assert sum(v.size == np.prod(SHAPE) for v in jax.tree.leaves(saved)) <= 2


def test_a_depthwise_gradient_needs_little_memory():
    point = arguments((1, 64, 64, 16), (7, 7, 1, 16))
    memory = with_gradients().lower(point, point["x"]).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 6 * point["x"].nbytes


def test_explicit_sharding_through_the_window_and_the_channels():
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    point, step = arguments(gamma=(3, 2, 6, 6)), with_gradients()
    specs = {"x": jax.P(None, "a", None, "b"), "gamma": jax.P(None, None, "b"), "beta": jax.P("a")}

    def sharded(point, g):
        with jax.set_mesh(mesh):
            y, grads = step(*jax.device_put((point, g), (specs, specs["x"])))
        assert y.sharding.spec == specs["x"]
        return y, grads

    check(sharded, point, {})
    point["x"][0, 0] *= 1e25  # on some devices only
    check_each(sharded, point, {}, oracle.random(SHAPE, seed=3))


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
