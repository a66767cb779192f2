"""LRN's kernels in Pallas's GPU interpreter, with its bounds and race checks on.

Unwritten memory holds NaN there, so a lane that escapes its mask spoils the result.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lrnjax._ops.lrn import pallas
from lrnjax._ops.lrn.op import LRN, Window
from lrnjax._ops.lrn.pallas.tiles import Maps, Pixels, Strip
from tests import oracle
from tests.gpu.interpreter import assert_no_race, checking_interpreter, run_on_cpu

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")


@pytest.fixture
def check(capfd, caplog):
    """Compares kernels with the oracle, on an `x` of shape (outer, channels, inner)."""

    def check(x, modes, *, size=5, before=2, a=0.7, beta=0.75, k=1.5, tile=None, gain=1):
        op = LRN((Window(-2, before, size - 1 - before),), a, beta, k)
        g = oracle.random(x.shape, x.dtype, seed=1) * x.dtype.type(gain)
        y, scale, dx = oracle.lrn_all(
            x, g, size, before=before, alpha=a, beta=beta, k=k, axis=1, reduction="sum"
        )
        with np.errstate(over="ignore"):
            scale = scale.astype(np.float32)
        options = {"target": None, "tile": tile, "interpret": checking_interpreter()}
        for mode in modes:
            if mode in ("forward", "saving"):
                f = functools.partial(pallas.forward, op, save=mode == "saving", **options)
                actual, saved = run_on_cpu(f, x)
                oracle.assert_close(actual, y)
                if mode == "saving":
                    assert saved[0].dtype == np.float32
                    np.testing.assert_allclose(saved[0], scale, rtol=1e-6)
                else:
                    assert saved == ()
            else:
                f = functools.partial(pallas.backward, op, wrt=frozenset(), **options)
                _, actual = run_on_cpu(f, x, (scale,) if mode == "cached" else (), g)
                oracle.assert_close(actual, dx)
            assert actual.dtype == x.dtype
        assert_no_race(capfd, caplog)

    return check


@pytest.mark.parametrize(
    ("shape", "tile", "modes"),
    [
        ((91, 24, 1), Pixels(8, 128), ["forward", "cached"]),
        ((2, 16, 131), Strip(8, 128), ["saving", "recomputing"]),
        ((4, 16, 45), Maps(8, 32), ["saving", "recomputing"]),
    ],
)
def test_several_blocks_with_a_ragged_tail_and_a_lopsided_window(check, shape, tile, modes):
    check(oracle.random(shape), modes, size=4, before=1, tile=tile)


@pytest.mark.parametrize(
    ("shape", "dtype", "mode"),
    [
        ((45, 96, 1), jnp.bfloat16, "saving"),
        ((33, 256, 1), jnp.float16, "recomputing"),
        ((1, 32, 13 * 13), jnp.bfloat16, "cached"),
        ((1, 32, 11 * 11), jnp.float16, "forward"),
        ((1, 16, 27 * 27), jnp.bfloat16, "cached"),
    ],
)
def test_real_maps_with_the_default_tiles(check, shape, dtype, mode):
    check(oracle.random(shape, dtype), [mode])


@pytest.mark.parametrize(
    ("shape", "size", "before", "mode"),
    [
        ((9, 40, 1), 11, 5, "recomputing"),  # the halo spans two rows
        ((1, 24, 37), 16, 7, "forward"),
        ((4, 24, 33), 12, 10, "forward"),  # the first block's halo starts two runs early
        ((1, 2056, 1), 2, 1, "forward"),  # one pixel is more than a tile
        ((2, 5, 3), 2, 0, "cached"),  # padded channels, and rows shorter than a copy
        ((1, 3, 1), 1, 0, "recomputing"),  # smaller than one fetch
    ],
)
def test_awkward_shapes_and_windows(check, shape, size, before, mode):
    check(oracle.random(shape), [mode], size=size, before=before)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0, 0.3, -2.5])
def test_any_beta(check, beta):
    check(oracle.random((8, 8, 1)), ["recomputing"], size=2, before=0, beta=beta)


@pytest.mark.parametrize("magnitude", [1e-15, 1e17])
def test_the_general_power_keeps_its_digits_far_from_one(check, magnitude):
    x = oracle.random((64, 8, 1)) * np.float32(magnitude)
    check(x, ["forward"], size=3, before=1, beta=0.9, k=0.0)


@pytest.mark.parametrize(
    ("magnitude", "options"),
    [
        (1e18, {}),
        (1e8, {"gain": 1e-20}),
        (1e-16, {"k": 0.0}),
        (1e10, {"beta": 2.0, "gain": 1e20}),
    ],
)
def test_no_step_leaves_the_range_that_the_result_is_in(check, magnitude, options):
    x = oracle.random((8, 8, 1)) * np.float32(magnitude)
    check(x, ["recomputing"], size=3, before=1, **options)


@pytest.mark.parametrize(
    ("shape", "beta"), [((6, 8, 1), 0.6), ((2, 16, 9), 0.75), ((4, 8, 32), 1.0)]
)
def test_nan_and_inf_stay_inside_their_windows_and_their_pixel(check, shape, beta):
    x = oracle.random(shape)
    x[0, -1, -1], x[1, 0, 0], x[1, 4, 0] = np.nan, np.nan, np.inf
    check(x, ["recomputing"], size=3, before=1, beta=beta)


@pytest.mark.parametrize("beta", [0.75, 0.6])
def test_outliers_overflowing_squares_and_zero_scales(check, beta):
    x = np.zeros((3, 8, 1), np.float32)
    x[0, :, 0] = [30000, 100, 0, 0, 0, 1, 1, 1]
    x[1, :, 0] = [0, 0, 1, -3e37, 2, 0, 0, 0]
    check(x, ["forward", "recomputing"], size=3, before=1, a=1.0, beta=beta, k=0.0)


def test_squares_that_overflow_float16(check):
    check(np.full((1, 5, 1), 300, np.float16), ["forward"], a=2e-5, k=1.0)


def test_alpha_zero_ignores_overflowing_squares(check):
    x = oracle.random((2, 8, 1)) * np.float32(1e30)
    check(x, ["saving", "recomputing"], size=2, before=0, a=0.0)


def test_64_bit_mode(check, x64):
    check(oracle.random((2, 8, 5)), ["forward"], size=2, before=1, beta=0.6, k=0.0)


def test_the_race_check_notices_a_missing_barrier(check, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    with pytest.raises(AssertionError, match="a race"):
        check(oracle.random((8, 8, 1)), ["forward"], size=1, before=0)
