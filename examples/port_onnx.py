"""Ports an ONNX network with LRN to channels-last Flax, and compares it with onnxruntime.

    python examples/port_onnx.py [FILE] [--image FILE] [--labels FILE]

FILE is a net such as AlexNet, CaffeNet, ZFNet or GoogLeNet: this is an example, not a general
importer. The default is the AlexNet graph that ships in the onnx package, which has no weights.
Needs onnx, onnxruntime, scikit-learn and pillow.
"""

import argparse
import os
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnx_files
from flax import nnx
from onnx_graph import Network, image_input, output_name, read_nodes, without_lrn
from onnx_layers import PortError, from_onnx_order, to_onnx_order

ALEXNET = Path(onnx.__file__).parent / "backend/test/data/light/light_bvlc_alexnet.onnx"
TOLERANCE = 1e-4
TOP = 3  # classes to print
RUNS = 9  # to time


def with_onnxruntime(
    model: onnx.ModelProto, image: np.ndarray, names: list[str]
) -> Callable[[], list[np.ndarray]]:
    """A function that computes the values called `names`, channels last."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is on by default, and read at import
    import onnxruntime

    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    feed = {image_input(model.graph).name: to_onnx_order(image).copy()}
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        session.run(names, feed)
    except Exception as error:  # onnxruntime's errors share no other base
        raise PortError(f"onnxruntime cannot run the graph: {error}") from error
    return lambda: [from_onnx_order(output) for output in session.run(names, feed)]


def with_jax(method: Callable[..., Any], network: Network, image: np.ndarray) -> Callable[[], Any]:
    """A function that computes `method(network, image)`, compiled."""
    graph, state = nnx.split(network)
    compiled = jax.jit(lambda state, x: method(nnx.merge(graph, state), x))
    x = jax.device_put(image)
    return lambda: jax.device_get(compiled(state, x))


def difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, as a fraction of the largest expected value."""
    return float(np.abs(actual - expected).max() / (np.abs(expected).max() or 1.0))


def milliseconds(run: Callable[[], Any]) -> float:
    return 1000 * statistics.median(timeit.repeat(run, number=1, repeat=RUNS))


def compare_layers(model: onnx.ModelProto, network: Network, image: np.ndarray) -> float:
    """Prints the difference after each layer, and returns the largest."""
    expected = with_onnxruntime(model, image, [step.output for step in network.steps])()
    actual = with_jax(Network.activations, network, image)()
    print("Largest difference from onnxruntime, as a fraction of the layer's largest value:")
    differences = []
    for step, theirs in zip(network.steps, expected, strict=True):
        ours = actual[step.output]
        if ours.shape != theirs.shape:
            raise PortError(f"{step.name} gives shape {ours.shape}, and onnxruntime {theirs.shape}")
        differences.append(difference(ours, theirs))
        print(f"{step.name:22} {'x'.join(map(str, ours.shape)):14} {differences[-1]:.1e}")
    return float(np.max(differences))


def print_top_classes(title: str, output: np.ndarray, labels: list[str] | None) -> None:
    scores = np.atleast_2d(to_onnx_order(output))[0].ravel()
    if labels is not None and len(labels) != len(scores):
        raise PortError(f"--labels must have {len(scores)} lines, one a class, got {len(labels)}")
    print(f"\n{title}")
    for index in np.argsort(-scores)[:TOP]:
        print(f"  {scores[index]:.4f}  class {index}", *([labels[index]] if labels else []))


def port(args: argparse.Namespace) -> float:
    """Prints the report, and returns the largest difference from onnxruntime."""
    labels = onnx_files.read_labels(args.labels) if args.labels else None
    model = onnx_files.read_model(args.file)
    if onnx_files.invent_weights(model):
        print(f"{args.file.name} has no weights: using seeded random ones, scaled so LRN matters.")
    source, output = image_input(model.graph), output_name(model.graph)
    image = onnx_files.read_image(args.image, source)
    theirs = with_onnxruntime(model, image, [output])  # first, since it refuses an invalid graph
    nodes = read_nodes(model)
    network = Network(source.name, nodes, output)
    worst = compare_layers(model, network, image)

    ours = with_jax(Network.__call__, network, image)
    answer = ours()
    print_top_classes("Top classes:", answer, labels)
    changed = with_jax(Network.__call__, Network(source.name, without_lrn(nodes), output), image)()
    title = f"Without LRN, the output differs by {difference(changed, answer):.1e}:"
    print_top_classes(title, changed, labels)

    # Each runs its own optimized program, which keeps no output but the last.
    our_time = milliseconds(ours)
    their_time = milliseconds(theirs)
    print(
        f"\nMedian of {RUNS} runs: {our_time:.1f} ms with JAX ({jax.default_backend()}), "
        f"{their_time:.1f} ms with onnxruntime (cpu)."
    )
    return worst


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", nargs="?", type=Path, default=ALEXNET, metavar="FILE")
    add("--image", type=Path, metavar="FILE", help="default: scikit-learn's china.jpg")
    add("--labels", type=Path, metavar="FILE", help="the names of the classes, one a line")
    args = parser.parse_args(argv)
    try:
        worst = port(args)
    except PortError as error:
        sys.exit(f"error: {error}")
    if not worst <= TOLERANCE:
        sys.exit(f"error: the port differs by {worst:.1e}, more than {TOLERANCE:.0e}")
    print(f"Every layer agrees within {TOLERANCE:.0e}: the largest difference is {worst:.1e}.")


if __name__ == "__main__":
    main()
