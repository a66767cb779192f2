"""LRN's kernels, compiled and emulated, against the oracle. The window is on axis 1."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax._ops.lrn import pallas
from tests import oracle
from tests.gpu.calls import describe
from tests.ptx import checks

check = functools.partial(checks.check_lrn, axis=1)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    ("shape", "kernel"), [((69, 96), "channels_last"), ((2, 48, 69), "channels_first")]
)
def test_every_pass_of_each_kernel(run, shape, kernel, dtype):
    check(run, oracle.random(shape, dtype), size=4 if dtype == jnp.bfloat16 else 5)
    assert all(f"_{kernel}_" in v.ptx for v in run.kernels)


@pytest.mark.parametrize(
    ("shape", "dtype", "size", "before"),
    [
        ((9, 40), jnp.float32, 11, 5),  # a window reaches several lanes
        ((9, 64), jnp.float32, 32, 3),  # warps hold whole pixels
        ((9, 72), jnp.bfloat16, 32, 30),  # half of the lanes are spare
        ((1, 24, 37), jnp.float32, 16, 7),
        ((2, 35, 33), jnp.float32, 12, 10),  # the last run is short
        ((3, 2056), jnp.bfloat16, 2, 1),  # one pixel is more than a thread block
        ((1, 3), jnp.float32, 1, 0),
        ((2, 5, 3), jnp.float32, 5, 0),  # the window is as long as the axis
        ((47, 22), jnp.bfloat16, 4, 1),  # runs of 2 channels
        ((47, 7), jnp.float16, 5, 2),  # and of 1
        ((5, 21), jnp.float32, 11, 2),  # too short for this window
    ],
)
def test_awkward_shapes_and_windows(run, shape, dtype, size, before):
    check(run, oracle.random(shape, dtype), ["saving", "cached"], size=size, before=before)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_windows(run, seed):
    rng = np.random.default_rng(seed)
    outer, channels, size = rng.integers(1, (4, 40, 10)).tolist()
    pixels = int(8 * 100 ** rng.random())
    shape = (outer, channels, pixels) if seed % 3 else (pixels, channels)
    x = oracle.random(shape, rng.choice(["float32", "bfloat16"]))
    check(run, x, [checks.LRN_PASSES[seed % 4]], size=size, before=int(rng.integers(size)))


@pytest.mark.parametrize("beta", [0.0, 0.5, 0.75, 1.0, 0.3, 1.5, -2.5])
def test_any_beta(run, beta):
    check(run, oracle.random((64, 8)), ["forward", "recomputing"], size=3, beta=beta)


def test_each_element_of_mixed_magnitudes(run):
    check(run, oracle.mixed_magnitudes((64, 24)), ["forward"], close=oracle.assert_each_close)


@pytest.mark.parametrize(
    ("magnitude", "kwargs"),
    [
        (1e18, {}),
        (1e8, {"gain": 1e-20}),
        (1e-16, {"k": 0.0}),
        (1e-15, {"k": 0.0, "beta": 0.9}),
        (1e17, {"k": 0.0, "beta": 0.9}),
        (1e10, {"beta": 2.0, "gain": 1e20}),
    ],
)
def test_no_step_leaves_the_range_that_the_result_is_in(run, magnitude, kwargs):
    x = oracle.random((16, 8)) * np.float32(magnitude)
    check(run, x, ["forward", "recomputing"], size=3, **kwargs)


@pytest.mark.parametrize(("values", "kwargs"), checks.POWERS_OUT_OF_RANGE)
def test_a_power_out_of_range_with_a_result_in_range(run, values, kwargs):
    check(run, np.float32([values]), close=oracle.assert_each_close, **kwargs)


@pytest.mark.parametrize(("shape", "beta"), [((6, 8), 0.6), ((2, 16, 9), 0.75), ((4, 8, 32), 1.0)])
def test_nan_and_inf_stay_inside_their_windows_and_their_pixel(run, shape, beta):
    x = oracle.random(shape)
    pixels = x.reshape(*shape[:2], -1)
    pixels[0, -1, -1] = pixels[1, 0, 0] = np.nan
    pixels[1, 4, 0] = np.inf
    check(run, x, ["forward", "recomputing"], size=3, beta=beta)


@pytest.mark.parametrize("beta", [0.75, 0.6])
def test_outliers_overflowing_squares_and_zero_scales(run, beta):
    x = np.float32([[30000, 100, 0, 0, 0, 1, 1, 1], [0, 0, 1, -3e37, 2, 0, 0, 0], [0] * 8])
    check(run, x, ["forward", "recomputing"], size=3, alpha=3.0, beta=beta, k=0.0)


def test_squares_that_overflow_float16(run):
    check(run, np.full((1, 5), 300, np.float16), ["forward"], alpha=1e-4, k=1.0)


def test_alpha_zero_ignores_overflowing_squares(run):
    x = oracle.random((2, 8)) * np.float32(1e30)
    check(run, x, ["saving", "recomputing"], size=2, alpha=0.0)


def test_alpha_zero_keeps_an_infinity_to_itself(run):
    x = oracle.random((2, 8))
    x[0, 3] = np.inf
    op = describe(lrnjax.local_response_norm, x, alpha=0.0, k=16.0)
    forward, _ = checks.passes(run, pallas, op, x)
    oracle.assert_each_close(forward(save=False)[0], x / 8)


def test_64_bit_mode(run, x64):
    check(run, oracle.random((2, 8, 5)), ["forward", "recomputing"], size=2, beta=0.6, k=0.0)
