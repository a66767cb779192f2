"""Reads a Caffe net's weights from an ONNX file."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    import onnx


class OnnxFile:
    """The tensors in a file that should hold the net called `net`."""

    def __init__(self, path: str | os.PathLike[str], net: str):
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be a str or a Path, got {type(path).__name__}")
        self.path, self.net = Path(path).expanduser(), net
        graph = _read_graph(self.path)
        self.operators = [node.op_type for node in graph.node]
        self.tensors = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.tensors[node.output[0]] = node.attribute[0].t

    def error(self, reason: str) -> ValueError:
        return ValueError(f"path must hold the weights of {self.net}, but {self.path} {reason}")

    def check_order(self, pool_first: bool) -> None:
        """AlexNet's and CaffeNet's weights look alike: only the graph tells the two apart."""
        if {"LRN", "MaxPool"} <= set(self.operators):
            found = self.operators.index("MaxPool") < self.operators.index("LRN")
            if found != pool_first:
                order = "before LRN, as CaffeNet does" if found else "after LRN, as AlexNet does"
                raise self.error(f"pools {order}")

    def weights(self, layer: str, kind: str) -> np.ndarray:
        """The layer's kernel (`kind` is "w") or bias ("b"), as stored but in float32."""
        from onnx import numpy_helper

        # Converters add a scope and a version, as in `gpu_0/conv1_w_0`.
        pattern = rf"(.*/)?{re.escape(layer)}_{kind}(_\d+)?"
        names = [name for name in self.tensors if re.fullmatch(pattern, name, re.IGNORECASE)]
        if not names:
            held = ", ".join(map(repr, list(self.tensors)[:3]))
            raise self.error(
                f"has no tensor named like '{layer}_{kind}'. "
                + (f"Its tensors start with {held}" if held else "It has no tensors at all")
            )
        if len(names) > 1:
            raise self.error(f"has several tensors for {layer!r}: {', '.join(names)}")
        array = numpy_helper.to_array(self.tensors[names[0]])
        if not jnp.issubdtype(array.dtype, jnp.floating) or array.itemsize < 2:
            raise self.error(f"is quantized: {names[0]!r} has dtype {array.dtype}")
        return array.astype(np.float32, copy=False)

    def layer(self, layer: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The layer's kernel in Flax's layout, where it has `shape`, and its bias."""
        *window, inputs, outputs = shape
        kernel = self._shaped(layer, "w", (outputs, inputs, *window))
        return np.moveaxis(kernel, (0, 1), (-1, -2)), self._shaped(layer, "b", (outputs,))

    def _shaped(self, layer: str, kind: str, shape: tuple[int, ...]) -> np.ndarray:
        array = self.weights(layer, kind)
        # Old Caffe files give every array four axes, so a matrix may be (1, 1, 1000, 1024).
        if array.squeeze().shape != tuple(n for n in shape if n != 1):
            raise self.error(f"has shape {array.shape} for '{layer}_{kind}', and not {shape}")
        return array.reshape(shape)


def _read_graph(path: Path) -> onnx.GraphProto:
    try:
        import onnx
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "from_onnx needs the onnx package: run `pip install onnx`", name="onnx"
        ) from error
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

    expected = f"path must be an ONNX file, but {path}"
    with path.open("rb") as file:
        if b"git-lfs" in file.read(50):
            raise ValueError(f"{expected} is a Git LFS pointer: fetch the file with `git lfs pull`")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"{expected} is truncated, or in another format") from error
    if not model.HasField("graph"):
        raise ValueError(f"{expected} has no graph: it is empty, truncated, or in another format")
    try:
        onnx.load_external_data_for_model(model, str(path.resolve().parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{path} has external data that cannot be read: {error}") from error
    return model.graph
