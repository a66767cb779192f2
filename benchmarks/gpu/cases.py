"""What is measured, and how a result is checked and timed."""

from __future__ import annotations

import dataclasses
import itertools
import math
import pathlib
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks import checking
from benchmarks.layers import LAYERS, Layer

ROOT = pathlib.Path(__file__).resolve().parents[2]

# The contenders, in the order they are timed, and how many processes share each one's compiling.
PROCESSES = {
    "copy": 1,
    "pallas": 4,
    "xla": 2,
    "jax": 1,
    "cudnn": 1,
    "training": 2,
    "sweep": 2,
    "torch": 1,
    "torch.compile": 4,
    "conv": 2,
}

# Takes the GPU to itself, and returns milliseconds for each pass, and what else it found.
Measure = Callable[[], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Case:
    layer: Layer
    batch: int
    last: bool
    dtype: str
    variant: Any = None  # the sweep's tile, or the training step's norm

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layer.shape(self.batch, self.last)

    @property
    def kwargs(self) -> dict[str, Any]:
        layer = self.layer
        return {"size": layer.size, "alpha": layer.alpha, "beta": 0.75, "k": layer.k}

    @property
    def axis(self) -> int:
        return 3 if self.last else 1

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype == "float32" else 2)

    @property
    def copies(self) -> int:
        """Each call works through this many arrays, so that L2 does not hold the next one."""
        return min(-(-(2**28) // self.bytes), self.batch)

    def label(self) -> dict[str, Any]:
        name = f"{self.layer.channels}x{self.layer.height}x{self.layer.width}"
        layout = "last" if self.last else "first"
        case = f"{name} {layout} {self.dtype}"
        return {"case": case, "variant": self.variant, "bytes": self.bytes}


def cases(name: str, quick: bool) -> list[Case]:
    layers = [layer for layer in LAYERS if not layer.within]
    batch, dtypes, layouts = 256, ["float32", "bfloat16"], [True, False]
    variants: list[Any] = [None]
    if name == "sweep":
        layers = layers[:2]
        variants = [(8, 256), (8, 512), (16, 128), (16, 256), (16, 512), (32, 128), (32, 256)]
    elif name == "training":
        layers, layouts, variants = layers[:1], [True], ["pallas", "xla", "jax"]
    if quick:
        layers = [Layer("tiny", 8, 3, 3, 2, 1e-4, 1.0, False)]
        batch, dtypes = 2, dtypes[:1]
        variants = {"sweep": variants[:1], "training": ["xla"]}.get(name, variants)
    combinations = itertools.product(layers, layouts, dtypes, variants)
    return [Case(layer, batch, last, dtype, v) for layer, last, dtype, v in combinations]


def check(
    case: Case, x: Any, g: Any, results: dict[str, list[Any]], *, before: int | None
) -> float:
    """The largest error of each `y` and `dx` against float64, over the largest value."""
    y, _, dx = checking.oracle.lrn_all(x, g, **case.kwargs, axis=case.axis, before=before)
    expected = [y] * len(results["y"]) + [dx] * len(results["dx"])
    return checking.error(results["y"] + results["dx"], expected, case.dtype)


def milliseconds(seconds_for: Callable[[int], float], copies: int) -> float:
    """The median time for one array, where `seconds_for(n)` times `n` calls queued together."""
    seconds_for(1)  # loads the code, and grows the memory pool
    calls = min(max(int(0.005 / seconds_for(1)), 1), 10)
    return statistics.median(seconds_for(calls) for _ in range(5)) / calls / copies * 1e3
