"""The benchmark gives each peer the same work as lrnjax."""

import pytest

from benchmarks import real_layers
from benchmarks.layers import Layer


@pytest.mark.usefixtures("openvino", "onnxruntime", "tensorflow", "torch")
@pytest.mark.parametrize(
    ("size", "within", "last", "expected"),
    [
        (5, False, True, {"OpenVINO", "TensorFlow", "PyTorch"}),
        (5, False, False, {"OpenVINO", "onnxruntime", "PyTorch"}),
        (2, False, False, {"PyTorch"}),
        (3, True, True, {"OpenVINO"}),
    ],
)
def test_peers_pass_the_check_of_their_values(size, within, last, expected):
    layer = Layer("Tiny", 16, 5, 6, size, 5e-4, 2.0, within)
    names = ["OpenVINO", "onnxruntime", "TensorFlow", "PyTorch"]
    rows = real_layers.measure(layer, 2, last, names, recycled=False)
    assert [row for row in rows if "failure" in row] == []
    assert {row["contender"] for row in rows} == {"floor", *expected}
