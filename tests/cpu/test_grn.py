"""GRN's CPU kernel on values whose sums leave the range, though its results do not."""

import functools

import jax
import numpy as np
import pytest

import lrnjax
from tests import oracle

pytestmark = pytest.mark.usefixtures("on_cpu")
grn = functools.partial(lrnjax.global_response_norm, implementation="native")


def test_the_sum_of_the_norms_overflows(isa):
    x = np.full((1, 8, 8, 32), 2e36, np.float32)
    np.testing.assert_allclose(grn(x, np.ones(32), np.zeros(32)), 2 * x, rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        pytest.param((3, 9, 9, 37), -1, id="whole images"),
        pytest.param((1, 23, 23, 131), -1, id="threads share an image"),
        pytest.param((1, 131, 23, 23), 1, id="threads share an image, channels first"),
    ],
)
def test_the_largest_and_smallest_norms(isa, shape, axis):
    kwargs = {"axis": axis, "epsilon": 0.0}
    gamma, beta = oracle.random((shape[axis],), seed=1), np.zeros(shape[axis], np.float32)

    @jax.jit
    def step(x, g):
        y, vjp = jax.vjp(lambda x: grn(x, gamma, beta, **kwargs), x)
        return y, *vjp(g)

    # First a norm is above 1e38, and the sum of g * x overflows. Then that sum underflows.
    for x_factor, g_factor in [(1e37, 100.0), (1e-30, 1e-12)]:
        x = oracle.random(shape) * np.float32(x_factor)
        g = (oracle.random(shape, seed=2) + oracle.random(shape)) * np.float32(g_factor)
        y, dx = step(x, g)
        expected_y, expected = oracle.grn_step(x, g, gamma, beta, **kwargs)
        oracle.assert_close(y, expected_y)
        oracle.assert_close(dx, expected["x"])
