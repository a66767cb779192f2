"""The block's kernels in Pallas's GPU interpreter, with its bounds and race checks on.

Unwritten memory holds NaN there, so a lane that escapes its mask spoils the result.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax._core.op import Target
from lrnjax._ops.pool import pallas, xla
from lrnjax._ops.pool.api import make_pool_op
from lrnjax._ops.pool.pallas.tiles import Tile
from tests import oracle
from tests.gpu.interpreter import assert_no_race, checking_interpreter, run_on_cpu

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")

H100 = Target("cuda", "NVIDIA H100 80GB HBM3")


def pool(x, **kwargs):
    arguments = inspect.signature(lrnjax.local_response_norm_pool).bind(x, **kwargs)
    arguments.apply_defaults()
    del arguments.arguments["implementation"]
    return make_pool_op(**arguments.arguments)


@pytest.fixture
def check(capfd, caplog):
    """Compares `y` and the gradients with the oracle's, and the residuals with those of `xla`."""

    def check(x, tile, *, backward=True, **kwargs):
        kwargs = {"alpha": 2.0, "k": 1.5} | kwargs
        op = pool(x, **kwargs)
        g = oracle.random(op.result_types(x)[0].shape, x.dtype, seed=1)
        options = {"target": H100, "tile": tile, "interpret": checking_interpreter()}
        wrt = frozenset(op.parameters)

        def run(x, g):
            y, saved = pallas.forward(op, x, save=True, **options)
            gradients = pallas.backward(op, x, saved, g, wrt=wrt, **options) if backward else None
            return y, saved, gradients, xla.forward(op, x, save=True, target=H100)[1]

        y, saved, gradients, residuals = run_on_cpu(run, x, g)
        assert_no_race(capfd, caplog)
        expected = oracle.lrn_pool_all(x, g, **kwargs)
        assert y.dtype == x.dtype
        oracle.assert_close(y, expected[0])
        for actual, residual in zip(saved, residuals, strict=True):
            np.testing.assert_array_equal(actual, residual, strict=True)
        if backward:
            dop, dx = gradients
            assert dx.dtype == x.dtype and dop.keys() == wrt
            oracle.assert_close(dx, expected[1])
            if wrt:
                oracle.assert_close(dop["bias"], expected[2])

    return check


def bias(channels):
    return oracle.random((channels,), seed=2)


def test_alexnet_over_several_strips_bands_and_images(check):
    x = oracle.random((2, 6, 68, 16))  # no window holds the last row or the last column
    check(x, Tile(run=4, steps=2, stages=2), bias=bias(16), relu=True)


def test_googlenet_pools_first_and_rounds_up(check):
    x = oracle.random((1, 6, 34, 32), jnp.bfloat16)
    options = {"pool_first": True, "ceil_mode": True, "size": 3}
    check(x, Tile(run=4, steps=2, stages=1), bias=bias(32), relu=True, **options)


def test_padding_padded_channels_and_a_lopsided_window(check):
    geometry = {"window_shape": (3, 2), "strides": (1, 1), "padding": ((2, 1), (1, 1))}
    x = oracle.random((4, 3, 13), jnp.float16)
    check(x, Tile(run=4, steps=3, stages=3), bias=bias(13), size=2, before=0, **geometry)


def test_gaps_between_windows_and_a_halo_wider_than_a_run(check):
    geometry = {"window_shape": (1, 2), "strides": (2, 1), "padding": "SAME"}
    check(oracle.random((1, 4, 2, 512)), Tile(run=4, steps=1, stages=2), size=6, **geometry)


def test_ties_nan_and_infinite_values_beside_padding(check):
    x = np.round(oracle.random((1, 4, 5, 16)))
    x[0, :2, :2, 5] = -np.inf
    x[0, 2, 1:3, 0] = x[0, 3, 4, 15] = np.nan
    options = {
        "window_shape": (2, 2),
        "strides": (1, 1),
        "padding": ((1, 1), (1, 1)),
        "pool_first": True,
    }
    check(x, Tile(run=4, steps=5, stages=1), size=2, **options)


def test_the_race_check_notices_a_missing_barrier(check, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    options = {"size": 1, "window_shape": (1, 1), "strides": (1, 1), "backward": False}
    with pytest.raises(AssertionError, match="RACE DETECTED"):
        check(oracle.random((2, 1, 16)), Tile(run=4, steps=2, stages=1), **options)
