"""An ONNX graph as a channels-last Flax model, for port_onnx.py."""

import collections
from typing import NamedTuple

import jax
import onnx
from flax import nnx
from onnx import numpy_helper
from onnx_layers import OPERATORS, Node, PortError, make_layer, reshaped

# What one `LocalResponseNormPool` replaces, longest first. Of a Conv it takes the bias.
FUSED = [
    [*before, *pair]
    for before in (["Conv", "Relu"], ["Conv"], ["Relu"], [])
    for pair in (["LRN", "MaxPool"], ["MaxPool", "LRN"])
]
ONNX_DOMAINS = ("", "ai.onnx")


class Step(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    output: str


class Network(nnx.Module):
    """One layer for each chain of nodes in `FUSED`, and one for each other node."""

    def __init__(self, image: str, nodes: list[Node], output: str):
        groups = group_fused(nodes, output)
        self.image = image
        self.output = output
        self.layers = nnx.List([make_layer(group) for group in groups])
        self.steps = tuple(
            Step("+".join(n.operator for n in group), tuple(group[0].inputs), group[-1].output)
            for group in groups
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.activations(x)[self.output]

    def activations(self, x: jax.Array) -> dict[str, jax.Array]:
        """The image and each step's output, by name."""
        values = {self.image: x}
        for step, layer in zip(self.steps, self.layers, strict=True):
            values[step.output] = layer(*(values[name] for name in step.inputs))
        return values


def group_fused(nodes: list[Node], output: str) -> list[list[Node]]:
    """The nodes in an order that can run, with those that are fused in one group."""
    readers = collections.defaultdict(list)
    for node in nodes:
        for name in node.inputs:
            readers[name].append(node)
    readers[output] = []  # a chain must end at the net's output
    groups, grouped = [], set()
    for node in nodes:
        if node.output in grouped:
            continue
        # A fused layer keeps only its last output, so no other branch may read the ones before.
        chain = [node]
        while len(chain) < len(FUSED[0]) and len(readers[chain[-1].output]) == 1:
            chain += readers[chain[-1].output]
        operators = [link.operator for link in chain]
        lacks_bias = node.operator == "Conv" and len(node.weights) < 2
        matches = [len(fused) for fused in FUSED if operators[: len(fused)] == fused]
        groups.append(chain[: matches[0]] if matches and not lacks_bias else [node])
        grouped.update(link.output for link in groups[-1])
    return groups


def read_nodes(model: onnx.ModelProto) -> list[Node]:
    """The nodes that depend on the image, each with its weights."""
    graph = model.graph
    if unsupported := sorted(set(map(operator_name, graph.node)) - set(OPERATORS)):
        known = ", ".join(OPERATORS)
        raise PortError(f"unsupported operator {', '.join(unsupported)}; this example has {known}")
    opset = max(entry.version for entry in model.opset_import if entry.domain in ONNX_DOMAINS)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes, computed = [], {image_input(graph).name}
    for node in graph.node:
        names = list(node.input)
        if node.op_type == "Reshape" and len(names) == 2 and weights.keys() >= set(names):
            weight, shape = (weights[name] for name in names)  # as in Inception v1
            weights[node.output[0]] = reshaped(weight, shape.tolist())
            continue
        while not names[-1]:  # an optional input that is left out has no name
            names.pop()
        count = len(names) if node.op_type == "Concat" else 1
        inputs, stored = names[:count], names[count:]
        if not (computed >= set(inputs) and weights.keys() >= set(filter(None, stored))):
            raise PortError(
                f"{node.op_type} must read only stored weights and earlier layers' first outputs"
            )
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        operands = [weights.get(name) for name in stored]
        nodes.append(Node(node.op_type, opset, inputs, operands, attributes, node.output[0]))
        computed.add(node.output[0])
    if output_name(graph) not in computed:
        raise PortError("the graph's output must depend on its input")
    return nodes


def operator_name(node: onnx.NodeProto) -> str:
    """An operator from another domain is another operator, whatever its name."""
    return node.op_type if node.domain in ONNX_DOMAINS else f"{node.domain}.{node.op_type}"


def without_lrn(nodes: list[Node]) -> list[Node]:
    """The same graph, with the identity for each LRN."""
    return [
        node._replace(operator="Identity", attributes={}) if node.operator == "LRN" else node
        for node in nodes
    ]


def output_name(graph: onnx.GraphProto) -> str:
    """Of several outputs, as GoogLeNet has in training, the one that is computed last."""
    outputs = {value.name for value in graph.output}
    for node in reversed(graph.node):
        if outputs.intersection(node.output[:1]):
            return node.output[0]
    raise PortError("the graph's output must be a layer's first output")


def image_input(graph: onnx.GraphProto) -> onnx.ValueInfoProto:
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    if len(inputs) != 1 or len(inputs[0].type.tensor_type.shape.dim) != 4:
        raise PortError("the graph must have one input, of shape N x C x H x W")
    return inputs[0]
