"""The benchmark gives each peer the same work as lrnjax."""

import pytest

from benchmarks import cases
from benchmarks.cpu.measure import measure
from benchmarks.layers import Layer, PoolLayer

TINY = Layer("Tiny", 16, 6, 7, 5, 5e-4, 2.0)
PEERS = ("OpenVINO", "PyTorch", "onnxruntime", "TensorFlow")


@pytest.mark.usefixtures("openvino", "onnxruntime", "tensorflow", "torch")
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (cases.lrn(TINY, 3, True), {"OpenVINO", "TensorFlow", "PyTorch"}),
        (cases.lrn(TINY, 3, False), {"OpenVINO", "onnxruntime", "PyTorch"}),
        (cases.lrn(TINY._replace(size=3, within=True), 3, True), {"OpenVINO"}),
        (cases.lrn_pool(PoolLayer(TINY, ceil_mode=True), 3, True), {"OpenVINO", "PyTorch"}),
        (cases.lrn_pool(PoolLayer(TINY, pool_first=True), 3, False), {"OpenVINO", "PyTorch"}),
        (cases.lrn_pool(PoolLayer(TINY._replace(size=2)), 3, False), {"PyTorch"}),
    ],
)
def test_peers_pass_the_check_of_their_values(case, expected):
    names = PEERS if case.operator == "lrn" else PEERS[:2]
    rows = measure("peers", [case.but(contenders=names)], rounds=1)
    assert [row.failure for row in rows if row.failure] == []
    assert {row.contender for row in rows} == expected
