"""AlexNet, in one tower and plain JAX, to measure what LRN adds to a whole net."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.baselines import Norm

Params = list[tuple[jax.Array, jax.Array]]

IMAGE = (227, 227, 3)
LRN = {"size": 5, "alpha": 1e-4, "beta": 0.75, "k": 1.0, "axis": 3}
_CONVS = [(11, 11, 3, 96), (5, 5, 96, 256), (3, 3, 256, 384), (3, 3, 384, 384), (3, 3, 384, 256)]
_DENSE = [(9216, 4096), (4096, 4096), (4096, 1000)]


def init(key: jax.Array) -> Params:
    shapes = [*_CONVS, *_DENSE]
    return [
        (jax.random.normal(k, shape) * math.sqrt(2 / math.prod(shape[:-1])), jnp.zeros(shape[-1]))
        for k, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]


def apply(params: Params, x: jax.Array, norm: Norm) -> jax.Array:
    """Logits for channels-last images, with `norm` after the first two convolutions."""
    for i, (w, b) in enumerate(params[:5]):
        strides, padding = ((4, 4), "VALID") if i == 0 else ((1, 1), "SAME")
        x = lax.conv_general_dilated(x, w, strides, padding, None, None, ("NHWC", "HWIO", "NHWC"))
        x = jax.nn.relu(x + b[None, None, None])
        x = norm(x) if i < 2 else x
        if i in (0, 1, 4):
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "VALID")
    x = x.reshape(len(x), -1)
    for w, b in params[5:-1]:
        x = jax.nn.relu(x @ w + b[None])
    return x @ params[-1][0] + params[-1][1][None]


def train_step(
    params: Params, x: jax.Array, labels: jax.Array, norm: Norm
) -> tuple[Params, jax.Array]:
    """One step of SGD on the cross-entropy. Returns the new parameters and the loss."""

    def loss(params: Params) -> jax.Array:
        log_p = jax.nn.log_softmax(apply(params, x, norm).astype(jnp.float32))
        return -jnp.take_along_axis(log_p, labels[:, None], axis=1).mean()

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads), value
