"""L2 normalization's CPU kernels: each tiling and type, on each instruction set."""

import functools

import jax.numpy as jnp
import pytest

import lrnjax
from tests import oracle
from tests.cpu import wide_oracle
from tests.cpu.support import gradients, on_each_isa, with_extremes

pytestmark = pytest.mark.usefixtures("on_cpu", "x64")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param((701, 97, 1), "float32", id="contiguous"),
        pytest.param((3, 20001, 1), "float64", id="contiguous, summed in parts"),
        pytest.param((900, 3, 1), "float16", id="shorter than a vector"),
        pytest.param((50, 70, 19), "bfloat16", id="strided"),
        pytest.param((1, 300, 301), "float32", id="strided, summed in parts"),
        pytest.param((3, 3, 9001), "float32", id="tasks share a slab"),
    ],
)
def test_every_tiling(shape, dtype):
    f = functools.partial(lrnjax.l2_normalize, axis=1, epsilon=1e-3, implementation="native")
    g = oracle.random(shape, jnp.dtype(dtype), seed=1)

    def step(x, g):
        y, norm = f(x, return_norm=True)
        return [{"y": f(x)}, {"y": y, "norm": norm}, gradients(f, {"x": x}, g, ["x"])]

    calls = [(oracle.random(shape, jnp.dtype(dtype)), g), (with_extremes(shape, dtype), g)]
    expected = [wide_oracle.l2(x, g, 1, 1e-3) for x, g in calls]
    wide_oracle.assert_all_right(on_each_isa(step, *calls), expected)
