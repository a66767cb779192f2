"""The rule for the whole range: y is right, and no derivative is a wrong finite number.

Each test compiles one program, and passes many magnitudes through it: one at a time, so that each
meets the ordinary formulas' checks alone, and then mixed within an array.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.support import jit_quickly, with_gradients

TINY, HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
POWERS = [-37, -33, -28, -23, -20, -19, -16, -13, -9, -4, 0, 4, 8, 10, 13, 16, 18, 19, 20, 26, 38]
SHAPE = (2, 5, 24)
WEIGHTS = np.float32([0.5, 1e-30, 2, 0, 3])
GAUSSIAN = np.float32(np.exp(-0.1 * np.arange(-18.0, 20) ** 2))
CONSTANTS = [
    dict(zip(("alpha", "beta", "k"), np.float32(values), strict=True))
    for values in [
        (1e-4, 0.75, 1),
        (3, 0.5, 0),
        (1, 0.25, 2),
        (1, 2, 1e-30),
        (1e20, 0.6, 0),
        (2, -0.4, 1),
        (0, 1, 2),
    ]
]

every_form = pytest.mark.parametrize("form", ["xla", "gpu", "plain", "native"], indirect=True)


def inputs(shape=SHAPE):
    """Arrays of each magnitude, then of many at once, with and without runs of zeros."""
    rng = np.random.default_rng(0)

    def near(powers):
        return np.float32(rng.choice([-1, 1], shape) * rng.uniform(1, 3, shape) * 10.0**powers)

    yield from map(near, POWERS)
    for low, high in [(-37, 39), (-37, -15), (5, 39), (-25, 6), (-2, 3)]:
        yield near(rng.integers(low, high, shape))
        yield near(rng.integers(low, high, shape)) * (rng.random(shape) < 0.25)


def assert_right(actual, expected, terms=None, *, or_nan=False, count=8):
    """Each element against its own size, or that of its `terms`, which may cancel or overflow.

    Each of the `count` terms counts as 0 if it is below the smallest normal number.
    """
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    terms = abs(expected) if terms is None else terms
    right = abs(actual - expected) <= 3e-6 * terms + count * TINY
    wrong = ~(right | (~np.isfinite(actual) & (or_nan | (terms > HUGE))))
    assert not wrong.any(), f"got {actual[wrong][:4]} for {expected[wrong][:4]}"


def may_be_nan(form, x, alpha=1, k=1, weights=1, **_):
    """Whether the manual lets the derivatives be NaN."""
    sizes = abs(np.concatenate([np.ravel(v) for v in (x, alpha, k, weights if k == 0 else 1)]))
    ordinary = sizes[sizes != 0].min() > 1e-5 and sizes.max() < 1e5
    return form.name in ("gpu", "plain") and not ordinary


@np.errstate(all="ignore")
def sizes_of_terms(step, x, g, **kwargs):
    """With the signs removed nothing cancels, but for the two terms of dx, and beta's logarithm."""
    y, sizes = step(abs(x), abs(g), **kwargs)
    return sizes | {"x": oracle.dx_terms(step, x, g, **kwargs), "beta": 200 * (abs(g) * y).sum()}


def check_division(form, function, step, parameter_sets, shape=SHAPE, **settings):
    """For an operator that divides x by a function of its neighbours."""
    call = functools.partial(function, implementation=form.implementation, **settings)
    program, g = with_gradients(call), oracle.random(shape, seed=1)
    for parameters in parameter_sets:
        kwargs = parameters | settings
        for x in inputs(shape):
            y, gradients = program({"x": x} | parameters, g)
            expected_y, expected = step(x, g, **kwargs)
            sizes, or_nan = sizes_of_terms(step, x, g, **kwargs), may_be_nan(form, x, **kwargs)
            name = "y"
            try:
                assert_right(y, expected_y, or_nan=or_nan and form.name == "plain")
                for name, gradient in gradients.items():
                    terms, count = abs(sizes[name]), 8 if name == "x" else x.size
                    if form.name == "plain" and name == "k" and kwargs["k"] > 0:
                        # Autodiff's terms are g * x, which underflow before they meet the scale.
                        count *= max(float(kwargs["k"]) ** -float(kwargs["beta"] + 1), 1)
                    assert_right(gradient, expected[name], terms, or_nan=or_nan, count=count)
            except AssertionError as error:
                error.add_note(f"In {name}, for {kwargs} and x of up to {abs(x).max():.0e}")
                raise


check_lrn = functools.partial(
    check_division, function=lrnjax.local_response_norm, step=oracle.lrn_step
)
check_divisive = functools.partial(
    check_division, function=lrnjax.divisive_norm, step=oracle.divisive_step
)


