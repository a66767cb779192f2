"""Each kernel in Pallas's GPU interpreter, with its bounds and race checks on.

This needs no CUDA, and runs a kernel's Python. tests/h100 runs the code that is generated from it,
on many more cases. Unwritten memory holds NaN here, so a missing mask spoils the result.
"""

import functools

import jax
import jax.numpy as jnp
import pytest

from lrnjax._ops.lrn.pallas.tiles import Maps, Pixels, Strip
from lrnjax._ops.pool.pallas.tiles import PoolTile
from tests import oracle
from tests.gpu.calls import H100, needs_mosaic
from tests.gpu.checks import check_l2, check_lrn, check_pool, random_bias

pytestmark = needs_mosaic


class Interpreted:
    """A runner for `tests.gpu.checks`."""

    target = H100

    def __init__(self, capfd, caplog):
        self.capfd = capfd
        self.caplog = caplog

    def __call__(self, f, *args):
        from jax.experimental.pallas import mosaic_gpu as plgpu

        # Report races, as 0.11 does: an error raised inside a callback would fail later tests too.
        printing = {"on_race": "warn"} if hasattr(plgpu.InterpretGPUParams, "on_race") else {}
        mode = plgpu.InterpretGPUParams(detect_races=True, out_of_bounds_reads="raise", **printing)
        f = functools.partial(f, target=self.target, interpret=mode)
        with jax.default_device(jax.devices("cpu")[0]):
            quickly = {"xla_backend_optimization_level": 0}
            results = jax.device_get(jax.jit(f, compiler_options=quickly)(*args))
        report = self.capfd.readouterr().out + self.caplog.text  # by jax's version
        assert "RACE DETECTED" not in report, report
        return results


@pytest.fixture
def run(capfd, caplog):
    return Interpreted(capfd, caplog)


@pytest.mark.parametrize(
    ("shape", "tile", "passes"),
    [
        ((45, 24), Pixels(8, 128), ["saving", "recomputing"]),
        ((1, 8, 131), Strip(8, 128), ["forward"]),
        ((4, 8, 45), Maps(8, 32), ["cached"]),
    ],
)
def test_lrn(run, shape, tile, passes):
    check_lrn(run, oracle.random(shape), passes, tile=tile, size=2, axis=1)


def test_l2(run):
    check_l2(run, oracle.random((75, 96), jnp.bfloat16))


def test_the_fused_lrn_pool(run):
    kwargs = {"size": 2, "bias": random_bias(16), "relu": True, "window_shape": (2, 2)}
    check_pool(run, oracle.random((1, 4, 5, 16)), tile=PoolTile(run=4, steps=2, stages=2), **kwargs)


def test_the_race_check_notices_a_missing_barrier(run, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    with pytest.raises(AssertionError, match="RACE DETECTED"):
        check_lrn(run, oracle.random((8, 8)), ["forward"], size=1)
