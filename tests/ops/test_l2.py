"""`l2_normalize`, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax._core.op import Target
from lrnjax._math.norm import norm_of
from tests import oracle
from tests.support import check_l2, each, jit_quickly, on, with_gradients

LAST, FIRST = ((3, 5, 7, 97), -1), ((3, 19, 13, 13), 1)


@each(
    "dtype shape axis",
    kernels=[(dtype, *layout) for dtype in ("float16", "bfloat16") for layout in (LAST, FIRST)],
    native=[("float64", *LAST), ("float64", *FIRST)],
    xla=[("float16", *FIRST)],
)
def test_dtypes_and_layouts(implementation, x64, dtype, shape, axis):
    check_l2(implementation, oracle.random(shape, jnp.dtype(dtype)), axis=axis)


@each(
    "shape axis",
    kernels=[((5,), 0), ((40, 3), 1), ((4, 5, 6, 3), (2, 1)), ((4, 5, 6), (0, 1, 2))],
    native=[((4, 5, 1, 6), (1, 3)), ((2, 300_000), 1), ((100_000, 3), 0)],
    xla=[((4, 5, 6), (0, 2))],
)
def test_axes(implementation, shape, axis):
    check_l2(implementation, oracle.random(shape), axis=axis)


@pytest.mark.parametrize("implementation", [None, "plain"])
def test_no_axes_leave_each_element_alone(implementation):
    x = np.float32([0, 3, 0, -8, 1e30, 0.125])
    f = functools.partial(lrnjax.l2_normalize, axis=(), epsilon=0.25, implementation=implementation)
    y, norm = f(x, return_norm=True)
    np.testing.assert_array_equal(y, [0, 1, 0, -1, 1, 0.5])
    np.testing.assert_array_equal(norm, abs(x))
    oracle.assert_close(jit_quickly(jax.grad(lambda x: f(x).sum()))(x), [4, 0, 4, 0, 0, 4])


@on("xla", "native", "pallas")
def test_a_large_epsilon_clamps_some_norms(implementation):
    x = oracle.random((64, 4))
    assert 10 < (np.linalg.norm(x, axis=1) < 1.8).sum() < 54
    check_l2(implementation, x, epsilon=1.8)


ALL_ZERO = [
    (0, "float16", 1e-12, 0),
    (1, "float16", 0.25, 4),
    (1, "float32", 1e-12, 1e12),
    (0, "float32", 0, 0),
]


@each("axis dtype epsilon slope", kernels=ALL_ZERO, xla=ALL_ZERO[::2], plain=ALL_ZERO[1::2])
def test_an_all_zero_pixel(implementation, axis, dtype, epsilon, slope):
    x = np.zeros((3, 3), dtype)
    f = functools.partial(
        lrnjax.l2_normalize, axis=axis, epsilon=epsilon, implementation=implementation
    )
    y, gradients = with_gradients(f)({"x": x}, np.ones_like(x))
    assert not np.any(jax.device_get(y))
    oracle.assert_close(gradients["x"], np.full(x.shape, slope))


@each("axis", kernels=[(0,), (1,)], xla=[(1,)])
def test_a_nan_stays_in_its_pixel(implementation, axis):
    x = oracle.random((7, 9))
    x[3, 4] = np.nan
    y, _ = check_l2(implementation, x, axis=axis)
    assert np.isnan(y).sum() == x.shape[axis]


@on("native", "pallas", "plain")
def test_gradient_through_the_norm(implementation):
    x, h = oracle.random((4, 6)), oracle.random((4, 1), seed=1)
    f = functools.partial(lrnjax.l2_normalize, return_norm=True, implementation=implementation)
    dx = jit_quickly(jax.grad(lambda x: (f(x)[1] * h).sum()))(x)
    oracle.assert_close(dx, h * oracle.l2(x))


def test_the_residuals_are_x_and_the_norm():
    pullback = jax.eval_shape(lambda x: jax.vjp(lrnjax.l2_normalize, x)[1], jnp.ones((4, 6)))
    assert sorted(v.shape for v in jax.tree.leaves(pullback)) == [(4, 1), (4, 6)]


def test_a_very_long_norm_does_not_drift():
    check_l2(None, np.full((1_500_000, 2), 0.3, np.float32), axis=0)


def test_there_is_no_conv():
    with pytest.raises(ValueError, match="has only native, pallas, xla and plain"):
        lrnjax.l2_normalize(np.ones(3), implementation="conv")


def test_the_sum_for_a_gpu_keeps_bad_values_apart_inside_shard_map():
    x = oracle.random((6, 400))
    x[1, 3], x[2, :2], x[3, :2], x[4] = np.nan, np.inf, (np.inf, np.nan), 0
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))

    @jit_quickly
    @jax.shard_map(mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
    def norm(x):
        return norm_of(x, (-1,), Target("cuda")).rounded()

    oracle.assert_each_close(norm(x), np.linalg.norm(np.float64(x), axis=1, keepdims=True))
