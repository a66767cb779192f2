"""Ports an ONNX network with LRN to channels-last Flax, and compares it with onnxruntime.

    python examples/port_onnx.py [FILE]

FILE is a plain chain of layers such as AlexNet, CaffeNet or ZFNet: this is an example, not a
general importer. The default is the AlexNet graph that ships in the onnx package, which has no
weights. Needs onnx, onnxruntime, scikit-learn and pillow.
"""

import argparse
import functools
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from flax import nnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper
from sklearn.datasets import load_sample_image

import lrnjax.nnx
from lrnjax import conventions

ALEXNET = Path(onnx.__file__).parent / "backend/test/data/light/light_bvlc_alexnet.onnx"
TOLERANCE = 1e-4

Layer = Callable[[jax.Array], jax.Array]
Attributes = dict[str, Any]


class PortError(Exception):
    """The file is not a network that this example can port."""


# One function an operator. It pops the attributes that it honours, and `rebuild` refuses the rest.


def lrn(attributes: Attributes) -> Layer:
    names = [name for name in ("size", "alpha", "beta", "bias") if name in attributes]
    settings = conventions.onnx(**{name: attributes.pop(name) for name in names}, axis=-1)
    return lrnjax.nnx.LocalResponseNorm(**settings)


def conv(attributes: Attributes, weight: np.ndarray, bias: np.ndarray | None = None) -> Layer:
    attributes.pop("kernel_shape", None)
    groups = attributes.pop("group", 1)
    top, left, bottom, right = attributes.pop("pads", (0, 0, 0, 0))
    return nnx.Conv(
        weight.shape[1] * groups,
        weight.shape[0],
        weight.shape[2:],
        attributes.pop("strides", 1),
        padding=((top, bottom), (left, right)),
        feature_group_count=groups,
        **_parameters(weight.transpose(2, 3, 1, 0), bias),
    )


def gemm(attributes: Attributes, weight: np.ndarray, bias: np.ndarray | None = None) -> Layer:
    kernel = weight.T if attributes.pop("transB", 0) else weight
    return nnx.Linear(*kernel.shape, **_parameters(kernel, bias))


def max_pool(attributes: Attributes) -> Layer:
    window, strides = (
        tuple(attributes.pop("kernel_shape")),
        tuple(attributes.pop("strides", (1, 1))),
    )
    top, left, bottom, right = attributes.pop("pads", (0, 0, 0, 0))
    if attributes.pop("ceil_mode", 0):
        # Room for a last, partial window, provided that it starts inside the input.
        bottom = min(bottom + strides[0] - 1, window[0] - 1)
        right = min(right + strides[1] - 1, window[1] - 1)
    padding = ((top, bottom), (left, right))
    return functools.partial(nnx.max_pool, window_shape=window, strides=strides, padding=padding)


def flatten(attributes: Attributes, shape: np.ndarray | None = None) -> Layer:
    if shape is not None and (len(shape) != 2 or shape[0] > 1):
        raise PortError(f"Reshape must flatten one image, but its shape is {shape.tolist()}")
    # The next layer's weights expect ONNX's order.
    return lambda x: jnp.moveaxis(x, -1, 1).reshape(len(x), -1)


def dropout(attributes: Attributes, *ratio_and_mode: np.ndarray) -> Layer:
    attributes.clear()
    return lambda x: x


def softmax(attributes: Attributes) -> Layer:
    if attributes.get("axis") == -1:
        del attributes["axis"]
    return nnx.softmax


OPERATORS: dict[str, Callable[..., Layer]] = {
    "Conv": conv,
    "Dropout": dropout,
    "Flatten": flatten,
    "Gemm": gemm,
    "LRN": lrn,
    "MaxPool": max_pool,
    "Relu": lambda attributes: nnx.relu,
    "Reshape": flatten,
    "Softmax": softmax,
}

# Values that exporters spell out, though they ask for nothing.
NEUTRAL = {
    "allowzero": 0,
    "alpha": 1.0,
    "auto_pad": b"NOTSET",
    "axis": 1,
    "beta": 1.0,
    "dilations": [1, 1],
    "storage_order": 0,
    "transA": 0,
}


def _parameters(kernel: np.ndarray, bias: np.ndarray | None) -> dict[str, Any]:
    return {
        "kernel_init": lambda *_: jnp.asarray(kernel),
        "bias_init": lambda *_: jnp.asarray(bias).ravel(),
        "use_bias": bias is not None,
        "precision": "highest",
        "rngs": nnx.Rngs(0),
    }