@every_form
def test_lrn_with_traced_constants(form):
    check_lrn(form, parameter_sets=CONSTANTS, size=4)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 5, "alpha": 1e-4, "beta": 0.75, "k": 1.0},
        {"size": (3, 2), "axis": (1, 2), "alpha": 3.0, "beta": 0.5, "k": 0.0},
        {"size": 20, "alpha": 2.0, "beta": 1.0, "k": 1e-10},
    ],
    ids=["default", "within", "wide"],
)
@every_form
def test_lrn_with_the_usual_powers(form, settings):
    check_lrn(form, parameter_sets=[{}], **settings)


@pytest.mark.parametrize(
    ("alpha", "beta", "k"), [(1e4, 1.0, 1e-9), (1e-9, 1.0, 1e9), (1e-9, 0.1, 2.0)]
)
@pytest.mark.parametrize("form", ["gpu"], indirect=True)
def test_the_ends_of_the_constants_that_a_gpu_takes_for_usual(form, alpha, beta, k):
    settings = {"size": 4, "alpha": alpha, "beta": beta, "k": k}
    options = settings | {"return_scale": True, "implementation": form.implementation}
    program = jit_quickly(functools.partial(lrnjax.local_response_norm, **options))
    for x in inputs():
        for actual, expected in zip(program(x), oracle.lrn_all(x, x, **settings), strict=False):
            assert_right(actual, expected)


@pytest.mark.parametrize("form", ["conv", "gpu", "plain", "native"], indirect=True)
def test_weights_that_are_tiny_or_zero(form):
    cases = [(WEIGHTS, 0.75, 1), (WEIGHTS, 0.5, 0), (np.roll(WEIGHTS, -1) * 1e4, 0.25, 1e-3)]
    sets = [{"weights": w, "beta": np.float32(b), "k": np.float32(k)} for w, b, k in cases]
    check_divisive(form, parameter_sets=sets, padding="reflect")


@pytest.mark.parametrize("form", ["xla"], indirect=True)
def test_the_banded_product(form):
    check_divisive(form, parameter_sets=[{"weights": GAUSSIAN}], shape=(40, 24), padding="wrap")


@pytest.mark.parametrize("form", ["xla", "gpu", "native"], indirect=True)
def test_the_backward_pass_alone_with_and_without_the_scale(form):
    settings = {"size": 4, "alpha": 2.0, "k": 0.0}
    options = settings | {"implementation": form.implementation}
    grad = functools.partial(lrnjax.local_response_norm_grad, **options)

    @jit_quickly
    def program(x, g):
        _, scale = lrnjax.local_response_norm(x, return_scale=True, **options)
        return scale, grad(x, g, scale=scale), grad(x, g)

    for x in inputs():
        for g in oracle.random(SHAPE, seed=1) * np.float32([1, 1e-17, 1e12]).reshape(3, 1, 1, 1):
            scale, *gradients = program(x, g)
            _, expected_scale, expected = oracle.lrn_all(x, g, **settings)
            assert_right(scale, expected_scale)
            assert not np.isnan(scale).any()
            sizes = sizes_of_terms(oracle.lrn_step, x, g, **settings)
            for dx in gradients:
                assert_right(dx, expected, sizes["x"], or_nan=may_be_nan(form, x))


@pytest.mark.parametrize(("size", "k"), [(4, 0.0), (4, 1.0), (20, 0.0)])
@pytest.mark.parametrize("form", ["xla", "gpu"], indirect=True)
def test_tangents_of_any_size(form, size, k):
    settings = {"size": size, "alpha": 2.0, "k": k}
    f = functools.partial(lrnjax.local_response_norm, implementation="xla", **settings)
    program = jit_quickly(lambda x, v: jax.jvp(f, [x], [v])[1])
    for x in inputs():
        with np.errstate(all="ignore"):
            rows = [oracle.lrn_grad(x, e + np.zeros(SHAPE), **settings) for e in np.eye(SHAPE[-1])]
            scale = oracle.lrn_all(x, x, **settings)[1]
            jacobian, gain = np.stack(rows, -2), np.where(scale == 0, 0, scale**-0.75)
        for v in oracle.random(SHAPE, seed=1) * np.float32([1, 1e-25, 1e12]).reshape(3, 1, 1, 1):
            parts = jacobian * v[..., None, :]
            terms = abs(parts).sum(-1) + abs(v) * gain
            assert_right(program(x, v), parts.sum(-1), terms, or_nan=may_be_nan(form, x))


