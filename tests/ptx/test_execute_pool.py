"""The fused LRN-pool's kernels, compiled and emulated, against the oracle."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests import oracle
from tests.ptx.checks import POWERS_OUT_OF_RANGE, check_pool, random_bias


@pytest.mark.parametrize("pool_first", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_several_bands_and_images(run, dtype, pool_first):
    # Without ceil_mode, no window holds the last row or the last column.
    x = oracle.random((2, 20, 6, 40), dtype)
    kwargs = {"bias": random_bias(40), "relu": True, "pool_first": pool_first}
    check_pool(run, x, ceil_mode=pool_first, **kwargs)


@pytest.mark.parametrize(("pool_first", "dtype"), [(False, jnp.float32), (True, jnp.bfloat16)])
def test_a_forward_pass_that_saves_nothing(run, pool_first, dtype):
    x = oracle.random((1, 9, 35, 96), dtype)
    check_pool(run, x, save=False, bias=random_bias(96), relu=True, pool_first=pool_first)


def test_padding_odd_channels_and_a_lopsided_window(run):
    geometry = {"window_shape": (3, 2), "strides": (1, 1), "padding": ((2, 1), (1, 1))}
    x = oracle.random((4, 3, 13), jnp.float16)
    check_pool(run, x, bias=random_bias(13), size=2, before=0, **geometry)


def test_gaps_between_windows_and_a_window_wider_than_a_run(run):
    geometry = {"window_shape": (1, 2), "strides": (2, 1), "padding": "SAME"}
    check_pool(run, oracle.random((1, 4, 2, 512)), size=6, **geometry)


@pytest.mark.parametrize(
    ("shape", "kwargs"),
    [((3, 2, 2, 16), {}), ((2, 1, 7, 16), {"strides": (3, 3), "pool_first": True})],
)
def test_a_ceil_mode_window_larger_than_the_input(run, shape, kwargs):
    check_pool(run, oracle.random(shape), size=3, ceil_mode=True, **kwargs)


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_geometries(run, seed):
    rng = np.random.default_rng(seed)
    batch, height, width, channels = rng.integers((1, 4, 4, 1), (3, 9, 30, 200)).tolist()
    window_shape = rng.integers(1, 5, 2).tolist()
    check_pool(
        run,
        oracle.random((batch, height, width, channels), rng.choice(["float32", "bfloat16"])),
        size=int(rng.integers(1, 6)),
        beta=float(rng.choice([0.75, 0.5, 0.6])),
        window_shape=window_shape,
        strides=rng.integers(1, 4, 2).tolist(),
        padding=[rng.integers(0, n, 2).tolist() for n in window_shape],
        ceil_mode=bool(rng.integers(2)),
        pool_first=bool(seed % 2),
    )


def test_ties_nan_and_infinite_values_beside_padding(run):
    x = np.round(oracle.random((1, 4, 5, 16)))
    x[0, :2, :2, 5] = -np.inf
    x[0, 2, 1:3, 0] = x[0, 3, 4, 15] = np.nan
    geometry = {"window_shape": (2, 2), "strides": (1, 1), "padding": ((1, 1), (1, 1))}
    check_pool(run, x, size=2, pool_first=True, **geometry)


@pytest.mark.parametrize(("values", "kwargs"), POWERS_OUT_OF_RANGE)
def test_a_power_out_of_range_with_a_result_in_range(run, values, kwargs):
    x = np.float32(values).reshape(1, 1, 1, -1)
    geometry = {"window_shape": (1, 1), "strides": (1, 1)}
    check_pool(run, x, close=oracle.assert_each_close, **geometry, **kwargs)