def rebuild(graph: onnx.GraphProto) -> nnx.Sequential:
    """The graph as a Flax model on NHWC images, with one layer for each node."""
    if unsupported := sorted({node.op_type for node in graph.node} - set(OPERATORS)):
        known = ", ".join(OPERATORS)
        raise PortError(f"unsupported operator {', '.join(unsupported)}; this example has {known}")
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    layers, previous = [], image_input(graph).name
    for node in graph.node:
        source, *operands = filter(None, node.input)
        if source != previous or not weights.keys() >= set(operands):
            raise PortError(f"{node.op_type} must read only the previous layer and stored weights")
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        layers.append(OPERATORS[node.op_type](attributes, *(weights[name] for name in operands)))
        for name, value in attributes.items():
            if value != NEUTRAL.get(name):
                raise PortError(f"unsupported attribute of {node.op_type}: {name}={value!r}")
        previous = node.output[0]
    return nnx.Sequential(*layers)


def image_input(graph: onnx.GraphProto) -> onnx.ValueInfoProto:
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    if len(inputs) != 1 or len(inputs[0].type.tensor_type.shape.dim) != 4:
        raise PortError("the graph must have one input, of shape N x C x H x W")
    return inputs[0]


def invent_weights(model: onnx.ModelProto) -> bool:
    """Replaces the placeholders in the onnx package's graphs. False if the file has weights."""
    graph = model.graph
    placeholders = {n.output[0]: n for n in graph.node if n.op_type == "ConstantOfShape"}
    if not any(n.op_type == "Conv" and n.input[1] in placeholders for n in graph.node):
        return False
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    rng = np.random.default_rng(0)
    for name, node in placeholders.items():
        shape = shapes[node.input[0]].tolist()
        # Convolutions keep activations in the hundreds, where alpha = 1e-4 bites. Dense layers
        # shrink them again, or the softmax would saturate and hide any error.
        gain = 2.0 if len(shape) == 4 else 0.25
        weight = rng.standard_normal(shape, np.float32) * (gain / math.sqrt(math.prod(shape[1:])))
        graph.initializer.append(numpy_helper.from_array(weight, name))
        graph.node.remove(node)
    model.ir_version = max(model.ir_version, 4)  # before 4, weights had to be inputs too
    return True


def photograph(graph: onnx.GraphProto) -> jax.Array:
    """The middle of scikit-learn's china.jpg, in Caffe's range: 0 to 255, less the mean."""
    dims = image_input(graph).type.tensor_type.shape.dim
    n, c, h, w = (d.dim_value or free for d, free in zip(dims, (1, 3, 224, 224), strict=True))
    image = jnp.asarray(load_sample_image("china.jpg")[None, :, 106:533], jnp.float32)
    image = jax.image.resize(image, (n, h, w, c), "linear")
    return image - image.mean()


def run_onnxruntime(model: onnx.ModelProto, image: jax.Array) -> list[np.ndarray]:
    """Every node's output, channels last."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is on by default, and read at import
    import onnxruntime

    names = [node.output[0] for node in model.graph.node]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    feed = {image_input(model.graph).name: np.moveaxis(np.asarray(image), -1, 1)}
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return [np.moveaxis(output, 1, -1) for output in session.run(names, feed)]
    except Exception as error:  # onnxruntime's errors share no other base
        raise PortError(f"onnxruntime cannot run it: {error}") from error


def difference(actual: Any, expected: Any) -> float:
    """The largest difference, as a fraction of the largest expected value."""
    return float(np.abs(actual - expected).max() / (np.abs(expected).max() or 1.0))


def compare(path: Path) -> float:
    """Prints the difference after each layer, and returns the largest."""
    try:
        model = onnx.load(path)
    except (OSError, DecodeError) as error:
        raise PortError(f"cannot read it as ONNX: {error}") from error
    if invent_weights(model):
        print(f"{path.name} has no weights: using seeded random ones, scaled so that LRN matters.")
    ported, x = rebuild(model.graph), photograph(model.graph)
    outputs = run_onnxruntime(model, x)

    print("Largest difference from onnxruntime, as a fraction of the layer's largest value:")
    differences = []
    for node, layer, expected in zip(model.graph.node, ported.layers, outputs, strict=True):
        before, x = x, layer(x)
        differences.append(difference(np.asarray(x), expected))
        line = f"{node.op_type:8} {'x'.join(map(str, x.shape)):14} {differences[-1]:.1e}"
        if node.op_type == "LRN":
            line += f"   (without this layer: {difference(np.asarray(before), expected):.1e})"
        print(line)
    return float(np.max(differences))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path, default=ALEXNET, metavar="FILE")
    path = parser.parse_args(argv).file
    try:
        worst = compare(path)
    except PortError as error:
        sys.exit(f"{path}: {error}")
    if not worst <= TOLERANCE:
        sys.exit(f"{path}: the port differs by {worst:.1e}, more than {TOLERANCE:.0e}")
    print(f"Every layer agrees within {TOLERANCE:.0e}.")


if __name__ == "__main__":
    main()