@pytest.mark.parametrize("form", ["xla", "gpu", "native"], indirect=True)
def test_the_scale_where_y_does_not_depend_on_it(form):
    settings = {"size": 4, "alpha": 2.0, "beta": 0.0, "k": 0.0}
    options = settings | {"return_scale": True, "implementation": form.implementation}
    program = jit_quickly(functools.partial(lrnjax.local_response_norm, **options))
    for x in inputs():
        scale = program(x)[1]
        assert_right(scale, oracle.lrn_all(x, x, **settings)[1])
        assert not np.isnan(scale).any()


@pytest.mark.parametrize("size", [4, 20])
@pytest.mark.parametrize("form", ["gpu"], indirect=True)
def test_the_range_that_the_manual_gives_for_an_accelerator(form, size):
    settings, g = {"size": size, "alpha": 1.0, "k": 0.0}, oracle.random(SHAPE, seed=1)
    call = functools.partial(lrnjax.local_response_norm, implementation="xla", **settings)
    program, unit = with_gradients(call), oracle.random(SHAPE)
    for magnitude in np.float32([1e-11, 1e8]):
        x = magnitude * np.sign(unit) * (1 + abs(unit) / 4)
        oracle.assert_close(program({"x": x}, g)[1]["x"], oracle.lrn_grad(x, g, **settings))


@pytest.mark.parametrize("form", ["xla", "gpu"], indirect=True)
def test_a_nan_stays_in_its_windows_in_the_tangent_of_the_weights(form):
    x, inside = oracle.random(SHAPE), np.zeros(SHAPE, bool)
    x[0, 0, 5], inside[0, 0, 3:8] = np.nan, True
    f = functools.partial(lrnjax.divisive_norm, x, implementation="xla")
    tangent = jit_quickly(lambda weights: jax.jvp(f, [weights], [weights])[1])(WEIGHTS)
    np.testing.assert_array_equal(np.isnan(tangent), inside)


def slope_along(f, x, v):
    """Of a float64 function, along a `v` that is nowhere much larger than x."""
    x, v = np.float64(x), np.float64(v)
    return (f(x + 1e-5 * v) - f(x - 1e-5 * v)) / 2e-5


@pytest.mark.parametrize("k", [1.0, 0.0])
def test_forward_mode_is_right_and_second_derivatives_are_never_wrong(k):
    settings, g = {"size": 4, "alpha": 1.0, "k": k}, oracle.random(SHAPE, seed=1)
    f = functools.partial(lrnjax.local_response_norm, **settings)

    @jit_quickly
    def program(x, v):
        second = jax.jvp(jax.grad(lambda x: (f(x) * g).sum()), [x], [v])[1]
        return jax.jvp(f, [x], [v])[1], second

    v = oracle.random(SHAPE, seed=2)
    for x, power in zip(inputs(), POWERS, strict=False):
        results = program(x, v)
        functions = oracle.lrn, functools.partial(oracle.lrn_grad, g=g)
        for order, (actual, function) in enumerate(zip(results, functions, strict=True), 1):
            size = 10.0**power
            expected = slope_along(functools.partial(function, **settings), x, size * np.float64(v))
            # Differences cannot resolve a slope that is far below the function itself.
            terms = (abs(expected).max() + 1e-4 * abs(function(x, **settings)).max()) / size
            or_nan = order == 2 and not -9 <= power <= 8
            assert_right(actual, expected / size, terms, or_nan=or_nan)


@pytest.mark.parametrize(
    ("form", "pool_first"),
    [("xla", False), ("gpu", True), ("native", False), ("native", True)],
    indirect=["form"],
)
def test_the_fused_lrn_pool(form, pool_first):
    settings = {"size": 4, "relu": True, "window_shape": (1, 2), "strides": (1, 2)}
    settings |= {"pool_first": pool_first}
    call = functools.partial(lrnjax.local_response_norm_pool, **settings)
    program = with_gradients(functools.partial(call, implementation=form.implementation))
    for constants in CONSTANTS[:3]:
        kwargs = constants | settings
        for x in inputs((2, 4, 24)):
            expected_y = oracle.lrn_pool(x, **kwargs)
            # Results that underflow tie, and so send their gradients elsewhere.
            clear = oracle.has_clear_winner(1e-5, x, **kwargs) & (pool_first | (expected_y > TINY))
            g = oracle.random(clear.shape, seed=1) * clear
            y, gradients = program({"x": x} | constants, g)
            assert_right(y, expected_y)
            expected = oracle.lrn_pool_step(x, g, **kwargs)[1]["x"]
            terms = oracle.lrn_pool_dx_terms(x, g, **kwargs)
            assert_right(gradients["x"], expected, terms, or_nan=may_be_nan(form, x))


