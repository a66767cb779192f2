"""GRN's CPU kernels: each layout, type and way to share the work, on each instruction set."""

import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.cpu import wide_oracle
from tests.cpu.support import gradients, on_each_isa, statistic_of, with_extremes

pytestmark = pytest.mark.usefixtures("on_cpu", "x64")


@pytest.mark.parametrize(
    ("shape", "axis", "masked", "dtype"),
    [
        pytest.param((3, 81, 37), 2, True, "float16", id="whole images"),
        pytest.param((2, 3, 4300), 1, False, "float32", id="whole images, channels first"),
        pytest.param((1, 529, 131), 2, False, "float32", id="threads share an image"),
        pytest.param((1, 131, 529), 1, True, "bfloat16", id="threads share it, channels first"),
        pytest.param((2, 70, 19), 2, False, "float64", id="float64"),
    ],
)
def test_every_layout(shape, axis, masked, dtype):
    mask_shape = [1 if i == axis else n for i, n in enumerate(shape)]
    mask = oracle.random(mask_shape, seed=4) < 0.5 if masked else None
    gamma, beta = oracle.random((2, shape[axis]), statistic_of(dtype), seed=2)
    g = oracle.random(shape, jnp.dtype(dtype), seed=1)

    def f(**inputs):
        axes = {"axis": axis, "spatial_axes": (3 - axis,)}
        return lrnjax.global_response_norm(**inputs, mask=mask, **axes, implementation="native")

    def step(inputs, g):
        return [{"y": f(**inputs)}, gradients(f, inputs, g, inputs)]

    xs = oracle.random(shape, jnp.dtype(dtype)), with_extremes(shape, dtype)
    calls = [({"x": x, "gamma": gamma, "beta": beta}, g) for x in xs]
    expected = [wide_oracle.grn(x, g, gamma, beta, mask, axis, 1e-6) for x in xs]
    wide_oracle.assert_all_right(on_each_isa(step, *calls), expected)


def test_the_sum_of_the_norms_overflows():
    x = np.full((1, 8, 8, 32), 2e36, np.float32)
    y = lrnjax.global_response_norm(x, np.ones(32), np.zeros(32), implementation="native")
    np.testing.assert_allclose(y, 2 * x, rtol=1e-6)
