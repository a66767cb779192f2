"""The kinds of input on which other LRNs fail, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.support import check_lrn, each, jit_quickly, on, with_gradients

NAN, INF = np.nan, np.inf

# x, then size, before, alpha, beta and k for reduction="sum", then y worked out from the formula.
FAULTS = {
    "a running sum cancels": (
        [3e4, 100, 0, 0, 0, 1, 1, 1],
        (3, 1, 1, 0.75, 1),
        [3e4 / 900010001**0.75, 100 / 900010001**0.75, 0, 0, 0, 3**-0.75, 4**-0.75, 3**-0.75],
    ),
    "a NaN leaves its window": ([NAN, 1, 1, 1], (3, 1, 1, 1, 1), [NAN, NAN, 1 / 4, 1 / 3]),
    "an infinity leaves its window": ([INF, 1, 1, 1], (3, 1, 1, 1, 1), [NAN, 0, 1 / 4, 1 / 3]),
    "an even window leans back": ([1, 2, 4], (2, 1, 0.5, 1, 0), [2, 0.8, 0.4]),
    "an even window leans on": ([1, 2, 4], (2, 0, 0.5, 1, 0), [0.4, 0.2, 0.5]),
    "the window is wider than the axis": ([3, 4], (9, 4, 1, 0.5, 0), [0.6, 0.8]),
    "size is taken as a radius": ([1] * 5, (5, 2, 1, 1, 1), [1 / 4, 1 / 5, 1 / 6, 1 / 5, 1 / 4]),
    "k is dropped": ([1], (1, 0, 1, 1, 2), [1 / 3]),
    "the sign is lost": ([-3, 0, 3], (3, 1, 1, 1, 1), [-0.3, 0, 0.3]),
    "beta is negative": ([1, 2, 3], (3, 1, 1, -1, 1), [6, 30, 42]),
    "x is 0": ([0, 1, 2], (3, 1, 1, 1, 1), [0, 1 / 6, 1 / 3]),
}


def lines(values, axis, dtype=np.float32):
    """Enough lines, along the axis or across it, for the kernels' vector and unrolled paths."""
    return np.moveaxis(np.tile(np.asarray(values, dtype), (640, 1)), 1, axis)


def as_lrn(x, size, before, alpha, **kwargs):
    return lrnjax.local_response_norm(
        x, size, before=before, alpha=alpha, reduction="sum", **kwargs
    )


def as_lrn_pool(x, size, before, alpha, **kwargs):
    window = {"size": size, "before": before, "alpha": alpha, "reduction": "sum"}
    return lrnjax.local_response_norm_pool(x, window_shape=1, strides=1, **window, **kwargs)


def as_divisive_norm(x, size, before, alpha, **kwargs):
    weights = jnp.full(size, alpha, jnp.float32)
    if before != (size - 1) // 2:  # its centre is fixed, so a weight of 0 moves the window
        weights = jnp.pad(weights, (0, 1))
    return lrnjax.divisive_norm(x, weights, **kwargs)


OPERATORS = {
    "LRN": as_lrn,
    "LRN, channels first": lambda x, *a, **k: as_lrn(x.T, *a, axis=0, **k).T,
    "LRN, then pool": as_lrn_pool,
    "pool, then LRN": functools.partial(as_lrn_pool, pool_first=True),
    "divisive_norm": as_divisive_norm,
}


@each(
    "operator",
    kernels=[(name,) for name in OPERATORS if name != "divisive_norm"],
    native=[("divisive_norm",)],
    xla=[("LRN",)],
)
def test_known_faults(implementation, operator):
    """Every operator that contains LRN is set up to compute just that."""

    def step(x, g, size, before, alpha, beta, k):
        options = {"beta": beta, "k": k, "implementation": implementation}
        y, pullback = jax.vjp(lambda x: OPERATORS[operator](x, size, before, alpha, **options), x)
        return y, *pullback(g)

    # Traced constants let the cases share programs, but the GPU kernels need Python numbers.
    step = jit_quickly(step, static_argnums=range(2, 7 if implementation == "pallas" else 4))
    for fault, (values, (size, before, *constants), by_hand) in FAULTS.items():
        if implementation == "xla" and size != 3 and "leans back" not in fault:
            continue  # each window is another program, and `test_windows` has more
        # Zeros at the end are as good as the padding, and give every case one shape.
        x = lines(np.pad(np.float32(values), (0, 8 - len(values))), 1).reshape(1, 2, -1, 8)
        g, (alpha, beta, k) = oracle.random(x.shape), map(float, constants)
        y, dx = jax.device_get(step(x, g, size, before, alpha, beta, k))
        kwargs = {"before": before, "alpha": alpha, "beta": beta, "k": k, "reduction": "sum"}
        actual = y.reshape(-1, 8)[:, : len(values)]
        np.testing.assert_allclose(actual, lines(by_hand, 1), rtol=3e-6, err_msg=fault)
        oracle.assert_close(dx, oracle.lrn_grad(x, g, size, **kwargs))


