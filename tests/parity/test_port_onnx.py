"""examples/port_onnx.py, on the onnx package's graphs and on small files made here."""

import importlib
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from lrnjax import conventions
from tests.released import surface

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def example(onnx, onnxruntime, sklearn):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        yield importlib.import_module("port_onnx")


@pytest.fixture
def write(onnx, tmp_path):
    """Saves a graph of (operator, inputs, attributes) that takes any number of 18 x 21 images.

    An input is a weight, None to leave one out, or the number of a layer, from 1. With no number,
    a layer reads the one before it. The graph's output is the last layer's, or that of `output`.
    """
    helper = onnx.helper

    def save(*layers, opset=13, output=None):
        nodes, stored = [], []
        for i, (operator, inputs, attributes) in enumerate(layers):
            sources = [f"x{n}" for n in inputs if isinstance(n, int)] or [f"x{i}"]
            names = list(sources)
            for j, w in enumerate(w for w in inputs if not isinstance(w, int)):
                names.append("" if w is None else f"w{i}_{j}")
                if w is not None:
                    stored.append(onnx.numpy_helper.from_array(w, names[-1]))
            nodes.append(helper.make_node(operator, names, [f"x{i + 1}"], **attributes))
        x = helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, ["N", 3, 18, 21])
        y = helper.make_tensor_value_info(f"x{output or len(layers)}", onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(nodes, "net", [x], [y], stored)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        onnx.save(model, tmp_path / "net.onnx")
        return str(tmp_path / "net.onnx")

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


def layers(output):
    """The names of the layers in a report, all of which must agree with onnxruntime."""
    rows = re.findall(r"^([\w+]+) +[\dx]+ +(\S+)$", output, re.MULTILINE)
    assert max(float(difference) for _, difference in rows) < 1e-4
    return [name for name, _ in rows]


def top_classes(output):
    return re.findall(r"^  (\S+)  class (\d+) ?(.*)$", output, re.MULTILINE)


LRN_FIRST, POOL_FIRST = "Conv+Relu+LRN+MaxPool", "Conv+Relu+MaxPool+LRN"


@pytest.mark.parametrize(
    ("name", "count", "fused"),
    [
        (None, 18, [LRN_FIRST, LRN_FIRST]),
        ("light_inception_v1.onnx", 137, [POOL_FIRST, LRN_FIRST]),
    ],
)
def test_the_onnx_packages_graphs(example, capsys, monkeypatch, name, count, fused):
    monkeypatch.setattr(example, "RUNS", 1)
    example.main([str(example.ALEXNET.with_name(name))] if name else [])
    output = capsys.readouterr().out
    assert "seeded random" in output
    assert len(layers(output)) == count
    assert [name for name in layers(output) if "LRN" in name] == fused
    assert float(re.search(r"Without LRN, the output differs by (\S+):", output)[1]) > 0.1


def test_a_file_with_weights(example, write, capsys):
    example.main([caffenet_like(write)])
    output = capsys.readouterr().out
    assert "random" not in output
    assert layers(output) == ["Conv", "Relu+MaxPool+LRN", "Conv", "Flatten", "Gemm", "Softmax"]
    assert re.search(r"[\d.]+ ms with JAX \(\w+\), [\d.]+ ms with onnxruntime", output)


def test_branches_and_no_fusion_where_a_branch_reads_its_middle(example, write, capsys):
    same = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}
    graph = write(
        ("Conv", [weight(8, 3, 3, 3), weight(8)], {}),
        ("Relu", [], {}),
        ("LRN", [], {"size": 3, "alpha": 1e-2}),  # fused, but without the Relu
        ("AveragePool", [2], same | {"count_include_pad": 1}),
        ("MaxPool", [3], same),
        ("LRN", [2], {"size": 5, "alpha": 1e-2}),  # not fused
        ("MaxPool", [], same),
        ("Concat", [4, 5, 6, 7], {"axis": 1}),
        ("AveragePool", [], {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}),
        ("GlobalAveragePool", [], {}),
    )
    with jax.numpy_dtype_promotion("standard"):  # Flax's avg_pool divides by a NumPy integer
        example.main([graph])
    names = "Conv Relu LRN+MaxPool AveragePool LRN MaxPool Concat AveragePool GlobalAveragePool"
    assert layers(capsys.readouterr().out) == names.split()


