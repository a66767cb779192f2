"""The rows of a net's table. Each runs one or more of Caffe's layers, with the channels last."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from lrnjax._ops.lrn.api import local_response_norm
from lrnjax._ops.pool.api import local_response_norm_pool

Outputs = Iterator[tuple[str, jax.Array]]

# All three nets have these constants, and these two functions are their only calls of lrnjax.
LRN: dict[str, Any] = {"size": 5, "alpha": 1e-4, "beta": 0.75, "k": 1.0}


def norm(x: jax.Array) -> jax.Array:
    return local_response_norm(x, **LRN)


def fused_norm_pool(x: jax.Array, bias: jax.Array, pool_first: bool) -> jax.Array:
    """The bias and a ReLU, then `norm` and `max_pool` in either order."""
    return local_response_norm_pool(
        x, bias=bias, relu=True, ceil_mode=True, pool_first=pool_first, **LRN
    )


def max_pool(x: jax.Array) -> jax.Array:
    """3×3 with a stride of 2. Caffe keeps a last, partial window, which the padding gives."""
    return nnx.max_pool(x, (3, 3), (2, 2), [(0, 1), (0, 1)])


def add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    return x + lax.broadcast_to_rank(bias, x.ndim)


def initial_weights(
    shape: tuple[int, ...], std: float | None, bias: float, rngs: nnx.Rngs
) -> tuple[nnx.Param[jax.Array], nnx.Param[jax.Array]]:
    """A uniform random kernel, and a constant bias. With no `std` it is Caffe's "xavier"."""
    limit = math.sqrt(3) * (std or math.prod(shape[:-1]) ** -0.5)
    size = math.prod(shape)
    # Each new shape would compile the generator again, for half a second, and GoogLeNet has 50.
    values = jax.random.uniform(rngs.params(), (max(size, 2**20),), jnp.float32, -limit, limit)
    kernel = lax.slice(values, (0,), (size,)).reshape(shape)
    return nnx.Param(kernel), nnx.Param(jax.device_put(np.full(shape[-1], bias, np.float32)))


class Block(nnx.Module):
    names: tuple[str, ...]  # Caffe's, in the order of its layers

    def __call__(self, x: jax.Array, wanted: Collection[str]) -> Outputs:
        """Yields the name and output of each `wanted` layer at least, and last its own output.

        A layer runs only when its output is asked for, so a caller can stop inside a block.
        """
        raise NotImplementedError


class Conv(Block):
    """A convolution and its ReLU. The default padding keeps the size at a stride of 1."""

    def __init__(
        self,
        name: str,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        padding: int | None = None,
        groups: int = 1,
        std: float | None = None,
        bias: float = 0.0,
        rngs: nnx.Rngs,
    ):
        self.names = (name,)
        self.stride, self.groups = stride, groups
        self.padding = size // 2 if padding is None else padding
        shape = (size, size, inputs // groups, outputs)
        self.kernel, self.bias = initial_weights(shape, std, bias, rngs)

    def convolve(self, x: jax.Array) -> jax.Array:
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=(self.stride, self.stride),
            padding=[(self.padding, self.padding)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        if self.groups == 1:
            return convolve(x, self.kernel[...])
        # On a CPU, a convolution for each group is several times as fast as `feature_group_count`.
        inputs, kernels = (jnp.split(a, self.groups, axis=-1) for a in (x, self.kernel[...]))
        return jnp.concatenate(list(map(convolve, inputs, kernels)), axis=-1)

    def activate(self, x: jax.Array) -> jax.Array:
        return jax.nn.relu(add_bias(self.convolve(x), self.bias[...]))

    def __call__(self, x: jax.Array, wanted: Collection[str]) -> Outputs:
        yield self.names[0], self.activate(x)


class ConvNormPool(Conv):
    """A convolution and its ReLU, then LRN and a max-pool. `names` has all three, in order."""

    def __init__(
        self, names: tuple[str, str, str], *args: Any, pool_first: bool = False, **kwargs: Any
    ):
        super().__init__(names[0], *args, **kwargs)
        self.names, self.pool_first = names, pool_first

    def __call__(self, x: jax.Array, wanted: Collection[str]) -> Outputs:
        *inner, last = self.names
        if not any(name in wanted for name in inner):
            yield last, fused_norm_pool(self.convolve(x), self.bias[...], self.pool_first)
            return
        after = (max_pool, norm) if self.pool_first else (norm, max_pool)
        for name, layer in zip(self.names, (self.activate, *after), strict=True):
            x = layer(x)
            yield name, x


class MaxPool(Block):
    def __init__(self, name: str):
        self.names = (name,)

    def __call__(self, x: jax.Array, wanted: Collection[str]) -> Outputs:
        yield self.names[0], max_pool(x)


class Dense(Block):
    """Dropout, a fully connected layer, and a ReLU unless it is the classifier."""

    def __init__(
        self,
        name: str,
        inputs: int,
        outputs: int,
        *,
        dropout: float = 0.0,
        relu: bool = True,
        std: float | None = None,
        bias: float = 0.0,
        rngs: nnx.Rngs,
    ):
        self.names, self.relu = (name,), relu
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.kernel, self.bias = initial_weights((inputs, outputs), std, bias, rngs)

    def __call__(self, x: jax.Array, wanted: Collection[str]) -> Outputs:
        # Caffe flattens a map with its channels first.
        x = jnp.moveaxis(x, -1, 1).reshape(x.shape[0], math.prod(x.shape[1:]))
        x = add_bias(self.dropout(x) @ self.kernel[...], self.bias[...])
        yield self.names[0], jax.nn.relu(x) if self.relu else x
