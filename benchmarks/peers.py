"""Other frameworks, each on its own input buffers and with its default threads.

A peer takes a case and the passes. It returns a call whose results are laid out as lrnjax's, or
None if it cannot do that work.
"""

from __future__ import annotations

import importlib.metadata
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import checking
from benchmarks.cases import FORWARD, Case
from benchmarks.timing import Call

# onnxruntime and OpenVINO both report to their makers from the moment they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def constants(case: Case) -> list[Any]:
    return [case.kwargs[name] for name in ("size", "alpha", "beta", "k")]


def _openvino(case: Case, passes: str) -> Call | None:
    import openvino as ov

    if passes != FORWARD:
        return None
    size, alpha, beta, k = constants(case)
    x, _, *parameters = checking.inputs(case)
    ops, options = ov.opset1, case.kwargs

    def norm(v: Any) -> Any:
        return ops.lrn(v, np.array([1]), alpha, beta, k, size)

    def pool(v: Any) -> Any:
        strides, window = list(options["strides"]), list(options["window_shape"])
        rounding = "ceil" if options["ceil_mode"] else "floor"
        return ops.max_pool(v, strides, [0, 0], [0, 0], window, rounding)

    image = ops.parameter(x.shape, np.float32)
    v = ops.transpose(image, np.array([0, 3, 1, 2])) if case.last else image
    if case.operator == "lrn":
        v = norm(v)
    else:
        v = ops.relu(ops.add(v, parameters[0].reshape(1, -1, 1, 1)))
        v = norm(pool(v)) if options["pool_first"] else pool(norm(v))
    v = ops.transpose(v, np.array([0, 2, 3, 1])) if case.last else v
    config = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = ov.Core().compile_model(ov.Model([v], [image]), "CPU", config).create_infer_request()
    return Call(lambda: [request.infer(x, share_inputs=True, share_outputs=True)[0]])


def _onnxruntime(case: Case, passes: str) -> Call | None:
    import onnxruntime
    from onnx import TensorProto, helper

    if case.operator != "lrn" or case.last or passes != FORWARD:
        return None
    size, alpha, beta, k = constants(case)
    x, _ = checking.inputs(case)
    node = helper.make_node("LRN", ["x"], ["y"], size=size, alpha=alpha, beta=beta, bias=k)
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)] for name in "xy")
    graph, opsets = helper.make_graph([node], "lrn", *ends), [helper.make_opsetid("", 13)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # in the others' turns
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Call(lambda: session.run(None, {"x": x}))


def _tensorflow(case: Case, passes: str) -> Call | None:
    import tensorflow as tf

    if case.operator != "lrn" or not case.last:
        return None
    size, alpha, beta, k = constants(case)

    @tf.function(autograph=False)
    def run(x: Any, g: Any) -> list[Any]:
        y = tf.nn.lrn(x, size // 2, bias=k, alpha=alpha / size, beta=beta)
        return [y] if passes == FORWARD else [y, *tf.gradients(y, x, g)]

    return Call(partial(run, *map(tf.constant, checking.inputs(case))))


def _torch(contender: str, case: Case, passes: str) -> Call | None:
    from benchmarks import on_torch

    return on_torch.call(contender, case, passes)


class Peer(NamedTuple):
    module: str
    call: Callable[[Case, str], Call | None]


PEERS = {
    "OpenVINO": Peer("openvino", _openvino),
    "onnxruntime": Peer("onnxruntime", _onnxruntime),
    "TensorFlow": Peer("tensorflow", _tensorflow),
    **{n: Peer("torch", partial(_torch, n)) for n in ("PyTorch", "torch.compile", "cuDNN")},
}


def versions() -> dict[str, str]:
    """Of each peer's module that is installed."""
    packages = importlib.metadata.packages_distributions()
    modules = [peer.module for peer in PEERS.values() if peer.module in packages]
    return {module: importlib.metadata.version(packages[module][0]) for module in modules}
