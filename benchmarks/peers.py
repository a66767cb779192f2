"""Other frameworks' LRN on the CPU, each on its own input buffers and with its default threads.

A peer takes a layer, its layout, `x` and `g`. It returns a call for each pass that it has, whose
results are laid out as `x` is, or nothing if it has no such LRN.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.layers import Layer
from benchmarks.timing import Call

# onnxruntime and OpenVINO both report to their makers from the moment they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def _openvino(layer: Layer, last: bool, x: np.ndarray, g: np.ndarray) -> dict[str, Call]:
    import openvino as ov

    if layer.size % 2 == 0:  # it drops an even window's last element
        return {}
    ops, axes = ov.opset1, np.array([2, 3] if layer.within else [1])
    parameter = ops.parameter(x.shape, np.float32)
    v = ops.transpose(parameter, np.array([0, 3, 1, 2])) if last else parameter
    v = ops.lrn(v, axes, layer.alpha, 0.75, layer.k, layer.size)
    v = ops.transpose(v, np.array([0, 2, 3, 1])) if last else v
    config = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    model = ov.Core().compile_model(ov.Model([v], [parameter]), "CPU", config)
    request = model.create_infer_request()
    return {"forward": lambda: [request.infer(x, share_inputs=True, share_outputs=True)[0]]}


def _onnxruntime(layer: Layer, last: bool, x: np.ndarray, g: np.ndarray) -> dict[str, Call]:
    import onnxruntime
    from onnx import TensorProto, helper

    if last or layer.within or layer.size % 2 == 0:
        return {}
    node = helper.make_node("LRN", ["x"], ["y"], size=layer.size, alpha=layer.alpha, bias=layer.k)
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)] for name in "xy")
    graph, opsets = helper.make_graph([node], "lrn", *ends), [helper.make_opsetid("", 13)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # in the others' turns
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return {"forward": lambda: session.run(None, {"x": x})}


def _tensorflow(layer: Layer, last: bool, x: np.ndarray, g: np.ndarray) -> dict[str, Call]:
    import tensorflow as tf

    if not last or layer.within or layer.size % 2 == 0:
        return {}
    x, g = tf.constant(x), tf.constant(g)
    constants = {"bias": layer.k, "alpha": layer.alpha / layer.size, "beta": 0.75}
    forward = tf.function(lambda x: tf.nn.lrn(x, layer.size // 2, **constants))
    both = tf.function(lambda x, g: [y := forward(x), *tf.gradients(y, x, g)], autograph=False)
    return {"forward": lambda: [forward(x)], "backward": lambda: both(x, g)}


def _torch(layer: Layer, last: bool, x: Any, g: Any, *, compiled: bool = False) -> dict[str, Call]:
    import torch

    if layer.within:
        return {}

    def norm(x: Any) -> Any:
        x = x.permute(0, 3, 1, 2) if last else x
        y = torch.nn.functional.local_response_norm(x, layer.size, layer.alpha, 0.75, layer.k)
        return y.permute(0, 2, 3, 1) if last else y

    if compiled:
        torch.compiler.reset()  # or it stops compiling after a few shapes
        norm = torch.compile(norm, dynamic=False)
    x, g, leaf = torch.tensor(x), torch.tensor(g), torch.tensor(x, requires_grad=True)

    def both() -> list[Any]:
        y = norm(leaf)
        return [y.detach(), *torch.autograd.grad(y, leaf, g)]

    return {"forward": lambda: [norm(x)], "backward": both}


class Peer(NamedTuple):
    modules: tuple[str, ...]
    calls: Callable[[Layer, bool, np.ndarray, np.ndarray], dict[str, Call]]
    leans_back: bool = False  # an even window has more neighbours before than after

    @property
    def installed(self) -> bool:
        return all(map(importlib.util.find_spec, self.modules))


PEERS = {
    "OpenVINO": Peer(("openvino",), _openvino),
    "onnxruntime": Peer(("onnxruntime", "onnx"), _onnxruntime),
    "TensorFlow": Peer(("tensorflow",), _tensorflow),
    "PyTorch": Peer(("torch",), _torch, leans_back=True),
    "torch.compile": Peer(("torch",), lambda *a: _torch(*a, compiled=True), leans_back=True),
}
