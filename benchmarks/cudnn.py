"""cuDNN's LRN and max-pool through ctypes, on PyTorch's tensors. No framework calls them."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from ctypes import byref, c_double, c_float, c_void_p
from typing import Any, NamedTuple

import torch

from benchmarks.baselines import pool_padding

_DATA_TYPES = {torch.float32: 0, torch.float16: 2}  # cudnnDataType_t. Its LRN has no bfloat16.
_ACROSS_CHANNELS = _MAX = _IGNORE_NAN = 0
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))  # result = 1 * new + 0 * old


@functools.cache
def _library() -> ctypes.CDLL:
    if not torch.cuda.is_available():
        raise RuntimeError("cuDNN needs a GPU")
    torch.backends.cudnn.version()  # loads PyTorch's own copy of the library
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
def _handle() -> c_void_p:
    """On the default stream, as PyTorch is."""
    return _create("")


@functools.cache
def _tensor_descriptor(shape: tuple[int, ...], dtype: torch.dtype, last: bool) -> c_void_p:
    descriptor = _create("TensorDescriptor")
    _call("SetTensor4dDescriptor", descriptor, int(last), _DATA_TYPES[dtype], *shape)
    return descriptor


class _Step(NamedTuple):
    name: str
    settings: tuple[Any, ...]
    result_shape: Callable[[Any], tuple[int, ...]]
    last: bool

    def run(self, direction: str, operands: list[Any], shape: tuple[int, ...]) -> Any:
        order = torch.channels_last if self.last else torch.contiguous_format
        operands = [v.contiguous(memory_format=order) for v in operands]
        like = operands[0]
        result = torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=order)
        arguments = (_ONE, *self._described(operands), _ZERO, *self._described([result]))
        _call(self.name + direction, _handle(), *self.settings, *arguments)
        return result

    def _described(self, tensors: list[Any]) -> Iterator[c_void_p]:
        for v in tensors:
            yield _tensor_descriptor(tuple(v.shape), v.dtype, self.last)
            yield c_void_p(v.data_ptr())


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, step: _Step) -> Any:
        y = step.run("Forward", [x], step.result_shape(x.shape))
        context.save_for_backward(x, y)
        context.step = step
        return y

    @staticmethod
    def backward(context: Any, g: Any) -> tuple[Any, None]:
        x, y = context.saved_tensors
        return context.step.run("Backward", [y, g, x], x.shape), None


def lrn(size: int, alpha: float, beta: float, k: float, *, last: bool) -> Callable[[Any], Any]:
    descriptor = _create("LRNDescriptor")
    _call("SetLRNDescriptor", descriptor, size, c_double(alpha), c_double(beta), c_double(k))
    step = _Step("LRNCrossChannel", (descriptor, _ACROSS_CHANNELS), tuple, last)
    return lambda x: _Differentiable.apply(x, step)


def max_pool(
    window: tuple[int, int], strides: tuple[int, int], ceil_mode: bool, *, last: bool
) -> Callable[[Any], Any]:
    def result_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
        """cuDNN has no `ceil_mode`, but fills whatever result it is given, as Caffe asks it to."""
        axes = zip(shape[2:], window, strides, strict=True)
        lengths = ((n + pool_padding(n, w, s, ceil_mode) - w) // s + 1 for n, w, s in axes)
        return *shape[:2], *lengths

    descriptor = _create("PoolingDescriptor")
    _call("SetPooling2dDescriptor", descriptor, _MAX, _IGNORE_NAN, *window, 0, 0, *strides)
    step = _Step("Pooling", (descriptor,), result_shape, last)
    return lambda x: _Differentiable.apply(x, step)
