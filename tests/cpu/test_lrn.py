"""LRN's CPU kernels: each tiling, power and conversion, on each instruction set."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.cpu import wide_oracle
from tests.cpu.support import gradients, on_each_isa, statistic_of, with_extremes

pytestmark = pytest.mark.usefixtures("on_cpu", "x64")
lrn = functools.partial(lrnjax.local_response_norm, reduction="sum", implementation="native")
divisive = functools.partial(lrnjax.divisive_norm, implementation="native")


def calls(shape, dtype, **parameters):
    """An ordinary call, and one with k = 0 of which the slow path takes some parts."""
    g = oracle.random(shape, jnp.dtype(dtype), seed=1)
    ordinary = {"x": oracle.random(shape, jnp.dtype(dtype)), "beta": 0.75, "k": 1.5}
    extreme = {"x": with_extremes(shape, dtype), "beta": 0.4, "k": 0}
    for inputs in (ordinary | parameters, extreme | parameters):
        constants = {n: np.asarray(v, statistic_of(dtype)) for n, v in inputs.items() if n != "x"}
        yield inputs | constants, g


TILINGS = {
    "unrolled, with a table of masks": ((700, 96), (1,), (5,), (2,), "float32"),
    "a long last axis": ((8, 9001), (1,), (5,), (2,), "bfloat16"),
    "several pixels in a vector": ((3000, 3), (1,), (3,), (1,), "float16"),
    "strided": ((3, 200, 121), (1,), (2,), (0,), "float32"),
    "strided, leaning back": ((3, 20, 121), (1,), (2,), (1,), "float32"),
    "float64": ((5, 70, 19), (1,), (5,), (2,), "float64"),
    "any reach": ((70, 111, 9), (1,), (6,), (1,), "float32"),
    "columns, unrolled": ((1, 6, 17001), (1,), (5,), (2,), "float32"),
    "columns, any reach": ((2, 6, 13203), (1,), (6,), (4,), "float32"),
    "box on large maps": ((6, 113, 111), (1, 2), (3, 3), (1, 1), "float32"),
    "box on small maps": ((9, 29, 29), (1, 2), (3, 3), (1, 1), "bfloat16"),
    "box, channels last": ((2, 30, 31, 40), (1, 2), (3, 3), (1, 1), "float32"),
    "box on axes apart": ((9, 9, 31, 10), (0, 2), (5, 2), (1, 1), "float32"),
}


@pytest.mark.parametrize("name", TILINGS)
def test_every_tiling(name):
    shape, axes, sizes, before, dtype = TILINGS[name]
    f = functools.partial(lrn, size=sizes, axis=axes, before=before)

    def step(inputs, g):
        y, scale = f(**inputs, return_scale=True)
        return [
            {"y": f(**inputs)},
            {"y": y, "scale": scale},
            gradients(f, inputs, g, ["x"]),
            gradients(functools.partial(f, cache_scale=False), inputs, g, inputs),
        ]

    both = list(calls(shape, dtype, alpha=0.6))
    window = {"weights": np.ones(sizes), "axes": axes, "before": before}
    expected = [wide_oracle.lrn(g=g, **inputs, **window) for inputs, g in both]
    wide_oracle.assert_all_right(on_each_isa(step, *both), expected)


@pytest.mark.parametrize(
    ("shape", "axes", "window", "dtype"),
    [
        pytest.param((700, 97), (1,), (4,), "float32", id="consecutive runs"),
        pytest.param((1, 5, 17001), (1,), (5,), "bfloat16", id="columns"),
        pytest.param((3, 40, 90), (1, 2), (3, 2), "float64", id="two axes"),
    ],
)
def test_every_tiling_with_weights(shape, axes, window, dtype):
    f = functools.partial(divisive, axis=axes)

    def step(inputs, g):
        return [{"y": f(**inputs)}, *(gradients(f, inputs, g, n) for n in (["x"], inputs))]

    both = list(calls(shape, dtype, weights=abs(oracle.random(window))))
    expected = [wide_oracle.lrn(g=g, **inputs, alpha=1, axes=axes) for inputs, g in both]
    wide_oracle.assert_all_right(on_each_isa(step, *both), expected)


@pytest.mark.parametrize(("shape", "axis"), [((2, 8, 4500), 1), ((1, 8, 17001), 1)])
def test_one_tiny_element_among_zeros_is_found_wherever_it_lies(shape, axis):
    """With k = 0 its neighbours' scales round to 0, as do those of the windows of zeros."""
    f = functools.partial(lrn, size=5, axis=axis, alpha=1.0, beta=0.5, k=0.0)
    g = np.ones(shape, np.float32)
    inputs = [np.zeros(shape, np.float32) for _ in range(8)]
    for channel, x in enumerate(inputs):
        x[0, channel, -77] = 1e-25
    expected = [wide_oracle.lrn(x, g, np.ones(5), 1, 0.5, 0, (axis,)) for x in inputs]

    def step(x):
        return [{"y": f(x)}, gradients(f, {"x": x}, g, ["x"])]

    wide_oracle.assert_all_right(on_each_isa(step, *zip(inputs)), expected)


