"""Files as people have them, and the wrong ones."""

import sys

import jax
import numpy as np
import pytest
from flax import nnx
from onnx import helper

from lrnjax.models import AlexNet, CaffeNet, GoogLeNet
from tests.models import graphs

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123abcd\nsize 28017425\n"


def test_half_precision_constants_with_other_names_and_fewer_classes(tmp_path, monkeypatch):
    weights = graphs.seeded_weights(graphs.GOOGLENET)
    weights["loss3/classifier_w_0"] = weights["loss3/classifier_w_0"][0, 0, :5]
    weights["loss3/classifier_b_0"] = weights["loss3/classifier_b_0"][:5].reshape(1, 1, 1, 5)
    weights = {f"gpu_0/{k[:-3]}{k[-3].upper()}": np.float16(v) for k, v in weights.items()}
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in graphs.inline(weights)]
    graphs.save(tmp_path / "my net.onnx", nodes, [])
    monkeypatch.setenv("HOME", str(tmp_path))

    model = GoogLeNet.from_onnx("~/my net.onnx")
    for actual, expected in [
        (model.conv1.kernel, weights["gpu_0/conv1/7x7_s2_W"].transpose(2, 3, 1, 0)),
        (model.inception_4c.reduce5.bias, weights["gpu_0/inception_4c/5x5_reduce_B"]),
        (model.classifier.kernel, weights["gpu_0/loss3/classifier_W"].T),
    ]:
        np.testing.assert_array_equal(actual[...], np.float32(expected), strict=True)

    @nnx.jit
    def classify_twice(classifier):
        x = np.ones((1, 1, 1, 1024), np.float32)
        return [dict(classifier(x, []))["loss3/classifier"] for _ in range(2)]

    # Dropout is off, and has a random state for fine-tuning.
    assert np.array_equal(*classify_twice(model.classifier))
    model.train()
    assert not np.array_equal(*classify_twice(model.classifier))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(nnx.state(model)))


def zeros(dtype=np.float32, **shapes):
    return {name: np.zeros(shape, dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("net", "operators", "weights", "message"),
    [
        (
            GoogLeNet,
            [],
            zeros(fc8_b=9),
            "like 'loss3/classifier_b'. Its tensors start with 'fc8_b'",
        ),
        (AlexNet, [], {}, "no tensors at all"),
        (AlexNet, ["MaxPool", "LRN"], zeros(fc8_b=9), "pools before LRN, as CaffeNet does"),
        (CaffeNet, ["LRN", "MaxPool"], zeros(fc8_b=9), "pools after LRN, as AlexNet does"),
        (
            AlexNet,
            [],
            zeros(fc8_b=9, conv1_w=(96, 3, 7, 7)),
            r"7, 7\) for 'conv1_w', and not \(96, 3, 11",
        ),
        (AlexNet, [], zeros(fc8_b_0=9, fc8_b_1=9), "several tensors for 'fc8': fc8_b_0, fc8_b_1"),
        (AlexNet, [], zeros(np.int8, fc8_b=9), "is quantized: 'fc8_b' has dtype int8"),
    ],
)
def test_another_nets_file(net, operators, weights, message, tmp_path):
    nodes = [helper.make_node(operator, [], []) for operator in operators]
    path = graphs.save(tmp_path / "net.onnx", nodes, graphs.inline(weights))
    with pytest.raises(ValueError, match=f"weights of {net.__name__}, but .*net.onnx .*{message}"):
        net.from_onnx(path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("net.onnx", lambda old: old[: len(old) // 2], "net.onnx is truncated"),
        ("net.onnx", lambda old: b"", "net.onnx has no graph: it is empty"),
        ("net.onnx", lambda old: b"<!DOCTYPE html><html>Sign in</html>", "in another format"),
        ("net.onnx", lambda old: LFS_POINTER, "net.onnx is a Git LFS pointer"),
        ("net.data", lambda old: old[:-4], "external data that cannot be read"),
        ("net.data", None, "external data that cannot be read: .*net.data"),
    ],
)
def test_a_damaged_file(name, damage, message, tmp_path):
    graphs.save(tmp_path / "net.onnx", [], graphs.external(zeros(fc8_b=9), tmp_path / "net.data"))
    if damage is None:
        (tmp_path / name).unlink()
    else:
        (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        AlexNet.from_onnx(tmp_path / "net.onnx")


def test_external_data_lies_beside_the_file_that_a_link_leads_to(tmp_path):
    (real := tmp_path / "real").mkdir()
    graphs.save(real / "net.onnx", [], graphs.external(zeros(fc8_b=9), real / "net.data"))
    (tmp_path / "link.onnx").symlink_to(real / "net.onnx")
    with pytest.raises(ValueError, match="no tensor named like 'conv1_w'"):  # so fc8's was read
        AlexNet.from_onnx(tmp_path / "link.onnx")


def test_no_file_and_no_onnx(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="absent.onnx"):
        AlexNet.from_onnx(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="path must be a str or a Path, got NoneType"):
        AlexNet.from_onnx(None)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="pip install onnx"):
        AlexNet.from_onnx(graphs.ALEXNET)
