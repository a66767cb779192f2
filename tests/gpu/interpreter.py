"""Running kernels in Pallas's GPU interpreter, with its bounds and race checks on."""

import jax


def checking_interpreter():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    # Report races, as 0.11 does: an error raised inside a callback would fail later tests too.
    printing = {"on_race": "warn"} if hasattr(plgpu.InterpretGPUParams, "on_race") else {}
    return plgpu.InterpretGPUParams(detect_races=True, out_of_bounds_reads="raise", **printing)


def run_on_cpu(f, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        quickly = {"xla_backend_optimization_level": 0}
        return jax.block_until_ready(jax.jit(f, compiler_options=quickly)(*args))


def assert_no_race(capfd, caplog):
    report = capfd.readouterr().out + caplog.text  # printed or logged, by jax's version
    assert "RACE DETECTED" not in report, f"the interpreter found a race: {report}"
