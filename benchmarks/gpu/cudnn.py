"""cuDNN's LRN through ctypes. Neither PyTorch nor JAX calls it."""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_double, c_float, c_void_p
from typing import Any

from benchmarks.gpu.cases import Case

_DATA_TYPES = {"float32": 0, "bfloat16": 9}  # cudnnDataType_t
_ACROSS_CHANNELS = 0  # cudnnLRNMode_t
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))  # result = 1 * new + 0 * old


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcudnn.so.9")
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), f"cudnn{name}")(*args):
        raise RuntimeError(f"cudnn{name}: {_library().cudnnGetErrorString(status).decode()}")


def _create(kind: str) -> c_void_p:
    made = c_void_p()
    _call(f"Create{kind}", byref(made))
    return made


@functools.cache
def _handle(stream: int) -> c_void_p:
    handle = _create("")
    _call("SetStream", handle, c_void_p(stream))
    return handle


class LRN:
    """Its methods take device addresses."""

    def __init__(self, case: Case, stream: int) -> None:
        layer, self.stream = case.layer, stream
        self.tensor, self.window = _create("TensorDescriptor"), _create("LRNDescriptor")
        shape = (case.batch, layer.channels, layer.height, layer.width)
        _call("SetTensor4dDescriptor", self.tensor, int(case.last), _DATA_TYPES[case.dtype], *shape)
        constants = (c_double(case.kwargs[name]) for name in ("alpha", "beta", "k"))
        _call("SetLRNDescriptor", self.window, layer.size, *constants)

    def forward(self, x: int, y: int) -> None:
        self._run("Forward", [x], y)

    def backward(self, y: int, g: int, x: int, dx: int) -> None:
        self._run("Backward", [y, g, x], dx)

    def _run(self, direction: str, operands: list[int], result: int) -> None:
        inputs = [item for address in operands for item in (self.tensor, c_void_p(address))]
        head = (_handle(self.stream), self.window, _ACROSS_CHANNELS, _ONE)
        _call(f"LRNCrossChannel{direction}", *head, *inputs, _ZERO, self.tensor, c_void_p(result))
