"""Two whole nets in plain JAX. In each, the first two convolutions are followed by a block."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import cases
from benchmarks.layers import POOL_LAYERS

_BLOCK = cases.lrn_pool(POOL_LAYERS[0], 1, True).kwargs


class Net(NamedTuple):
    convolutions: Sequence[tuple[int, int, int, int]]
    dense: Sequence[tuple[int, int]]
    first_stride: int
    first_padding: str

    def parameters(self, rng: np.random.Generator) -> list[np.ndarray]:
        """A kernel and a bias for each layer."""
        return [
            v
            for shape in (*self.convolutions, *self.dense)
            for v in (
                (rng.random(shape, np.float32) - 0.5) * math.sqrt(24 / math.prod(shape[:-1])),
                np.zeros(shape[-1], np.float32),
            )
        ]

    def logits(
        self, block: Callable[..., jax.Array], x: jax.Array, *parameters: jax.Array
    ) -> jax.Array:
        values = [v.astype(x.dtype) for v in parameters]
        layers, count = list(zip(values[::2], values[1::2], strict=True)), len(self.convolutions)
        for i, (w, b) in enumerate(layers[:count]):
            stride, padding = (1, "SAME") if i else (self.first_stride, self.first_padding)
            names = ("NHWC", "HWIO", "NHWC")
            x = lax.conv_general_dilated(x, w, (stride, stride), padding, dimension_numbers=names)
            x = block(x, b, **_BLOCK) if i < 2 else jax.nn.relu(x + b[None, None, None])
        if count > 2:
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "VALID")
        x = x.reshape(len(x), -1)
        for w, b in layers[count:-1]:
            x = jax.nn.relu(x @ w + b[None])
        return x @ layers[-1][0] + layers[-1][1][None]


def training_step(
    logits: Callable[..., jax.Array], x: jax.Array, *parameters: jax.Array
) -> tuple[jax.Array, ...]:
    """One step of SGD on the cross-entropy. Returns the logits, then the new parameters."""

    def loss(parameters: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        y = logits(x, *parameters)
        labels = jax.nn.one_hot(jnp.arange(len(y)) % 10, y.shape[1])
        return -(labels * jax.nn.log_softmax(y.astype(jnp.float32))).sum(1).mean(), y

    grads, y = jax.grad(loss, has_aux=True)(parameters)
    return y, *(p - 0.01 * g for p, g in zip(parameters, grads, strict=True))


NETS = {
    "AlexNet": Net(  # in one tower
        [(11, 11, 3, 96), (5, 5, 96, 256), (3, 3, 256, 384), (3, 3, 384, 384), (3, 3, 384, 256)],
        [(9216, 4096), (4096, 4096), (4096, 1000)],
        4,
        "VALID",
    ),
    "CIFAR net": Net([(5, 5, 3, 64), (5, 5, 64, 64)], [(7 * 7 * 64, 10)], 1, "SAME"),
}