@pytest.mark.parametrize(("reduction", "k", "middle"), [("sum", 2, 23.2368), ("mean", 1, 59.4604)])
def test_the_alexnet_paper_and_caffe_differ(reduction, k, middle):
    y = lrnjax.local_response_norm(np.full(5, 100.0), 5, k=k, reduction=reduction)
    assert np.asarray(y)[2] == pytest.approx(middle, abs=1e-4)


def test_derivatives_worked_out_by_hand():
    kwargs = {"alpha": 1, "beta": 1, "reduction": "sum"}
    grad = jax.grad(lambda x: lrnjax.local_response_norm(x, 3, **kwargs).sum())
    first, second = jit_quickly(lambda x: jax.jvp(grad, [x], [x * 0 + 1]))(np.float32([0, 1, 2]))
    oracle.assert_close(first, [1 / 2, 0, -1 / 6])
    oracle.assert_close(second, [-5 / 9, -11 / 18, 1 / 9])


@each("axis", kernels=[(0,), (2,)], native=[((0, 1),), ((1, 2),)], xla=[((1, 2),)])
def test_a_bad_value_stays_in_its_window(implementation, axis):
    x = oracle.random((9, 40, 33))
    x[0, 0, 0] = x[4, 20, 32] = x[-1, 21, 0] = NAN
    x[0, 9, 9] = x[4, 30, 0] = x[-1, -1, -1] = INF
    check_lrn(implementation, x, 3, alpha=2.0, axis=axis)


@each("axis", kernels=[(0,), (1,)], xla=[(1,)])
@pytest.mark.usefixtures("no_redo")
def test_squares_that_overflow_float16(implementation, axis):
    y, _ = check_lrn(implementation, lines([300] * 5, axis, np.float16), 5, axis=axis)
    assert np.min(jax.device_get(y)) == pytest.approx(300 * 10**-0.75, rel=5e-4)


@on("native", "pallas")
def test_alpha_zero_ignores_squares_that_overflow(implementation):
    check_lrn(implementation, lines([1e30, 1, -2], 1), 3, alpha=0, k=2)


@each("axis beta", kernels=[(0, 0.75), (1, 0.6), (0, 0), (1, -1)], xla=[(1, -1)])
@pytest.mark.usefixtures("no_redo")
def test_k_zero_on_an_all_zero_window(implementation, axis, beta):
    x = lines([0, 0, 0, 0, 1, 2], axis)
    y, dx = jax.device_get(check_lrn(implementation, x, 3, alpha=1, beta=beta, k=0, axis=axis))
    assert not np.take(y, range(3), axis).any() and not np.take(dx, range(3), axis).any()


@pytest.mark.parametrize("shape", [(0,), (0, 5), (2, 0, 3)])
def test_empty_arrays(shape):
    check_lrn(None, np.zeros(shape, np.float16), 3)
    y, norm = jax.device_get(lrnjax.l2_normalize(np.zeros(shape), return_norm=True))
    assert (y.shape, norm.shape, norm.any()) == (shape, (*shape[:-1], 1), False)


@pytest.mark.parametrize("size", [10**6, 10**15])
def test_a_huge_size_divides_alpha_but_builds_nothing(size):
    check_lrn(None, oracle.random((3, 8)), size, alpha=float(size))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64, bool])
def test_integer_images(dtype):
    x = np.random.default_rng(0).integers(0, 256, (4, 8)).astype(dtype)
    y = lrnjax.local_response_norm(x, alpha=1.0)
    assert y.dtype == np.float32
    oracle.assert_close(y, oracle.lrn(x, alpha=1.0))


def test_numpy_scalars_do_not_widen_the_result(x64):
    kwargs = {"alpha": np.float64(2), "beta": np.float16(0.75), "k": np.int8(2)}
    x = oracle.random((4, 8), np.float16)
    y = lrnjax.local_response_norm(
        x,
        np.int64(4),
        axis=np.int32(1),
        before=np.uint8(2),
        **kwargs,
    )
    assert y.dtype == np.float16
    oracle.assert_close(y, oracle.lrn(x, 4, alpha=2, k=2, before=2))


@each("beta", native=[(0.75,), (0.5,), (0.6,)])
def test_a_traced_k_that_makes_the_scale_negative_shows_as_nan(implementation, beta):
    f = functools.partial(lrnjax.local_response_norm, beta=beta, implementation=implementation)
    ones = np.ones(3, np.float32)
    y, gradients = with_gradients(f)({"x": ones, "k": -1.0}, ones)
    assert np.isnan(y).all() and np.isnan(gradients["x"]).all()
