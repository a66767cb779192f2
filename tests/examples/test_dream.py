"""examples/dream.py, with seeded weights."""

import numpy as np
import pytest
from PIL import Image

from lrnjax.models import GoogLeNet
from tests.layers.conftest import compile_quickly as compile_quickly
from tests.models import graphs

LAYER = "pool1/norm1"


@pytest.mark.slow
def test_a_dream_excites_its_layer(example, run_example, tmp_path, monkeypatch):
    weights = graphs.save_googlenet(tmp_path / "net.onnx")
    model = GoogLeNet.from_onnx(weights)
    monkeypatch.setattr(GoogLeNet, "from_onnx", {weights: model}.get)  # to load it only once
    monkeypatch.setenv("HOME", str(tmp_path))
    options = ["--size=60", "--octaves=2", "--steps=5", "--out=~/out"]
    run_example("dream", weights, "--layer", LAYER, *options)

    dream = example("dream")
    photograph = dream.read_photograph(dream.sample_photograph(), 60)
    with Image.open(tmp_path / "out/dream.png") as picture:
        images = np.stack([photograph, picture])
    before, after = np.square(model.activations(images, LAYER)[LAYER]).sum((1, 2, 3))
    assert after > 1.1 * before
    assert np.abs(np.diff(np.float32(images), axis=0)).mean() < 10 * dream.STEP
    with Image.open(tmp_path / "out/saliency.png") as picture:
        red, _, blue = np.int16(picture).transpose(2, 0, 1)
    assert red.shape == (40, 60) and np.ptp(red - blue) > 50

    with pytest.raises(SystemExit, match="--layer must be one of conv1/7x7_s2, .*; got 4c"):
        run_example("dream", weights, "--layer=4c", *options)


def turned_by_exif(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    Image.new("RGB", (1200, 600), (90, 90, 90)).save(path, "JPEG", exif=exif)


def saved(mode, size, colour, format="PNG"):
    return lambda path: Image.new(mode, size, colour).save(path, format)


@pytest.mark.parametrize(
    ("write", "size", "level"),
    [
        (turned_by_exif, (50, 100), 90),
        (saved("L", (4, 2), 90), (100, 50), 90),
        (saved("I;16", (4, 2), 90 * 257), (100, 50), 90),
        (saved("RGBA", (4, 2), (0, 0, 0, 0)), (100, 50), 255),
        (saved("CMYK", (4, 2), (165, 165, 165, 0), "JPEG"), (100, 50), 90),
        (saved("RGB", (2000, 3), (90, 90, 90)), (100, 32), 90),
    ],
)
def test_photographs_as_people_have_them(example, tmp_path, write, size, level):
    write(tmp_path / "photo")
    image = example("dream").read_photograph(tmp_path / "photo", 100)
    assert (image.size, image.mode) == (size, "RGB")
    assert np.unique(image).tolist() == [level]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "cannot read --image .*No such file"),
        (lambda path: path.write_text("<html>"), "cannot read --image .*cannot identify"),
        (saved("F", (4, 2), 0.5, "TIFF"), "cannot read --image .*floats"),
        (saved("L", (4, 2), 90), "No such file .*absent.onnx"),
    ],
)
def test_a_bad_file_gets_a_one_line_error(run_example, tmp_path, write, message):
    write(tmp_path / "photo")
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z"):
        run_example("dream", tmp_path / "absent.onnx", "--image", tmp_path / "photo")