# Its values are a few units, so a softmax of them does not saturate.
SMALL = ("Conv", [weight(4, 3, 3, 3) / np.float32(20)], {"strides": [3, 3]})  # 1 x 4 x 6 x 7
TO_MATRIX = ("Flatten", [], {"axis": 2})  # 4 x 42


def shape(*sizes):
    return [np.array(sizes, np.int64)]


def check(example, capsys, path, count):
    with jax.numpy_dtype_promotion("standard"):  # Flax's avg_pool divides by a NumPy integer
        example.main([path])
    assert len(layers(capsys.readouterr().out)) == count


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
@pytest.mark.parametrize("before", [("Relu", [], {}), TO_MATRIX], ids=["4-D", "2-D"])
def test_every_axis_of_softmax_flatten_and_concat(example, write, capsys, opset, before):
    rank = 2 if before is TO_MATRIX else 4
    axes = [{"axis": axis} for axis in range(0 if opset < 11 else -rank, rank)]
    graph = [
        SMALL,
        before,
        ("Softmax", [2], {}),
        *(("Softmax", [2], axis) for axis in axes),
        *(("Flatten", [2], axis) for axis in [*axes, {}, {"axis": rank}]),
        *(("Concat", [2, 3], axis) for axis in axes),
    ]
    check(example, capsys, write(*graph, opset=opset), len(graph))


def test_any_reshape(example, write, capsys):
    shapes = [(-1, 168), (-1, 7), (0, -1), (-1,), (0, 0, -1), (2, 3, 4, 7), (1, 2, 2, 6, -1)]
    graph = [
        SMALL,
        *(("Reshape", [1, *shape(*sizes)], {}) for sizes in shapes),
        ("GlobalAveragePool", [6], {}),
        ("Conv", [7, weight(2, 3, 2, 2), None], {}),
        ("Gemm", [3, weight(7, 5), weight(1)], {}),
        ("Gemm", [3, weight(5, 7), weight(5)], {"transB": 1}),
        ("Dropout", [None, np.array(False)], {"seed": 1}),
    ]
    check(example, capsys, write(*graph, output=5), len(graph))


@pytest.mark.parametrize("opset", [10, 22])
def test_pooling_geometries(example, write, capsys, opset):
    geometries = [
        {"kernel_shape": window, "strides": strides, "pads": pads, "ceil_mode": ceil_mode}
        for window, strides in [([2, 3], [2, 2]), ([3, 2], [4, 3])]
        for pads in [[0, 0, 0, 0], [1, 0, 0, 1], [1, 1, 1, 1]]
        for ceil_mode in (0, 1)
    ]
    graph = [SMALL]
    for geometry in geometries:
        graph += [("MaxPool", [1], geometry), ("AveragePool", [1], geometry)]
        graph += [("MaxPool", [1], geometry), ("LRN", [], {"size": 3, "alpha": 1.0})]
    check(example, capsys, write(*graph, opset=opset), len(graph) - len(geometries))


def test_the_classes_are_those_of_the_graphs_output_in_onnxs_order(example, write, capsys):
    zeros, bias = np.zeros((3, 3, 18, 20), np.float32), np.float32([1, 3, 2])  # gives 1 x 3 x 1 x 2
    unused = [("LRN", [], {"size": 3, "alpha": 9.0}), ("MaxPool", [], {"kernel_shape": [1, 2]})]
    example.main([write(("Conv", [zeros, bias], {}), *unused, output=1)])
    found = {(score, index) for score, index, _ in top_classes(capsys.readouterr().out)[:2]}
    assert found == {("3.0000", "2"), ("3.0000", "3")}


