"""ONNX's LRN in onnxruntime and in the reference evaluator. Neither has gradients."""

import pytest

import lrnjax
from lrnjax import conventions

CONSTANTS = pytest.mark.parametrize(
    "constants", [{}, {"alpha": 0.9, "beta": 0.6, "bias": 1.5}], ids=str
)


def model(onnx, shape, attributes):
    helper = onnx.helper
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy")
    graph = helper.make_graph([helper.make_node("LRN", ["x"], ["y"], **attributes)], "", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


@CONSTANTS
@pytest.mark.parametrize("size", [1, 3, 5, 11])  # onnxruntime refuses even sizes
def test_onnxruntime(onnx, onnxruntime, sample, close, size, constants):
    x, _ = sample(scale=1 if constants else 100)  # so that the default alpha matters
    attributes = {"size": size, **constants}
    session = onnxruntime.InferenceSession(model(onnx, x.shape, attributes).SerializeToString())
    (y,) = session.run(None, {"x": x})
    close(lrnjax.local_response_norm(x, **conventions.onnx(**attributes, axis=1)), y)


@CONSTANTS
@pytest.mark.parametrize("size", [2, 4, 5, 12])
def test_reference_evaluator(onnx, sample, close, size, constants):
    from onnx.reference import ReferenceEvaluator

    x, _ = sample(scale=1 if constants else 100)
    attributes = {"size": size, **constants}
    (y,) = ReferenceEvaluator(model(onnx, x.shape, attributes)).run(None, {"x": x})
    close(lrnjax.local_response_norm(x, **conventions.onnx(**attributes, axis=1)), y)
