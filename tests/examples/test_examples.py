"""Runs the training and plotting examples as a user would, for a few steps."""

import gzip
import os
import re
import socket
import struct
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

from tests.docs.quick import compile_quickly as compile_quickly
from tests.examples.conftest import EXAMPLES

SHORT = ["--steps", 8, "--batch-size", 8, "--evaluations", 1]


def losses(directory):
    return np.genfromtxt(directory / "curves.csv", delimiter=",", names=True)["loss"]


def idx(array):
    array = np.asarray(array, np.uint8)
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_stripes(directory):
    """MNIST-format files of two classes: a horizontal or a vertical stripe, in noise."""
    rng = np.random.default_rng(0)
    for part, count in [("train", 64), ("t10k", 32)]:
        labels, images = np.arange(count) % 2, rng.integers(0, 100, (count, 6, 6))
        images[labels == 0, 2, :] = images[labels == 1, :, 2] = 255
        (directory / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (directory / f"{part}-labels-idx1-ubyte").write_bytes(idx(labels))
    return directory


@pytest.fixture
def stripes(tmp_path):
    return write_stripes(tmp_path)


@pytest.fixture(scope="module")
def single_device(run_example, tmp_path_factory):
    """In float64. In float32 the order of a sum soon flips a ReLU, and two runs drift apart."""
    out = write_stripes(tmp_path_factory.mktemp("single"))
    with jax.enable_x64():
        return out, run_example("train", *SHORT, "--data", out, "--out", out)


def test_train_learns_and_reports(single_device):
    out, output = single_device
    assert re.search(r"implementation (native|xla) \(.+\)", output)
    assert "Held-out accuracy: 100.00%" in output and "Learned" not in output
    assert len(losses(out)) == 8 and losses(out)[-1] < losses(out)[0]
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")


# Starting a process costs more than training, so each runs the example in all three ways.
WAYS = ["--method=jit", "--mesh=automatic", "--method=pmap"]
EACH_WAY = f"""
import functools, sys, jax, model, train_sharded, training
from unittest import mock

out, *common = sys.argv[1:]
training.Figure = mock.Mock()
training.Figure().subplots.return_value = mock.Mock(), mock.Mock()
model.Net = functools.cache(model.Net)  # so that its `init` compiles once
for way in {WAYS}:
    sys.argv[1:] = [*common, way, "--out", out + "/" + way]
    train_sharded.main()
    jax.distributed.initialize = mock.Mock()  # it may be called only once
"""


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


def test_pmap_takes_no_mesh(run_example, capsys):
    with pytest.raises(SystemExit):
        run_example("train_sharded", "--method=pmap", "--mesh=automatic")
    assert "--mesh needs --method jit, got --method pmap" in capsys.readouterr().err


def test_a_batch_that_does_not_divide_is_refused(run_example):
    with pytest.raises(SystemExit, match="error: --batch-size 12 does not divide among 8 devices"):
        run_example("train_sharded", "--host-devices=8", "--batch-size=12")


def test_learnable_constants_on_the_digits(example, run_example, tmp_path, monkeypatch):
    monkeypatch.setattr(example("training"), "save_curves", lambda *args: None)
    options = ["--norm=learnable", "--steps=20", "--batch-size=32", "--evaluations=1"]
    output = run_example("train", *options, "--out", tmp_path)
    assert float(re.search(r"Held-out accuracy: (.+)%", output)[1]) > 25  # chance is 10
    assert "Learned in norm2: alpha" in output


@pytest.mark.parametrize("norm", ["none", "divisive", "grn"])
def test_the_other_norms_take_a_step(example, norm, stripes):
    """Only traced: tests/layers shows that these layers learn."""
    model, dataset = example("model"), example("data").load_mnist_format(stripes)

    def step():
        return model.train_step(model.initial_state(norm, dataset, 5, 0), dataset.train)

    with jax.numpy_dtype_promotion("standard"):
        state, loss = jax.eval_shape(step)
    assert loss.shape == () and ("norm2" in state.params) == (norm != "none")


IMAGES, LABELS = "train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte"


@pytest.mark.parametrize(
    "name, damage, message",
    [
        (IMAGES, None, "train-images-idx3-ubyte is missing"),
        (IMAGES, lambda old: old[:-20], "is truncated: its gzip stream"),
        (IMAGES, lambda old: old[:50] + bytes(50) + old[100:], "ubyte.gz is corrupt"),
        (IMAGES, lambda old: idx(np.zeros((64, 5, 6))), r"images of \(5, 6\) but t10k of \(6, 6\)"),
        (IMAGES, lambda old: idx(np.zeros((0, 6, 6))), "is empty"),
        (LABELS, lambda old: old[:-1], "is truncated: expected 32 bytes of data, found 31"),
        (LABELS, lambda old: old + b"\0", "is corrupt: expected 32 bytes of data, found 33"),
        (LABELS, lambda old: b"", "is truncated: 0 bytes"),
        (LABELS, lambda old: b"<html>Not found</html>", "is corrupt: not an IDX file"),
        (LABELS, lambda old: idx([0, 1]), "32 t10k images but 2 labels"),
    ],
)
def test_a_bad_file_gets_a_one_line_error(run_example, stripes, name, damage, message):
    path = stripes / name
    if damage is None:
        path.unlink()
    else:
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z"):
        run_example("train", "--data", stripes, "--out", stripes)


def test_visualize_writes_its_figure(run_example, tmp_path):
    run_example("visualize", "--out", tmp_path / "figure.png")
    with Image.open(tmp_path / "figure.png") as figure:
        assert len(figure.getcolors()) > 200
    assert (tmp_path / "figure.png").stat().st_size < 400_000


def test_the_figures_curves_show_what_its_captions_say(example):
    visualize = example("visualize")
    at_ten_percent = np.searchsorted(visualize.CONTRASTS, 0.1)
    _, across, within, _, divisive, _ = visualize.NORMALIZATIONS
    suppressed = []
    for normalization in (across, within, divisive):
        alone, *in_context = visualize.contrast_responses(normalization)[at_ten_percent]
        suppressed.append([response < 0.75 * alone for response in in_context])
    assert suppressed == [[True, False], [False, True], [True, True]]  # by mask, by surround
