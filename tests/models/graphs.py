"""The three nets as ONNX files with seeded weights.

They start from the onnx package's copies of the model zoo's graphs, which have no weights. Those
round their pools' sizes down, and pad the last pool to make up for it. BVLC's definitions round up
and do not pad, so the graphs are changed to that. CaffeNet is AlexNet with each pool before LRN.
"""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

ZOO = Path(onnx.__file__).parent / "backend/test/data/light"
ALEXNET, GOOGLENET = ZOO / "light_bvlc_alexnet.onnx", ZOO / "light_inception_v1.onnx"


def seeded_weights(path):
    """A value for each weight in one of the zoo's graphs."""
    graph = onnx.load(path).graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    rng, weights = np.random.default_rng(0), {}
    for name, value in stored.items():
        if "_w_0" in name or "_b_0" in name:
            shape = tuple(value) if name.endswith("__SHAPE") else value.shape
            inputs = shape[-1] if "classifier" in name else math.prod(shape[1:])
            # This keeps activations in the hundreds, where an alpha of 1e-4 matters.
            width = math.sqrt(24 / inputs) if "_w_0" in name else 20
            values = rng.random(shape, np.float32)
            values -= 0.5
            values *= width
            weights[name.removesuffix("__SHAPE")] = values
    return weights


def inline(weights):
    return [numpy_helper.from_array(value, name) for name, value in weights.items()]


def external(weights, path):
    """Writes the weights to a file of their own, and returns tensors that refer to it."""
    tensors = []
    with path.open("wb") as file:
        for name, value in weights.items():
            tensor = onnx.TensorProto(name=name, dims=value.shape, data_type=onnx.TensorProto.FLOAT)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": path.name, "offset": file.tell(), "length": value.nbytes}
            for key, entry in place.items():
                tensor.external_data.add(key=key, value=str(entry))
            file.write(value.data)
            tensors.append(tensor)
    return tensors


def save(path, nodes, tensors, outputs=()):
    image = helper.make_tensor_value_info("data_0", onnx.TensorProto.FLOAT, ["N", 3, "H", "W"])
    outputs = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "net", [image], outputs, tensors)
    opsets = [helper.make_opsetid("", 10)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=7), path)
    return path


def save_net(path, zoo_path, tensors, pool_first=False):
    """Saves a net whose outputs are Caffe's layers, in order."""
    graph = onnx.load(zoo_path).graph
    tensors = [*tensors, *(t for t in graph.initializer if t.name == "OC2_DUMMY_3")]
    nodes = []
    for node in graph.node:
        settings = {a.name: a for a in node.attribute}
        if node.op_type == "ConstantOfShape":
            continue
        if node.op_type in ("MaxPool", "AveragePool") and settings["pads"].ints[0] == 0:
            settings["pads"].ints[:] = [0, 0, 0, 0]
            node.attribute.append(helper.make_attribute("ceil_mode", 1))
        if node.op_type == "MaxPool" and pool_first and nodes[-1].op_type == "LRN":
            node, nodes[-1] = nodes[-1], node
            chain = node.input[0], node.output[0], nodes[-1].output[0]
            nodes[-1].input[0], nodes[-1].output[0] = chain[:2]
            node.input[0], node.output[0] = chain[1:]
        if "OC2_DUMMY_1" in node.input:  # it fixes the batch size, and the image's
            if zoo_path == GOOGLENET:
                nodes.append(helper.make_node("GlobalAveragePool", node.input[:1], ["mean"]))
                node.input[0] = "mean"
            node = helper.make_node("Flatten", node.input[:1], node.output)
        nodes.append(node)
    layers = ("Relu", "LRN", "MaxPool", "AveragePool", "Concat")
    outputs = [node.output[0] for node in nodes if node.op_type in layers]
    return save(path, nodes, tensors, [*outputs, nodes[-1].input[0]])


def save_googlenet(path):
    return save_net(path, GOOGLENET, inline(seeded_weights(GOOGLENET)))


def run(path, images):
    """onnxruntime's outputs for RGB images, both with their channels last."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is on by default, and read at import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    bgr = np.float32(images[..., ::-1]) - np.float32([104, 117, 123])
    feed = {"data_0": np.moveaxis(bgr, -1, 1).copy()}
    outputs = onnxruntime.InferenceSession(path, options).run(None, feed)
    return [np.moveaxis(output, 1, -1) for output in outputs]
