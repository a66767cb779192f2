"""Whole nets in plain JAX, with the channels last. Each is given the normalization to call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import cases
from benchmarks.layers import POOL_LAYERS

Function = Callable[..., jax.Array]
Layers = Iterator[tuple[jax.Array, jax.Array]]  # a kernel and a bias for each layer, in order
Loss = Callable[[jax.Array, jax.Array], jax.Array]  # of the input and the output

_POOL = cases.lrn_pool(POOL_LAYERS[0], 1, True).kwargs
_NHWC = ("NHWC", "HWIO", "NHWC")


def _cross_entropy(x: jax.Array, y: jax.Array) -> jax.Array:
    labels = jax.nn.one_hot(jnp.arange(len(y)) % 10, y.shape[1])
    return -(labels * jax.nn.log_softmax(y.astype(jnp.float32))).sum(1).mean()


def _squared_error(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((y - x) ** 2)


class Net(NamedTuple):
    operator: str
    kernels: Sequence[tuple[int, ...]]  # their shapes, each ending in its outputs
    forward: Callable[[Function, jax.Array, Layers], jax.Array]
    loss: Loss = _cross_entropy

    def parameters(self, rng: np.random.Generator) -> list[np.ndarray]:
        """A kernel and a bias for each layer."""
        found = []
        for shape in self.kernels:
            width = math.sqrt(24 / math.prod(shape[:-1]))
            found.append((rng.random(shape, np.float32) - 0.5) * width)
            found.append((rng.random(shape[-1], np.float32) - 0.5) * 0.2)
        return found

    def apply(self, norm: Function, x: jax.Array, *parameters: jax.Array) -> jax.Array:
        values = [v.astype(x.dtype) for v in parameters]
        return self.forward(norm, x, zip(values[::2], values[1::2], strict=True))


def _convolve(x: jax.Array, kernel: jax.Array, stride: int = 1, padding: str = "SAME") -> jax.Array:
    groups = x.shape[-1] // kernel.shape[2]
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=_NHWC, feature_group_count=groups
    )


def _add(x: jax.Array, bias: jax.Array) -> jax.Array:
    return x + jnp.broadcast_to(bias, x.shape)


def _conv(x: jax.Array, layers: Layers, stride: int = 1) -> jax.Array:
    kernel, bias = next(layers)
    return _add(_convolve(x, kernel, stride), bias)


def _dense(x: jax.Array, layers: Layers) -> jax.Array:
    kernel, bias = next(layers)
    return _add(x @ kernel, bias)


def _conv_and_pool(
    pool: Function, x: jax.Array, layers: Layers, stride: int = 1, padding: str = "SAME"
) -> jax.Array:
    kernel, bias = next(layers)
    return pool(_convolve(x, kernel, stride, padding), bias=bias, **_POOL)


def _cifar(pool: Function, x: jax.Array, layers: Layers) -> jax.Array:
    for _ in range(2):
        x = _conv_and_pool(pool, x, layers)
    return _dense(x.reshape(len(x), -1), layers)


def _alexnet(pool: Function, x: jax.Array, layers: Layers) -> jax.Array:
    """In one tower."""
    x = _conv_and_pool(pool, x, layers, 4, "VALID")
    x = _conv_and_pool(pool, x, layers)
    for _ in range(3):
        x = jax.nn.relu(_conv(x, layers))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "VALID")
    x = x.reshape(len(x), -1)
    for _ in range(2):
        x = jax.nn.relu(_dense(x, layers))
    return _dense(x, layers)


def _convnext(grn: Function, x: jax.Array, layers: Layers) -> jax.Array:
    """ConvNeXt V2-T's stem and its first block, and a classifier."""
    x = _conv(x, layers, 4)
    hidden = jax.nn.standardize(_conv(x, layers))
    hidden = jax.nn.gelu(_dense(hidden, layers))
    hidden = grn(hidden, *next(layers), axis=3)
    x = x + _dense(hidden, layers)
    return _dense(x.mean((1, 2)), layers)


def _codec(gdn: Function, x: jax.Array, layers: Layers) -> jax.Array:
    """Three convolutions that halve an image with GDN between them, and their mirror image."""

    def normalize(v: jax.Array, inverse: bool) -> jax.Array:
        gamma, beta = next(layers)
        return gdn(v, 0.1 * gamma**2, 1 + beta, axis=3, inverse=inverse)

    def double(v: jax.Array) -> jax.Array:
        kernel, bias = next(layers)
        return _add(lax.conv_transpose(v, kernel, (2, 2), "SAME"), bias)

    for _ in range(2):
        x = normalize(_conv(x, layers, 2), inverse=False)
    x = _conv(x, layers, 2)
    for _ in range(2):
        x = normalize(double(x), inverse=True)
    return double(x)


def training_step(
    apply: Function, loss: Loss, x: jax.Array, *parameters: jax.Array
) -> tuple[jax.Array, ...]:
    """One step of SGD. Returns the net's output, then the new parameters."""

    def objective(parameters: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        y = apply(x, *parameters)
        return loss(x, y), y

    grads, y = jax.grad(objective, has_aux=True)(parameters)
    return y, *(p - 0.01 * g for p, g in zip(parameters, grads, strict=True))


_ALEXNET_KERNELS = [
    *[(11, 11, 3, 96), (5, 5, 96, 256), (3, 3, 256, 384), (3, 3, 384, 384), (3, 3, 384, 256)],
    *[(9216, 4096), (4096, 4096), (4096, 1000)],
]
_CONVNEXT_KERNELS = [(4, 4, 3, 96), (7, 7, 1, 96), (96, 384), (384,), (384, 96), (96, 10)]
_CONV, _GDN = (5, 5, 64, 64), (64, 64)
_CODEC_KERNELS = [(5, 5, 3, 64), _GDN, _CONV, _GDN, _CONV, _CONV, _GDN, _CONV, _GDN, (5, 5, 64, 3)]

NETS = {
    "CIFAR net": Net("pool", [(5, 5, 3, 64), (5, 5, 64, 64), (7 * 7 * 64, 10)], _cifar),
    "AlexNet": Net("pool", _ALEXNET_KERNELS, _alexnet),
    "ConvNeXt V2 block": Net("grn", _CONVNEXT_KERNELS, _convnext),
    "codec": Net("gdn", _CODEC_KERNELS, _codec, _squared_error),
}
