"""Runs the training and plotting examples as a user would, for a few steps."""

import gzip
import importlib.util
import os
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

for module in ("matplotlib", "optax", "PIL", "sklearn", "tqdm"):
    if not os.environ.get("CI") and importlib.util.find_spec(module) is None:
        pytest.skip(f"the examples need {module}", allow_module_level=True)

EXAMPLES = Path(__file__).parents[2] / "examples"
SHORT = ["--steps", "20", "--batch-size", "32", "--evaluations", "1"]


@pytest.fixture(scope="module")
def example():
    """Imports an example's module, for tests that need no process of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield importlib.import_module


def run_together(name, *argument_lists, x64=False, xla_flags=""):
    """Starts one process for each list, and returns each one's status, output and errors."""
    # In float32 the order of a sum soon flips a ReLU or a maximum, and two runs drift apart.
    settings = {"JAX_ENABLE_X64": str(int(x64)), "JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1"}
    # So few steps need no speed.
    settings["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {xla_flags}"
    environment = os.environ | settings
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    processes = [
        subprocess.Popen([sys.executable, EXAMPLES / name, *arguments], env=environment, **pipes)
        for arguments in argument_lists
    ]
    try:
        outputs = [process.communicate(timeout=900) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(p.returncode, *output) for p, output in zip(processes, outputs, strict=True)]


def losses(directory):
    return np.genfromtxt(directory / "curves.csv", delimiter=",", names=True)["loss"]


def idx(array):
    array = np.asarray(array, np.uint8)
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def stripes(tmp_path):
    """MNIST-format files of two classes: a horizontal or a vertical stripe, in noise."""
    rng = np.random.default_rng(0)
    for part, count in [("train", 64), ("t10k", 32)]:
        labels, images = np.arange(count) % 2, rng.integers(0, 100, (count, 6, 6))
        images[labels == 0, 2, :] = images[labels == 1, :, 2] = 255
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(idx(labels))
    return tmp_path


@pytest.fixture(scope="module")
def single_device(tmp_path_factory):
    out = tmp_path_factory.mktemp("single")
    [(status, output, errors)] = run_together("train.py", [*SHORT, "--out", out], x64=True)
    assert status == 0, errors
    return out, output


def test_train_learns_and_reports(single_device):
    out, output = single_device
    assert re.search(r"implementation (native|xla) \(.+\)", output)
    assert float(re.search(r"Held-out accuracy: (.+)%", output)[1]) > 25  # chance is 10
    assert len(losses(out)) == 20 and losses(out)[-1] < losses(out)[0]
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "processes"), [("", 1), ("--mesh automatic", 2), ("--method pmap", 2)]
)
def test_sharded_training_runs_native_and_follows_the_single_device_loss_curve(
    flags, processes, single_device, tmp_path, needs_native
):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = [*SHORT, "--out", tmp_path, *f"{flags} --processes {processes} --port {port}".split()]
    results = run_together(
        "train_sharded.py",
        *([*common, "--process-id", str(i)] for i in range(processes)),
        x64=True,
        xla_flags=f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text",
    )
    statuses, (report, *others), _ = zip(*results, strict=True)
    assert not any(statuses), results
    assert f"Devices: {2 * processes} (cpu), processes: {processes}" in report
    assert "implementation native" in report and "accuracy" not in "".join(others)
    np.testing.assert_allclose(losses(tmp_path), losses(single_device[0]), rtol=1e-10)

    programs = [path.read_text() for path in tmp_path.glob("*after_optimizations.txt")]
    steps = [program for program in programs if "all-reduce" in program]
    assert steps and all("lrnjax_native" in step and "all-gather" not in step for step in steps)


def test_pmap_takes_no_mesh(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_sharded.py", "--method=pmap", "--mesh=automatic"])
    with pytest.raises(SystemExit):
        example("train_sharded").parse_arguments()
    assert "--mesh needs --method jit, got --method pmap" in capsys.readouterr().err


def test_a_batch_that_does_not_divide_is_refused():
    [(status, _, errors)] = run_together("train_sharded.py", ["--host-devices", "3"])
    assert (status, errors) == (1, "error: --batch-size 64 does not divide among 3 devices\n")


@pytest.mark.parametrize("norm", ["none", "learnable", "divisive", "grn"])
def test_every_norm_trains_on_mnist_format_files(example, norm, stripes, monkeypatch, capsys):
    arguments = f"train.py --norm {norm} --steps 20 --batch-size 8 --evaluations 1".split()
    monkeypatch.setattr(sys, "argv", [*arguments, "--data", str(stripes), "--out", str(stripes)])
    with jax.numpy_dtype_promotion("standard"):  # Optax's schedules mix integers and floats
        example("train").main()
    output = capsys.readouterr().out
    assert "Held-out accuracy: 100.00%" in output
    assert ("Learned in norm2: alpha" in output) == (norm == "learnable")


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
def test_a_bad_file_gets_a_one_line_error(example, stripes, monkeypatch, name, damage, message):
    path = stripes / name
    if damage is None:
        path.unlink()
    else:
        path.write_bytes(damage(path.read_bytes()))
    monkeypatch.setattr(sys, "argv", ["train.py", "--data", str(stripes), "--out", str(stripes)])
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z"):
        example("train").main()


def test_visualize_writes_its_figure(example, tmp_path, monkeypatch):
    from PIL import Image

    monkeypatch.setattr(sys, "argv", ["visualize.py", "--out", str(tmp_path / "figure.png")])
    example("visualize").main()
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
