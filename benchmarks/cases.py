"""What is measured: an operator on an input."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.layers import Layer, PoolLayer

# A backward pass is never timed alone. It gives the gradients of x and of every parameter.
FORWARD = "forward"
BOTH = "forward + backward"

# The real nets' activations are in the hundreds, and their squares would overflow float16. Inputs
# of about 1 with alpha this much larger give the same scale, far enough from k to be checked.
_ALPHA_GAIN = 1e4


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    operator: str  # a key of `contenders.OPERATORS` or `nets.NETS`
    name: str
    shape: tuple[int, ...]  # of x, with the batch first
    last: bool  # whether the channels are
    kwargs: dict[str, Any]  # for the public function
    # More of the function's arguments. They are traced, and get gradients.
    parameters: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    dtype: str = "float32"
    devices: int = 1  # more than one split the batch over an automatic mesh
    by_hand_in_float32: bool = False  # and rounded once, as lrnjax computes 16-bit types

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def but(self, **fields: Any) -> Case:
        return dataclasses.replace(self, **fields)

    def with_kwargs(self, **kwargs: Any) -> Case:
        return self.but(kwargs=self.kwargs | kwargs)

    def learning(self, *names: str) -> Case:
        """With these of its `kwargs` as parameters."""
        return self.but(
            kwargs={name: v for name, v in self.kwargs.items() if name not in names},
            parameters=self.parameters | {name: np.asarray(self.kwargs[name]) for name in names},
        )


def lrn(layer: Layer, batch: int, last: bool) -> Case:
    kwargs = layer.kwargs(last) | {"alpha": layer.alpha * _ALPHA_GAIN}
    return Case("lrn", layer.name, layer.shape(batch, last), last, kwargs)


def lrn_pool(pool: PoolLayer, batch: int, last: bool) -> Case:
    kwargs = pool.kwargs(last) | {"alpha": pool.layer.alpha * _ALPHA_GAIN}
    shape = pool.shape(batch, last)
    return Case("pool", pool.name, shape, last, kwargs, pool_bias(pool.layer.channels))


def learned_constants(fixed: Case) -> Case:
    """The LRN or the fused LRN-pool of `fixed`, with alpha, beta and k as parameters."""
    return fixed.learning("alpha", "beta", "k")


def divisive(layer: Layer, batch: int, last: bool, window: tuple[int, ...]) -> Case:
    """`divisive_norm` with fixed weights: across the channels, over space, or over both."""
    space, channel = ((1, 2), 3) if last else ((2, 3), 1)
    axis = {1: channel, 2: space, 3: (*space, channel)}[len(window)]
    kwargs = {"weights": weights(window), "beta": 0.75, "axis": axis}
    return Case("divisive", layer.name, layer.shape(batch, last), last, kwargs)


def learned_weights(layer: Layer, batch: int, last: bool, *, within: bool) -> Case:
    """`divisive_norm` with 5 weights across channels, or 5×5 within each."""
    return divisive(layer, batch, last, (5, 5) if within else (5,)).learning("weights")


def over_channels(operator: str, layer: Layer, batch: int, last: bool) -> Case:
    """An operator that needs only the channel axis: "l2", "grn" or "gdn"."""
    make = {"l2": lambda _: {}, "grn": grn_parameters, "gdn": gdn_parameters}[operator]
    kwargs = {"axis": 3 if last else 1}
    return Case(operator, layer.name, layer.shape(batch, last), last, kwargs, make(layer.channels))


def contrast(layer: Layer, batch: int, last: bool, **kwargs: Any) -> Case:
    kwargs["axis"] = (1, 2) if last else (2, 3)
    return Case("lcn", layer.name, layer.shape(batch, last), last, kwargs)


def _uniform(low: float, high: float, shape: int | tuple[int, ...], seed: int = 1) -> np.ndarray:
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def pool_bias(channels: int) -> dict[str, np.ndarray]:
    return {"bias": _uniform(-0.5, 0.5, channels)}


def weights(window: tuple[int, ...]) -> np.ndarray:
    """Unequal, not separable, and with a sum near 1."""
    return _uniform(0.5, 1.5, window) / math.prod(window)


def grn_parameters(channels: int) -> dict[str, np.ndarray]:
    return {"gamma": _uniform(-2, 2, channels), "beta": _uniform(-2, 2, channels, seed=2)}


def gdn_parameters(
    channels: int, window: tuple[int, ...] = (), *, depthwise: bool = False
) -> dict[str, np.ndarray]:
    inputs = (*window, 1 if depthwise else channels)
    gamma = _uniform(0, 1, (*inputs, channels)) / math.prod(inputs)
    return {"gamma": gamma, "beta": _uniform(0.5, 1.5, channels, seed=2)}