def test_a_nan_or_an_infinity_stays_in_its_windows():
    x, g = oracle.random((40, 96)), oracle.random((40, 96), seed=1)
    x[0, 0], x[20, 95], x[21, 40], x[-1, -1] = np.nan, np.inf, -np.inf, np.nan
    f = functools.partial(lrn, size=5, alpha=0.6)
    y, _, dx = oracle.lrn_all(x, g, 5, alpha=0.6, reduction="sum")
    for _, [results] in on_each_isa(lambda x: (f(x), *jax.vjp(f, x)[1](g)), (x,)):
        jax.tree.map(oracle.assert_close, results, (y, dx))


def test_the_bits_of_a_power_do_not_depend_on_its_neighbours():
    """Within the reach of a table of powers or beyond it, and on the slow path."""
    x = np.geomspace(1e-9, 1e9, 4096, dtype=np.float32)
    order = np.random.default_rng(0).permutation(len(x))
    betas = np.float32([0.6, 1.0, -0.875, 1.9])
    f = jax.vmap(lambda x, beta: lrn(x, 1, alpha=1.0, k=0.0, beta=beta), (None, 0))
    for _, (y, shuffled) in on_each_isa(f, (x, betas), (x[order], betas)):
        np.testing.assert_allclose(y, x * np.float64(x * x) ** -np.float64(betas[:, None]), 1e-6)
        np.testing.assert_array_equal(shuffled, y[:, order])


def test_the_power_over_all_of_float32():
    """With g = 1 and x = 0, the gradient is the given scale to the power -beta."""
    betas = np.float32([0.75, 0.5, 1.0, 0.1, -0.9, 3.3, 20.0])
    scales = np.exp2(np.linspace(-120, 120, 20001) / np.maximum(abs(betas), 1)[:, None])
    scales = np.float32(np.pad(scales, [(0, 0), (0, 1)], constant_values=np.nan))

    def power(scale, beta):
        x = jnp.zeros_like(scale)
        kwargs = {"scale": scale, "beta": beta, "implementation": "native"}
        return lrnjax.local_response_norm_grad(x, x + 1, 1, **kwargs)

    for _, [powers] in on_each_isa(jax.vmap(power), (scales, betas)):
        np.testing.assert_allclose(powers, scales ** -np.float64(betas[:, None]), rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_every_16_bit_value_is_rounded_as_float32_would_be(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)

    def both(x, wide, k):
        return [lrn(v, 1, alpha=0, beta=0.5, k=k) for v in (x, wide)]

    ks = np.float32([1.0, 1 / 2.25, 4.0, 2.0**-20])
    for _, results in on_each_isa(both, *[(x, x.astype(np.float32), k) for k in ks]):
        for y, wide in results:
            with np.errstate(all="ignore"):
                np.testing.assert_array_equal(np.float32(y), np.float32(wide.astype(dtype)))


def test_groups_are_merged_only_if_their_parameters_are_equal():
    x, weights = oracle.random((50, 3, 20)), np.ones((50, 3), np.float32)
    f = jax.jit(jax.vmap(divisive))
    for last_weight in (1, 3):
        weights = np.append(weights.ravel()[:-1], np.float32(last_weight)).reshape(50, 3)
        expected = np.stack([oracle.divisive(*a) for a in zip(x, weights, strict=True)])
        oracle.assert_close(f(x, weights), expected)
