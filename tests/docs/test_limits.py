"""What docs/limits.md promises at the edges of float32's range.

Where the page allows a wrong result, a test allows the right one too.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.family import QUICKLY, kernel_calls, run
from tests.oracle import assert_close

X, G = oracle.random((8, 128)), oracle.random((8, 128), seed=1)
NEAR_ONE = np.sign(X) * (1 + abs(X) / 4)  # so that a factor puts every element at one magnitude

lrn = lrnjax.local_response_norm


@pytest.fixture(params=["conv", "xla", "native"])
def on_cpu(request):
    if request.param == "native":
        request.getfixturevalue("needs_native")
    with jax.default_device(jax.devices("cpu")[0]):
        yield request.param


@pytest.fixture
def native(needs_native):
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def stepper(function, **kwargs):
    """`(x, g)` to `y` and `dx` in NumPy, compiled once. `g` is all 1 by default."""

    @functools.partial(jax.jit, compiler_options=QUICKLY)
    def step(x, g):
        y, pullback = jax.vjp(functools.partial(function, **kwargs), x)
        return y, *pullback(jnp.ones_like(y) if g is None else g)

    return lambda x, g=None: jax.device_get(step(np.float32(x), g))


def assert_close_or_zero(actual, expected):
    assert_close(actual, np.where(actual == 0, 0, expected))


@pytest.mark.parametrize("beta", [0.75, 0.6])
def test_the_bound_holds_at_every_magnitude_whose_squares_fit(on_cpu, beta):
    kwargs = {"alpha": 1, "beta": float(np.float32(beta)), "k": 0}
    step = stepper(lrn, implementation=on_cpu, **kwargs)
    for magnitude in np.float32([1e-18, 1e-8, 1, 1e8, 1e16, 1e18]):
        y, _, dx = oracle.lrn_all(magnitude * NEAR_ONE, G, **kwargs)
        jax.tree.map(assert_close, step(magnitude * NEAR_ONE, G), (y, dx))


def test_cancellation(on_cpu):
    x, kwargs = 100 * abs(NEAR_ONE), {"size": 1, "alpha": 1, "beta": 0.5}
    _, scale, expected = oracle.lrn_all(x, G, **kwargs)
    error = abs(stepper(lrn, implementation=on_cpu, **kwargs)(x, G)[1] - expected).max()
    assert error < 3e-6 * abs(G * scale**-0.5).max()


@pytest.mark.parametrize(
    ("on_cpu", "tolerance"),
    [(None, 3e-6), ("xla", 3e-6), ("conv", 2e-5), ("native", 2e-5)],
    indirect=["on_cpu"],
)
def test_a_long_window(on_cpu, tolerance):
    x = np.full(4096, 1.1, np.float32)  # equal terms all round the same way
    inside = np.minimum(np.arange(4096), 2047) + 1 + np.minimum(np.arange(4096)[::-1], 2047)
    expected = np.float64(x) * (1 + inside * np.float64(x) ** 2 / 4095) ** -0.75
    y = run(functools.partial(lrn, size=4095, alpha=1, implementation=on_cpu), x)
    assert_close(y, expected, tolerance)


def test_a_tie_by_rounding(on_cpu):
    pooling = {"window_shape": (2,), "strides": 1, "implementation": on_cpu}
    step = stepper(lrnjax.local_response_norm_pool, size=1, bias=np.ones(1), alpha=0.5, **pooling)
    slope = oracle.lrn_grad([1.0], [1.0], 1, alpha=0.5).item()
    assert_close(step([[1e-9], [2e-9]])[1], [[slope], [0]])


def test_a_result_that_underflows(on_cpu):
    step = stepper(lrn, alpha=1, beta=2, implementation=on_cpu)
    for magnitude, underflows in [(1e8, False), (1e10, True)]:
        x = np.float32(magnitude) * NEAR_ONE
        (y, dx), expected = step(x, G), oracle.lrn_all(x, G, alpha=1, beta=2)
        assert (abs(expected[2]).max() < 1.2e-38) == underflows
        assert_close(y, expected[0])
        if underflows:
            assert (abs(dx) < 1.2e-38).all()
        else:
            assert_close(dx, expected[2])


def test_a_result_that_overflows(on_cpu):
    kwargs = {"alpha": 1, "beta": 2, "k": 0}
    step = stepper(lrn, implementation=on_cpu, **kwargs)
    for magnitude, in_range in [(1e-9, "y dx"), (1e-10, "y"), (1e-12, "y"), (1e-14, "")]:
        x = np.float32(magnitude) * NEAR_ONE
        y, _, dx = oracle.lrn_all(x, G, **kwargs)
        for name, actual, expected in zip(("y", "dx"), step(x, G), (y, dx), strict=True):
            if name in in_range.split():
                assert_close(actual, expected)
            else:
                assert abs(expected).max() > 3.4e38 and not np.isfinite(actual).all()

    y, dx = stepper(lrn, size=3, alpha=3, beta=2, k=1e-30, implementation=on_cpu)([0, 0, 0, 0, 1])
    assert_close(y, [0, 0, 0, 0, 1])
    assert not np.isfinite(dx[:3]).any() and dx[4] == pytest.approx(-3)


def test_a_subnormal_scale(on_cpu):
    x = 5e-20 * NEAR_ONE
    y, _, dx = oracle.lrn_all(x, G, alpha=1, k=0)
    actual = stepper(lrn, alpha=1, k=0, implementation=on_cpu)(x, G)
    jax.tree.map(assert_close_or_zero, actual, (y, dx))


def test_overflow_gives_zero(on_cpu):
    y, dx = stepper(lrn, size=3, alpha=3, beta=1, implementation=on_cpu)([2e19, 1, 0, 0, 2])
    assert_close(y, [0, 0, 0, 0, 2 / 5])
    assert_close(dx, [0, 0, 1 / 2, 1 / 5, -3 / 25])


def test_overflow_with_a_negative_beta(on_cpu):
    y, dx = stepper(lrn, alpha=5, beta=-1, implementation=on_cpu)([2e19, 1, 0, 0, 0, 2])
    assert_close(np.delete(y, 2), [np.inf, np.inf, 0, 0, 10])
    assert np.isnan(y[2]) or y[2] == 0
    assert not np.isfinite(dx[:3]).any() and dx[5] == pytest.approx(13)


def test_a_zero_weight_is_still_inside_the_window(on_cpu):
    divisive = functools.partial(lrnjax.divisive_norm, weights=[0, 3, 0], implementation=on_cpu)
    gdn = functools.partial(lrnjax.generalized_divisive_norm, gamma=3 * np.eye(3), beta=1)
    x = np.float32([[np.nan, 1, 1], [1, 1, 1]])
    assert_close(run(divisive, x)[:, 1:], [[np.nan, 0.5], [0.5, 0.5]])
    assert_close(run(gdn, x)[:, 1], [np.nan, 0.5])


def test_a_huge_norm(on_cpu):
    y, dx = stepper(lrnjax.l2_normalize, implementation=on_cpu)([6e37, 8e37], np.float32([1e9, 0]))
    assert_close(y, [0.6, 0.8])
    assert_close_or_zero(dx, [6.4e-30, -4.8e-30])


def test_the_range_of_autodiff():
    def gradient(x):
        return jax.vjp(functools.partial(lrn, alpha=1), x)[1](G)[0]

    x = np.float32(1e8) * X
    plain = stepper(lrn, alpha=1, implementation="plain")
    assert_close(plain(x, G)[1], oracle.lrn_grad(x, G, alpha=1))
    # The Hessian is symmetric, so its product with x is the gradient's slope along x.
    above, below = (oracle.lrn_grad(np.float64(x) * (1 + h), G, alpha=1) for h in (1e-5, -1e-5))
    assert_close(stepper(gradient)(x, x)[1], (above - below) / 2e-5)

    x = np.float32(1e-14) * NEAR_ONE
    plain = stepper(lrn, alpha=1, k=0, implementation="plain")
    assert_close(plain(x, G)[1], oracle.lrn_grad(x, G, alpha=1, k=0))


def test_a_negative_scale(on_cpu):
    def powers(x, k):
        return [lrn(x, 1, alpha=1, beta=beta, k=k, implementation=on_cpu) for beta in (0.75, 1)]

    fractional, whole = run(powers, np.ones(1, np.float32), -3.0)
    assert np.isnan(fractional) and (np.isnan(whole) or whole == -0.5)


def test_forward_mode_takes_its_value_from_the_kernel(native):
    assert kernel_calls(jax.jit(lambda x, v: jax.jvp(lrn, [x], [v])).lower(X, G))


def test_zero_padding_takes_no_copy(native):
    lowered = jax.jit(functools.partial(lrnjax.divisive_norm, weights=np.ones(3))).lower(X)
    assert lowered.compile(QUICKLY).memory_analysis().temp_size_in_bytes < X.nbytes


def test_a_new_value_in_a_jax_scalar_compiles_nothing():
    events = []

    def listener(event, *args, **kwargs):
        events.append(event)

    def compilations():
        return sum("backend_compile" in event for event in events)

    first, second, x = jnp.float32(1.234), jnp.float32(2.345), X[:7, :13]
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        lrn(x, k=first)
        at_first = compilations()
        lrn(x, k=second)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert compilations() == at_first > 0
