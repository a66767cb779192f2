"""What docs/limits.md says beside its rule for the range, which tests/ops/test_range.py checks."""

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


@pytest.fixture(params=["xla", "native"])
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


@pytest.mark.parametrize(
    ("call", "x"),
    [
        (functools.partial(lrnjax.divisive_norm, weights=[1, 1, 1]), [3e20, 4e20]),
        (functools.partial(lrn, size=3, alpha=3, beta=0.5, k=0), [3e-21, 4e-21]),
        (lrnjax.l2_normalize, [2.4e38, 3.2e38]),
    ],
)
def test_squares_beyond_the_range(call, x):
    assert_close(call(np.float32(x)), [0.6, 0.8])


def test_cancellation(on_cpu):
    x, kwargs = 100 * abs(NEAR_ONE), {"size": 1, "alpha": 1, "beta": 0.5}
    _, scale, expected = oracle.lrn_all(x, G, **kwargs)
    error = abs(stepper(lrn, implementation=on_cpu, **kwargs)(x, G)[1] - expected).max()
    assert error < 3e-6 * abs(G * scale**-0.5).max()


@pytest.mark.parametrize(
    ("on_cpu", "tolerance"),
    [(None, 3e-6), ("conv", 2e-5), ("native", 2e-5)],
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


def test_results_that_the_dtype_cannot_hold(on_cpu):
    kwargs = {"alpha": 1, "beta": 2, "k": 0}
    step = stepper(lrn, implementation=on_cpu, **kwargs)
    for magnitude in np.float32([1e-9, 1e8]):
        y, _, dx = oracle.lrn_all(magnitude * NEAR_ONE, G, **kwargs)
        jax.tree.map(assert_close, step(magnitude * NEAR_ONE, G), (y, dx))
    y, dx = step(np.float32(1e14) * NEAR_ONE, G)
    assert (abs(y) < 1.2e-38).all() and (abs(dx) < 1.2e-38).all()
    y, dx = step(np.float32(1e-14) * NEAR_ONE, G)
    assert (y == np.inf * np.sign(X)).all() and not np.isfinite(dx).any()


def test_a_zero_weight_is_still_inside_the_window(on_cpu):
    divisive = functools.partial(lrnjax.divisive_norm, weights=[0, 3, 0], implementation=on_cpu)
    x = np.float32([[np.nan, 1, 1], [1e30, 1, 1]])
    assert_close(np.asarray(run(divisive, x))[:, 1:], [[np.nan, 0.5], [0.5, 0.5]])


def test_a_huge_norm(on_cpu):
    y, dx = stepper(lrnjax.l2_normalize, implementation=on_cpu)([6e37, 8e37], np.float32([1e9, 0]))
    assert_close(y, [0.6, 0.8])
    assert_close(dx, [6.4e-30, -4.8e-30])


def test_the_range_of_autodiff():
    plain = stepper(lrn, alpha=1, k=0, implementation="plain")
    for x in (np.float32(1e8) * X, np.float32(1e-14) * NEAR_ONE):
        assert_close(plain(x, G)[1], oracle.lrn_grad(x, G, alpha=1, k=0))
    y, dx = plain(np.float32(1e16) * NEAR_ONE, G)
    assert_close(y, oracle.lrn(np.float32(1e16) * NEAR_ONE, alpha=1, k=0))
    assert np.isnan(dx).all()


def test_a_traced_negative_k_is_used_as_it_is(on_cpu):
    f = functools.partial(lrn, size=1, alpha=1, beta=0.5, implementation=on_cpu)
    assert_close(run(lambda x, k: f(x, k=k), np.float32([1, 5]), -9.0), [np.nan, 1.25])


def test_forward_mode_takes_its_value_from_the_kernel(native):
    assert kernel_calls(jax.jit(lambda x, v: jax.jvp(lrn, [x], [v])).lower(X, G))


def test_zero_padding_takes_no_copy(native):
    lowered = jax.jit(functools.partial(lrnjax.divisive_norm, weights=np.ones(3))).lower(X)
    assert lowered.compile(QUICKLY).memory_analysis().temp_size_in_bytes < X.nbytes