@pytest.mark.parametrize(
    ("mode", "colour", "expected"),
    [
        ("RGB", (200, 50, 10), ["77.0000 red", "-67.0000 green", "-94.0000 blue"]),
        ("RGBA", (200, 50, 10, 255), ["77.0000 red", "-67.0000 green", "-94.0000 blue"]),
        ("L", 100, ["-4.0000 blue", "-17.0000 green", "-23.0000 red"]),
        ("I;16", 100 * 257, ["-4.0000 blue", "-17.0000 green", "-23.0000 red"]),
    ],
)
def test_an_image_is_bgr_less_the_means(example, write, tmp_path, capsys, mode, colour, expected):
    from PIL import Image

    image, labels = tmp_path / "image.png", tmp_path / "labels.txt"
    Image.new(mode, (40, 30), colour).save(image)
    labels.write_bytes("blue\r\ngreen\r\nred\r\n\r\n".encode("utf-8-sig"))
    graph = write(("MaxPool", [], {"kernel_shape": [18, 21]}))
    example.main([graph, "--image", str(image), "--labels", str(labels)])
    found = top_classes(capsys.readouterr().out)[:3]
    assert [f"{score} {label}" for score, _, label in found] == expected


def test_a_portrait_stored_on_its_side_is_turned_upright(example, tmp_path, write):
    from PIL import ExifTags, Image

    upright = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.save(tmp_path / "upright.png")
    upright.rotate(90, expand=True).save(tmp_path / "side.png", exif=exif)
    files = example.onnx_files
    source = example.image_input(files.read_model(write(("Relu", [], {}))).graph)
    images = [files.read_image(tmp_path / name, source) for name in ("side.png", "upright.png")]
    np.testing.assert_array_equal(*images)


def test_the_released_command_lines_parse(example):
    command = "examples/port_onnx.py"
    parser = surface.parser(command, ROOT)
    for line in surface.released_command_lines(command):
        assert parser.parse_known_args(line)[1] == []


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--image", None, "cannot read --image"),
        ("--image", b"hello", "cannot read --image"),
        ("--image", b"Pf\n1 1\n-1.0\n" + bytes(4), "--image must have 8-bit or 16-bit pixels"),
        ("--labels", None, "cannot read --labels"),
        ("--labels", "a".encode("utf-16"), "cannot read --labels .* as UTF-8"),
        ("--labels", b"a\nb\n", "--labels must have 3 lines, one a class, got 2"),
    ],
)
def test_a_bad_image_or_list_of_labels(example, write, tmp_path, flag, content, message):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example.main([write(("GlobalAveragePool", [], {})), flag, str(tmp_path / "file")])


def test_a_wrong_convention_is_caught(example, write, monkeypatch):
    right = conventions.onnx
    monkeypatch.setattr(conventions, "onnx", lambda **kw: right(**kw) | {"reduction": "sum"})
    with pytest.raises(SystemExit, match="the port differs"):
        example.main([caffenet_like(write)])


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ([("Tanh", [], {})], "unsupported operator Tanh"),
        ([("Gelu", [], {"domain": "com.microsoft"})], "unsupported operator com.microsoft.Gelu"),
        ([("Conv", [weight(4, 3, 3, 3)], {"dilations": [2, 2]})], "attribute of Conv: dilations"),
        ([("MaxPool", [], {"kernel_shape": [2, 2], "auto_pad": "SAME_LOWER"})], "auto_pad"),
        ([("Reshape", shape(1, 3, -1), {}), ("Conv", [weight(4, 3, 3)], {})], "Conv must have a"),
        ([("Reshape", shape(1, 3, -1), {}), ("MaxPool", [], {"kernel_shape": [2]})], "of 2 axes"),
        ([SMALL, TO_MATRIX, ("Gemm", [weight(42, 4), weight(4, 1)], {})], "Gemm's bias must be"),
        ([SMALL, TO_MATRIX, ("Gemm", [weight(4, 5)], {"transA": 1})], "attribute of Gemm: transA"),
        ([("Dropout", [None, np.array(True)], {})], "Dropout must be for inference"),
        ([("Reshape", shape(-1, 5), {})], "onnxruntime cannot run the graph"),
        ([("LRN", [], {"size": 4})], "onnxruntime cannot run the graph"),
        ([("LRN", [], {})], "onnxruntime cannot run the graph"),
    ],
)
def test_what_it_cannot_port_is_named(example, write, graph, message):
    with pytest.raises(SystemExit, match=message):
        example.main([write(*graph)])


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b"hello", "cannot read"), (b"", "one input")]
)
def test_a_file_that_is_not_a_model(example, tmp_path, content, message):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example.main([str(path)])
