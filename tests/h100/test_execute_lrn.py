"""LRN's kernels, compiled for an H100 and emulated, against the oracle. The window is on axis 1."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from lrnjax._ops.lrn.pallas import tiles
from lrnjax._ops.lrn.pallas.tiles import Maps, Pixels, Strip
from tests import oracle
from tests.gpu import checks

check = functools.partial(checks.check_lrn, axis=1)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((169, 96), "channels_last"), ((2, 32, 169), "small_maps"), ((2, 16, 1225), "strips")],
)
def test_every_pass_of_each_kernel(run, shape, kernel, dtype):
    check(run, oracle.random(shape, dtype))
    assert all(f"_{kernel}_" in v.ptx for v in run.kernels)


@pytest.mark.parametrize(
    ("shape", "tile"),
    [((91, 24), Pixels(8, 128)), ((2, 16, 131), Strip(8, 128)), ((4, 16, 45), Maps(8, 32))],
)
def test_a_ragged_last_thread_block_and_a_lopsided_window(run, shape, tile):
    check(run, oracle.random(shape), size=4, before=1, tile=tile)


@pytest.mark.parametrize(
    ("shape", "dtype", "size", "before"),
    [
        ((9, 40), jnp.float32, 11, 5),  # the halo spans two runs
        ((1, 24, 37), jnp.float32, 16, 7),
        ((4, 24, 33), jnp.float32, 12, 10),  # the first thread block's halo starts two runs early
        ((3, 2056), jnp.bfloat16, 2, 1),  # one pixel is more than a tile
        ((1, 3), jnp.float32, 1, 0),  # smaller than one fetch
        ((2, 5, 3), jnp.float32, 2, 0),  # padded channels, and rows shorter than a copy
        ((147, 20), jnp.bfloat16, 4, 1),  # padded channels, last
        ((1, 20, 1089), jnp.float16, 2, 0),  # and first
    ],
)
def test_awkward_shapes_and_windows(run, shape, dtype, size, before):
    check(run, oracle.random(shape, dtype), ["saving", "cached"], size=size, before=before)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_windows_and_tiles(run, seed, monkeypatch):
    rng, candidates = np.random.default_rng(seed), tiles.candidates
    monkeypatch.setattr(tiles, "candidates", lambda problem: [rng.choice(candidates(problem))])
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


def test_64_bit_mode(run, x64):
    check(run, oracle.random((2, 8, 5)), ["forward", "recomputing"], size=2, beta=0.6, k=0.0)
