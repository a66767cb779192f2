"""Runs the training and plotting examples as a user would, for a few steps."""

import re

import jax
import numpy as np
import pytest
from PIL import Image

from tests.examples.runs import SHORT, idx, losses, write_stripes
from tests.layers.conftest import compile_quickly as compile_quickly

on_cpu_devices = pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="needs 8 CPU devices")


@pytest.fixture
def stripes(tmp_path):
    return write_stripes(tmp_path)


def test_train_learns_and_reports(single_device):
    out, output = single_device
    assert re.search(r"implementation (native|xla) \(.+\)", output)
    assert "Held-out accuracy: 100.00%" in output and "Learned" not in output
    assert len(losses(out)) == 8 and losses(out)[-1] < losses(out)[0]
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")


@on_cpu_devices
@pytest.mark.slow
def test_sharded_training_follows_the_single_device_loss_curve(
    run_example, single_device, tmp_path, needs_native
):
    """With the default mesh. test_two_processes.py also has the automatic mesh and pmap."""
    data, _ = single_device
    options = [*SHORT, "--host-devices=8", "--data", data, "--out", tmp_path]
    with jax.enable_x64():
        report = run_example("train_sharded", *options)
    assert "Devices: 8 (cpu)" in report and "implementation native" in report
    np.testing.assert_allclose(losses(tmp_path), losses(data), rtol=1e-10)


def test_pmap_takes_no_mesh(run_example, capsys):
    with pytest.raises(SystemExit):
        run_example("train_sharded", "--method=pmap", "--mesh=automatic")
    assert "--mesh needs --method jit, got --method pmap" in capsys.readouterr().err


@on_cpu_devices
def test_a_batch_that_does_not_divide_is_refused(run_example):
    with pytest.raises(SystemExit, match="error: --batch-size 12 does not divide among 8 devices"):
        run_example("train_sharded", "--host-devices=8", "--batch-size=12")


@pytest.mark.slow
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


@pytest.mark.slow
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
