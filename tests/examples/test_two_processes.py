"""train_sharded.py over two processes."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.examples.conftest import EXAMPLES
from tests.examples.runs import SHORT, losses

WAYS = ["--method=jit", "--mesh=automatic", "--method=pmap"]
# Starting a process costs more than training, so each runs the example in all three ways.
EACH_WAY = f"""
import sys, jax, train_sharded, training
from unittest import mock

out, *common = sys.argv[1:]
training.Figure = mock.Mock()
training.Figure().subplots.return_value = mock.Mock(), mock.Mock()
for way in {WAYS}:
    sys.argv[1:] = [*common, way, "--out", out + "/" + way]
    train_sharded.main()
    jax.distributed.initialize = mock.Mock()  # it may be called only once
"""


@pytest.mark.slow
def test_sharded_training_runs_native_and_follows_the_single_device_loss_curve(
    single_device, tmp_path, needs_native
):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {
        "JAX_ENABLE_X64": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=train_step",
        "PYTHONPATH": os.pathsep.join([str(EXAMPLES), os.environ.get("PYTHONPATH", "")]),
        "no_proxy": "127.0.0.1",
    }
    options = [*SHORT, "--data", single_device[0], "--processes=2", "--port", port]
    command = [sys.executable, "-c", EACH_WAY, tmp_path, *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    processes = [
        subprocess.Popen([*map(str, command), f"--process-id={i}"], env=environment, **pipes)
        for i in range(2)
    ]
    try:
        (report, _), (other, _) = outputs = [p.communicate(timeout=900) for p in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert report.count("Devices: 4 (cpu), processes: 2") == 3
    assert report.count("implementation native") == 3 and "accuracy" not in other
    for way in WAYS:
        np.testing.assert_allclose(losses(tmp_path / way), losses(single_device[0]), rtol=1e-10)

    programs = [path.read_text() for path in tmp_path.glob("*after_optimizations.txt")]
    steps = [program for program in programs if "all-reduce" in program]
    assert len(steps) >= 3
    assert all("lrnjax_native" in step and "all-gather" not in step for step in steps)
