"""examples/port_onnx.py, on the onnx package's graphs and on small files made here."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

from lrnjax import conventions


@pytest.fixture(scope="module")
def example(onnx, onnxruntime, sklearn):
    path = Path(__file__).parents[2] / "examples" / "port_onnx.py"
    spec = importlib.util.spec_from_file_location("port_onnx", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def write(onnx, tmp_path):
    """Saves a chain of (operator, weights, attributes) that takes any number of 18 x 21 images."""
    helper = onnx.helper

    def save(*layers):
        nodes, stored = [], []
        for i, (operator, weights, attributes) in enumerate(layers):
            tensors = [onnx.numpy_helper.from_array(w, f"w{i}_{j}") for j, w in enumerate(weights)]
            inputs = [f"x{i}", *(tensor.name for tensor in tensors)]
            nodes.append(helper.make_node(operator, inputs, [f"x{i + 1}"], **attributes))
            stored += tensors
        x = helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, ["N", 3, 18, 21])
        y = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(nodes, "chain", [x], [y], stored)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
        onnx.save(model, tmp_path / "chain.onnx")
        return str(tmp_path / "chain.onnx")

    return save


def weight(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(8)


def caffenet_like(write):
    return write(
        ("Conv", [weight(8, 3, 3, 2)], {"pads": [1, 0, 1, 2], "dilations": [1, 1]}),
        ("Relu", [], {}),
        ("MaxPool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
        ("LRN", [], {"size": 3, "alpha": 1e-2}),
        ("Conv", [weight(6, 4, 3, 3), weight(6)], {"group": 2, "strides": [2, 1]}),
        ("Flatten", [], {"axis": 1}),
        ("Gemm", [weight(6 * 4 * 9, 5), weight(1, 5)], {"alpha": 1.0}),
        ("Softmax", [], {"axis": -1}),
    )


def differences(output):
    return [float(d) for d in re.findall(r"^\w+ +[\dx]+ +(\S+)", output, re.MULTILINE)]


@pytest.mark.parametrize(("name", "layers"), [(None, 24), ("light_zfnet512.onnx", 22)])
def test_the_onnx_packages_graphs(example, capsys, name, layers):
    example.main([str(example.ALEXNET.with_name(name))] if name else [])
    output = capsys.readouterr().out
    assert "seeded random" in output
    assert len(differences(output)) == layers and max(differences(output)) < 1e-4
    effects = [float(d) for d in re.findall(r"without this layer: (\S+)\)", output)]
    assert len(effects) == 2 and min(effects) > 0.5


def test_a_file_with_weights(example, write, capsys):
    example.main([caffenet_like(write)])
    output = capsys.readouterr().out
    assert "random" not in output
    assert len(differences(output)) == 8 and max(differences(output)) < 1e-4


def test_a_wrong_convention_is_caught(example, write, monkeypatch):
    right = conventions.onnx
    monkeypatch.setattr(conventions, "onnx", lambda **kw: right(**kw) | {"reduction": "sum"})
    with pytest.raises(SystemExit, match="the port differs"):
        example.main([caffenet_like(write)])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (("Tanh", [], {}), "unsupported operator Tanh"),
        (("Conv", [weight(4, 3, 3, 3)], {"dilations": [2, 2]}), "attribute of Conv: dilations"),
        (("Reshape", [np.array([1, 3, -1])], {}), "Reshape must flatten"),
        (("LRN", [], {"size": 4}), "onnxruntime cannot run it"),
    ],
)
def test_what_it_cannot_port_is_named(example, write, layer, message):
    with pytest.raises(SystemExit, match=message):
        example.main([write(layer)])


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b"hello", "cannot read"), (b"", "one input")]
)
def test_a_file_that_is_not_a_model(example, tmp_path, content, message):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example.main([str(path)])
