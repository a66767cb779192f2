"""Whole nets, with the channels last.

Each is given the normalization to call, its input, and `take(*shape)` for its next parameter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from benchmarks import baselines, cases
from benchmarks.layers import POOL_LAYERS
from lrnjax import models
from lrnjax.models import _blocks

Function = Callable[..., jax.Array]

_POOL = cases.lrn_pool(POOL_LAYERS[0], 1, True).kwargs
_NHWC = ("NHWC", "HWIO", "NHWC")


def _add(x: jax.Array, take: Function) -> jax.Array:
    return x + lax.broadcast_to_rank(take(x.shape[-1]), x.ndim)


def _dense(x: jax.Array, take: Function, outputs: int) -> jax.Array:
    return _add(x @ take(x.shape[-1], outputs), take)


def _convolve(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    groups = x.shape[-1] // kernel.shape[2]
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=_NHWC, feature_group_count=groups
    )


def _cifar(pool: Function, x: jax.Array, take: Function) -> jax.Array:
    for _ in range(2):
        x = pool(_convolve(x, take(5, 5, x.shape[-1], 64)), bias=take(64), **_POOL)
    return _dense(x.reshape(len(x), -1), take, 10)


def _convnext(grn: Function, x: jax.Array, take: Function) -> jax.Array:
    """ConvNeXt V2-T's stem and its first block, and a classifier."""
    x = _add(_convolve(x, take(4, 4, 3, 96), 4), take)
    hidden = jax.nn.standardize(_add(_convolve(x, take(7, 7, 1, 96)), take))
    hidden = grn(jax.nn.gelu(_dense(hidden, take, 384)), take(384), take(384), axis=3)
    x = x + _dense(hidden, take, 96)
    return _dense(x.mean((1, 2)), take, 10)


def _codec(gdn: Function, x: jax.Array, take: Function) -> jax.Array:
    """Three convolutions that halve an image with GDN between them, and their mirror image."""

    def normalize(v: jax.Array, inverse: bool) -> jax.Array:
        return gdn(v, 0.1 * take(64, 64) ** 2, 1 + take(64), axis=3, inverse=inverse)

    def halve(v: jax.Array) -> jax.Array:
        return _add(_convolve(v, take(5, 5, v.shape[-1], 64), 2), take)

    def double(v: jax.Array, outputs: int) -> jax.Array:
        return _add(lax.conv_transpose(v, take(5, 5, 64, outputs), (2, 2), "SAME"), take)

    for _ in range(2):
        x = normalize(halve(x), inverse=False)
    x = halve(x)
    for _ in range(2):
        x = normalize(double(x, 64), inverse=True)
    return double(x, 3)


@functools.cache
def _abstract_model(name: str) -> Any:
    """Drawing the initial weights would compile a program for each layer."""
    model = nnx.eval_shape(lambda: getattr(models, name)(rngs=nnx.Rngs(0)))
    model.eval()
    return nnx.split(model, nnx.Param, ...)


def fused_norm_pool(pool: Function, x: jax.Array, bias: jax.Array, pool_first: bool) -> jax.Array:
    """The one call of lrnjax that its models make, through `pool`."""
    return pool(x, bias=bias, **_POOL | _blocks.LRN | {"ceil_mode": True, "pool_first": pool_first})


def _model(name: str, pool: Function, x: jax.Array, take: Function) -> jax.Array:
    graph, shapes, rest = _abstract_model(name)
    model = nnx.merge(graph, jax.tree.map(lambda v: take(*v.shape), shapes), rest)
    with mock.patch.object(_blocks, "fused_norm_pool", functools.partial(fused_norm_pool, pool)):
        return model(115 + 50 * x)  # it takes pixels from 0 to 255


def _cross_entropy(x: jax.Array, y: jax.Array) -> jax.Array:
    labels = jax.nn.one_hot(jnp.arange(len(y)) % 10, y.shape[1])
    return -(labels * jax.nn.log_softmax(y.astype(jnp.float32))).sum(1).mean()


class Net(NamedTuple):
    operator: str
    side: int  # of its images
    forward: Function
    loss: Function = _cross_entropy  # of the input and the output

    def apply(self, norm: Function, x: jax.Array, *parameters: jax.Array) -> jax.Array:
        values = iter(parameters)
        return self.forward(norm, x, lambda *shape: next(values).astype(x.dtype))


NETS = {
    "CIFAR-size net": Net("pool", 32, _cifar),
    "AlexNet": Net("pool", 227, functools.partial(_model, "AlexNet")),
    "GoogLeNet": Net("pool", 224, functools.partial(_model, "GoogLeNet")),
    "ConvNeXt V2 block": Net("grn", 224, _convnext),
    "Codec with GDN": Net("gdn", 128, _codec, lambda x, y: jnp.mean((y - x) ** 2)),
}


def case(name: str, batch: int) -> cases.Case:
    """With random weights that keep each layer's output about as large as its input."""
    net, rng, parameters = NETS[name], np.random.default_rng(0), {}

    def draw(*shape: int) -> jax.Array:
        width = math.sqrt(24 / math.prod(shape[:-1])) if len(shape) > 1 else 0.2
        parameters[str(len(parameters))] = (rng.random(shape, np.float32) - 0.5) * width
        return jnp.zeros(shape)

    norm = {"pool": baselines.lrn_pool, "grn": baselines.grn, "gdn": baselines.gdn}[net.operator]
    shape = (batch, net.side, net.side, 3)
    jax.eval_shape(lambda: net.forward(norm, jnp.zeros(shape), draw))
    return cases.Case(name, name, shape, True, {}, parameters)


def training_step(
    apply: Function, loss: Function, x: jax.Array, *parameters: jax.Array
) -> tuple[jax.Array, ...]:
    """One step of SGD. Returns the net's output, then the new parameters."""

    def objective(parameters: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        y = apply(x, *parameters)
        return loss(x, y), y

    grads, y = jax.grad(objective, has_aux=True)(parameters)
    return y, *(p - 0.01 * g for p, g in zip(parameters, grads, strict=True))