@pytest.mark.parametrize(("axis", "epsilon"), [(-1, 0.0), (1, 1e-12)])
@every_form
def test_l2(form, axis, epsilon):
    settings = {"axis": axis, "epsilon": epsilon}
    f = functools.partial(lrnjax.l2_normalize, implementation=form.implementation, **settings)
    program = jit_quickly(lambda x, g: (*f(x, return_norm=True), *jax.vjp(f, x)[1](g)))
    for x in inputs():
        for g in oracle.random(SHAPE, seed=1) * np.float32([1, 1e9]).reshape(2, 1, 1, 1):
            y, norm, dx = program(x, g)
            with np.errstate(all="ignore"):
                expected = oracle.l2_all(x, g, **settings)
                terms = np.linalg.norm(np.float64(g), axis=axis, keepdims=True)
                terms = terms / np.maximum(expected[1], epsilon)
            undefined = (expected[1] == 0) & (epsilon == 0)  # there, y and dx are 0
            expected_y, expected_dx, terms = np.where(
                undefined, 0, np.broadcast_arrays(expected[0], expected[2], terms)
            )
            assert_right(y, expected_y)
            assert_right(norm, expected[1])
            assert_right(dx, expected_dx, terms, or_nan=form.name == "gpu" and np.isinf(norm))


@pytest.mark.parametrize("epsilon", [0.0, 1e-6])
@every_form
def test_grn(form, epsilon):
    shape, call = (2, 3, 2, 8), lrnjax.global_response_norm
    program = with_gradients(
        functools.partial(call, epsilon=epsilon, implementation=form.implementation)
    )
    parameters = {"gamma": abs(oracle.random(8, seed=2)) / 16, "beta": np.zeros(8, np.float32)}
    g, channels = oracle.random(shape, seed=1), inputs((2, 1, 1, 8))
    for x in [*inputs(shape), *(c * abs(g[::-1]).clip(0.2, 1) for c in channels)]:
        x[:, 0, 0, 0] = abs(x[:, 0, 0, 0]).clip(
            1e-37
        )  # the oracle has no value for an all-zero image
        y, gradients = program({"x": x} | parameters, g)
        expected_y, expected = oracle.grn_step(x, g, epsilon=epsilon, **parameters)
        sizes = oracle.grn_step(abs(x), abs(g), epsilon=epsilon, **parameters)[1]
        or_nan = may_be_nan(form, x)
        assert_right(y, expected_y)
        assert_right(gradients["x"], expected["x"], abs(g).max(), or_nan=or_nan)
        assert_right(gradients["gamma"], expected["gamma"], sizes["gamma"], or_nan=or_nan)


@pytest.mark.parametrize("form", ["xla", "gpu", "native"], indirect=True)
def test_float64(form, x64):
    """With beta 0.5 and no constant term, no magnitude changes y. The oracle takes the unit one."""
    unit, g = (oracle.random((4, 8), np.float64, seed) for seed in range(2))
    settings = {"size": 4, "alpha": 2.0, "beta": 0.5, "k": 0.0}
    for function, step, kwargs in [
        (lrnjax.local_response_norm, oracle.lrn_step, settings),
        (lrnjax.l2_normalize, oracle.l2_step, {"epsilon": 0.0}),
    ]:
        call = functools.partial(function, implementation=form.implementation, **kwargs)
        program, (expected_y, expected) = with_gradients(call), step(unit, g, **kwargs)
        for size in (1e-300, 1e-160, 1, 1e160, 1e300):
            y, gradients = program({"x": unit * size}, g)
            oracle.assert_close(y, expected_y)
            dx = np.asarray(gradients["x"]) * size
            if form.name != "gpu" or size == 1 or not np.isnan(dx).all():
                oracle.assert_close(dx, expected["x"])


@pytest.mark.parametrize("implementation", [None, "plain"])
def test_ordinary_input_makes_no_infinity_or_nan(implementation):
    x = np.ones((2, 3, 3, 4), np.float32)
    x[0] = 0
    calls = [
        functools.partial(lrnjax.local_response_norm, size=2, k=0),
        functools.partial(lrnjax.local_response_norm_pool, size=2, window_shape=(2,), padding=1),
        functools.partial(lrnjax.global_response_norm, gamma=1.0, beta=0.0),
        lrnjax.l2_normalize,
    ]
    with jax.debug_infs(True), jax.debug_nans(True), jax.disable_jit():
        for call in calls:
            y, pullback = jax.vjp(functools.partial(call, implementation=implementation), x)
            assert np.isfinite(y).all() and np.isfinite(pullback(jnp.ones_like(y))[0]).all()
