"""What is measured: an operator on an input, the contenders that run it, and the passes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from benchmarks.layers import Layer, PoolLayer

# A backward pass is never timed alone. It gives the gradients of x and of every parameter.
FORWARD = "forward"
BOTH = "forward + backward"
RECOMPUTING = "forward + backward, recomputing"  # LRN with cache_scale=False

# The real nets' activations are in the hundreds, and their squares would overflow float16. Inputs
# of about 1 with alpha this much larger give the same scale, far enough from k to be checked.
_ALPHA_GAIN = 1e4


@dataclasses.dataclass(frozen=True)
class Case:
    operator: str  # as `operators.function` names it
    name: str
    shape: tuple[int, ...]  # of x, with the batch first
    last: bool  # whether the channels are
    kwargs: dict[str, Any]  # for the public function
    contenders: tuple[str, ...] = ()
    passes: tuple[str, ...] = (FORWARD, BOTH)
    dtype: str = "float32"
    variant: str = ""  # tells apart the cases of one name

    @property
    def layout(self) -> str:
        return "last" if self.last else "first"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype == "float32" else 2)

    def but(self, **fields: Any) -> Case:
        return dataclasses.replace(self, **fields)

    def with_kwargs(self, **kwargs: Any) -> Case:
        return self.but(kwargs=self.kwargs | kwargs)

    def passes_of(self, contender: str) -> Iterator[str]:
        if contender == "copy":
            yield FORWARD
            return
        for name in self.passes:
            if name == RECOMPUTING and contender not in ("lrnjax", "recycled", "pallas"):
                continue
            if name == BOTH and contender == "recycled":  # the cached scale cannot be donated
                continue
            yield name


def lrn(layer: Layer, batch: int, last: bool) -> Case:
    kwargs = layer.kwargs(last) | {"alpha": layer.alpha * _ALPHA_GAIN}
    return Case("lrn", layer.name, layer.shape(batch, last), last, kwargs)


def lrn_pool(block: PoolLayer, batch: int, last: bool) -> Case:
    kwargs = block.kwargs(last) | {"alpha": block.layer.alpha * _ALPHA_GAIN}
    return Case("pool", block.name, block.shape(batch, last), last, kwargs)


def learned_constants(fixed: Case) -> Case:
    """The LRN of `fixed`, with alpha, beta and k as its parameters."""
    return fixed.but(operator="learned constants", variant="learning alpha, beta and k")


def learned_weights(layer: Layer, batch: int, last: bool, *, within: bool) -> Case:
    """`divisive_norm` with 5 weights across channels, or 5×5 within each."""
    axis = layer._replace(within=within).kwargs(last)["axis"]
    variant = "learning 5×5 weights" if within else "learning 5 weights"
    kwargs = {"beta": 0.75, "axis": axis}
    return Case("weights", layer.name, layer.shape(batch, last), last, kwargs, variant=variant)


def over_channels(operator: str, layer: Layer, batch: int, last: bool) -> Case:
    """An operator that needs only the channel axis: "l2", "grn" or "gdn"."""
    return Case(operator, layer.name, layer.shape(batch, last), last, {"axis": 3 if last else 1})


def net(name: str, batch: int) -> Case:
    side = {"AlexNet": 227, "CIFAR net": 32}[name]
    return Case(name, name, (batch, side, side, 3), True, {})
