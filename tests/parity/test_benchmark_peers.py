"""The benchmark gives each peer the same work as lrnjax."""

import io

import pytest

from benchmarks import cases
from benchmarks.cases import BOTH, FORWARD
from benchmarks.layers import Layer, PoolLayer
from benchmarks.measure import Bench

TINY = Layer("Tiny", 16, 6, 7, 5, 5e-4, 2.0)
LRN = cases.lrn(TINY, 3, True)
PEERS = ("OpenVINO", "onnxruntime", "TensorFlow", "PyTorch")


def checked(case, names, passes):
    """The peers that ran, each with its failure."""
    bench = Bench(lambda call: 1.0, io.StringIO())
    bench.compare(case, names, passes, rounds=1)
    return {result.contender: result.failure for result in bench.results}


@pytest.mark.usefixtures("openvino", "onnxruntime", "tensorflow", "torch")
@pytest.mark.parametrize(
    ("case", "forward_only", "both"),
    [
        (LRN, ["OpenVINO"], ["TensorFlow", "PyTorch"]),
        (cases.lrn(TINY, 3, False), ["OpenVINO", "onnxruntime"], ["PyTorch"]),
        (cases.lrn_pool(PoolLayer(TINY, ceil_mode=True), 3, True), ["OpenVINO"], ["PyTorch"]),
        (cases.lrn_pool(PoolLayer(TINY, pool_first=True), 3, False), ["OpenVINO"], ["PyTorch"]),
    ],
)
def test_peers_pass_the_check_of_their_values(case, forward_only, both):
    assert checked(case, PEERS, FORWARD) == dict.fromkeys(forward_only + both)
    assert checked(case, PEERS, BOTH) == dict.fromkeys(both)


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_has_l2_as_the_gpus_tables_need(dtype):
    case = cases.over_channels("l2", TINY, 3, True).but(dtype=dtype)
    assert checked(case, ["PyTorch"], BOTH) == {"PyTorch": None}


@pytest.mark.usefixtures("torch")
def test_cudnn_without_a_gpu_costs_only_its_own_result():
    found = checked(LRN, ["cuDNN", "PyTorch"], FORWARD)
    assert found == {"cuDNN": "RuntimeError: cuDNN needs a GPU", "PyTorch": None}
