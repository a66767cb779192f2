"""ONNX's operators as channels-last Flax layers, for port_onnx.py.

Each function pops the attributes that it honours. `make_layer` refuses any that are left.
ONNX's axis 1, the channels, is the last axis here. Operators that name axes or depend on the order
of the elements go back to ONNX's order, where they are as the specification has them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import lrnjax.nnx
from lrnjax import conventions

Layer = Callable[..., jax.Array]


class PortError(Exception):
    """A file is not what this example can use. The message is for the user."""


class Node(NamedTuple):
    operator: str
    opset: int
    inputs: list[str]  # the image, or other nodes' outputs
    weights: list[Any]  # arrays, and None for an optional input that is left out
    attributes: dict[str, Any]
    output: str


def to_onnx_order(x: Any) -> Any:
    return x if x.ndim < 3 else x.transpose(0, -1, *range(1, x.ndim - 1))


def from_onnx_order(x: Any) -> Any:
    return x if x.ndim < 3 else x.transpose(0, *range(2, x.ndim), 1)


def make_layer(nodes: list[Node]) -> Layer:
    """The layer for one node, or for the several that a fused LRN-pool replaces."""
    nodes = [node._replace(attributes=dict(node.attributes)) for node in nodes]
    if len(nodes) > 1:
        layer = lrn_pool(nodes)
    else:
        layer = OPERATORS[nodes[0].operator](nodes[0], *nodes[0].weights)
    for node in nodes:
        for name, value in node.attributes.items():
            if value != NEUTRAL.get(name):
                raise PortError(f"unsupported attribute of {node.operator}: {name}={value!r}")
    return layer


def lrn_pool(nodes: list[Node]) -> Layer:
    """LRN and MaxPool in either order, with the Conv and Relu before them if there are any."""
    found = {node.operator: node for node in nodes}
    settings = {
        **_lrn_settings(found["LRN"]),
        **_pool_settings(found["MaxPool"]),
        "ceil_mode": bool(found["MaxPool"].attributes.pop("ceil_mode", 0)),
        "relu": "Relu" in found,
        "pool_first": nodes[-1].operator == "LRN",
    }
    if "Conv" not in found:
        return lrnjax.nnx.LocalResponseNormPool(**settings)
    # The fused LRN-pool adds the convolution's bias, which saves a pass over the activations.
    kernel, bias = found["Conv"].weights
    return nnx.Sequential(
        conv(found["Conv"], kernel),
        lrnjax.nnx.LocalResponseNormPool(
            **settings,
            use_bias=True,
            num_features=len(bias),
            bias_init=lambda *_: jnp.asarray(bias),
        ),
    )


def lrn(node: Node) -> Layer:
    return lrnjax.nnx.LocalResponseNorm(**_lrn_settings(node))


def conv(node: Node, weight: np.ndarray, bias: np.ndarray | None = None) -> Layer:
    node.attributes.pop("kernel_shape", None)  # the weight's shape says the same
    groups = node.attributes.pop("group", 1)
    return nnx.Conv(
        weight.shape[1] * groups,
        weight.shape[0],
        _two_axes(node, weight.shape[2:]),
        node.attributes.pop("strides", 1),
        padding=_padding(node),
        feature_group_count=groups,
        **_parameters(weight.transpose(2, 3, 1, 0), bias),
    )


def gemm(node: Node, weight: np.ndarray, bias: np.ndarray | None = None) -> Layer:
    kernel = weight.T if node.attributes.pop("transB", 0) else weight
    if bias is not None:
        if bias.ndim == 2 and len(bias) > 1:
            raise PortError(f"Gemm's bias must be the same for every row, got shape {bias.shape}")
        bias = np.broadcast_to(bias.ravel(), kernel.shape[1])
    return nnx.Linear(*kernel.shape, **_parameters(kernel, bias))


def max_pool(node: Node) -> Layer:
    settings = _pool_settings(node)
    if node.attributes.pop("ceil_mode", 0):
        settings["padding"] = _ceil_padding(**settings)
    return functools.partial(nnx.max_pool, **settings)


def average_pool(node: Node) -> Layer:
    settings = _pool_settings(node)
    count_include_pad = bool(node.attributes.pop("count_include_pad", 0))
    # ONNX never counts the padding that ceil_mode adds, and Flax counts all or none.
    if not count_include_pad and node.attributes.pop("ceil_mode", 0):
        settings["padding"] = _ceil_padding(**settings)
    return functools.partial(nnx.avg_pool, **settings, count_include_pad=count_include_pad)


def global_average_pool(node: Node) -> Layer:
    return lambda x: x.mean(range(1, x.ndim - 1), keepdims=True)


def concat(node: Node) -> Layer:
    axis = node.attributes.pop("axis", 1)

    def layer(*branches: jax.Array) -> jax.Array:
        return jnp.concatenate(branches, _our_axis(axis, branches[0].ndim))

    return layer


def flatten(node: Node) -> Layer:
    axis = node.attributes.pop("axis", 1)
    return lambda x: _as_matrix(to_onnx_order(x), axis)


def reshape(node: Node, shape: np.ndarray | None = None) -> Layer:
    sizes = node.attributes.pop("shape") if shape is None else shape.tolist()  # before opset 5
    return lambda x: from_onnx_order(reshaped(to_onnx_order(x), sizes))


def reshaped(x: Any, sizes: list[int]) -> Any:
    """ONNX's Reshape, in which a size of 0 keeps the input's size on that axis."""
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(sizes)])


def softmax(node: Node) -> Layer:
    if node.opset >= 13:
        axis = node.attributes.pop("axis", -1)
        return lambda x: nnx.softmax(x, _our_axis(axis, x.ndim))

    # Earlier opsets normalize over all the axes from this one on.
    first_axis = node.attributes.pop("axis", 1)

    def layer(x: jax.Array) -> jax.Array:
        x = to_onnx_order(x)
        return from_onnx_order(nnx.softmax(_as_matrix(x, first_axis)).reshape(x.shape))

    return layer


def dropout(node: Node, ratio: Any = None, training_mode: Any = None) -> Layer:
    is_test = node.attributes.pop("is_test", node.opset >= 7)  # until then, training is the default
    if training_mode or not is_test:
        raise PortError("Dropout must be for inference, but this one is in training mode")
    for name in ("ratio", "seed"):  # these matter only in training
        node.attributes.pop(name, None)
    return identity(node)


def identity(node: Node) -> Layer:
    return lambda x: x


OPERATORS: dict[str, Callable[..., Layer]] = {
    "AveragePool": average_pool,
    "Concat": concat,
    "Conv": conv,
    "Dropout": dropout,
    "Flatten": flatten,
    "Gemm": gemm,
    "GlobalAveragePool": global_average_pool,
    "Identity": identity,
    "LRN": lrn,
    "MaxPool": max_pool,
    "Relu": lambda node: nnx.relu,
    "Reshape": reshape,
    "Softmax": softmax,
}

# Values that exporters spell out, though they change nothing.
NEUTRAL = {
    "allowzero": 0,
    "alpha": 1.0,
    "auto_pad": b"NOTSET",
    "beta": 1.0,
    "ceil_mode": 0,
    "dilations": [1, 1],
    "storage_order": 0,
    "transA": 0,
}


def _our_axis(onnx_axis: int, ndim: int) -> int:
    """Where an axis is once the channels are last."""
    axis = onnx_axis % ndim
    if axis == 0:
        return 0
    return ndim - 1 if axis == 1 else axis - 1


def _as_matrix(x: jax.Array, axis: int) -> jax.Array:
    """The axes before `axis` become the rows, and the rest the columns."""
    return x.reshape(math.prod(x.shape[:axis]), -1)


def _two_axes(node: Node, window: Any) -> tuple[int, ...]:
    if len(window) != 2:
        raise PortError(f"{node.operator} must have a window of 2 axes, got {list(window)}")
    return tuple(window)


def _lrn_settings(node: Node) -> dict[str, Any]:
    names = [name for name in ("size", "alpha", "beta", "bias") if name in node.attributes]
    return conventions.onnx(**{name: node.attributes.pop(name) for name in names}, axis=-1)


def _pool_settings(node: Node) -> dict[str, Any]:
    return {
        "window_shape": _two_axes(node, node.attributes.pop("kernel_shape")),
        "strides": tuple(node.attributes.pop("strides", (1, 1))),
        "padding": _padding(node),
    }


def _padding(node: Node) -> tuple[tuple[int, int], ...]:
    top, left, bottom, right = node.attributes.pop("pads", (0, 0, 0, 0))
    return (top, bottom), (left, right)


def _ceil_padding(
    window_shape: tuple[int, ...], strides: tuple[int, ...], padding: tuple[tuple[int, int], ...]
) -> tuple[tuple[int, int], ...]:
    """Makes room for a last, partial window, provided that it starts inside the input."""
    return tuple(
        (before, min(after + stride - 1, size - 1))
        for size, stride, (before, after) in zip(window_shape, strides, padding, strict=True)
    )


def _parameters(kernel: np.ndarray, bias: np.ndarray | None) -> dict[str, Any]:
    return {
        "kernel_init": lambda *_: jax.device_put(kernel),
        "bias_init": lambda *_: jax.device_put(bias),
        "use_bias": bias is not None,
        "precision": "highest",
        "rngs": nnx.Rngs(0),
    }
