"""Seeded random calls of every function, to find those where `implementation=None` is slow.

Call `i` depends only on the seed and on `i`, so a longer sweep starts with a shorter one's calls.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks import cases, contenders
from benchmarks.cases import BOTH, FORWARD, Case
from benchmarks.contenders import OPERATORS
from benchmarks.measure import Bench
from benchmarks.report import Table, mean_and_range, number

_SLOW = 1.25  # times as long as the fastest other form

_CHANNELS = (1, 3, 8, 16, 24, 32, 48, 64, 96, 100, 128, 192, 256, 384, 512)
_SIDES = {
    1: (50, 128, 197, 1000, 4096),
    2: (7, 13, 14, 27, 28, 32, 55, 64, 112, 224),
    3: (8, 16, 27),
}
_PADDINGS = ("zeros", "zeros", "zeros", "reflect", "wrap", "edge", "symmetric")
_LARGEST_IMAGE = 2**19  # elements: the oracle computes two images
_MOST_WORK = 2**27  # elements times the work for each, so that the slowest form takes under 1 s


class _Image(NamedTuple):
    """One example of a batch."""

    channels: int
    sides: tuple[int, ...]
    last: bool

    @property
    def size(self) -> int:
        return self.channels * math.prod(self.sides)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.sides, self.channels) if self.last else (self.channels, *self.sides)

    @property
    def axis(self) -> int:
        return len(self.sides) + 1 if self.last else 1

    @property
    def space(self) -> tuple[int, ...]:
        return tuple(a for a in range(1, len(self.sides) + 2) if a != self.axis)


class _Call(NamedTuple):
    image: _Image
    kwargs: dict[str, Any]
    learned: Sequence[str] = ()
    work: int = 1  # roughly, the operations for each element


def _image(rng: random.Random, ranks: Sequence[int], channels: Sequence[int]) -> _Image:
    """`ranks` are the numbers of spatial axes to choose from."""
    rank, last = rng.choice(ranks), rng.random() < 0.6
    while True:
        sides = (rng.choice(_SIDES[rank]),) * rank if rank else ()
        image = _Image(rng.choice(channels), sides, last or not rank)
        if image.size <= _LARGEST_IMAGE:
            return image


def _constants(rng: random.Random) -> dict[str, float]:
    return {"alpha": 1.0, "beta": rng.choice((0.75, 0.75, 0.5, 1.0, 0.6)), "k": 2.0}


def _lrn(rng: random.Random) -> _Call:
    within = rng.random() < 0.35
    image = _image(rng, (1, 2, 2, 2, 3) if within else (0, 1, 2, 2, 2, 3), _CHANNELS[1:])
    axis = image.space if within else image.axis
    sizes = (3, 5, 7, 9) if within else (2, 3, 5, 5, 7, 9, 11, 17, 33, 65)
    size = rng.choice(sizes[:2] if within and len(image.sides) == 3 else sizes)
    learned = ("alpha", "beta", "k") if rng.random() < 0.2 else ()
    return _Call(
        image, {"size": size, **_constants(rng), "axis": axis}, learned, size ** np.size(axis)
    )


def _pool(rng: random.Random) -> _Call:
    image = _image(rng, (1, 2, 2, 2, 2, 2, 3), _CHANNELS)
    rank, padding = len(image.sides), rng.choice(("VALID", "VALID", "SAME"))
    geometries = [(3, 2), (3, 2), (2, 2), (3, 1), (3, 3), (4, 4), (5, 3), (5, 1), (7, 2)]
    window, stride = rng.choice(geometries[:3] if rank == 3 else geometries)
    kwargs = {
        "size": rng.choice((3, 4, 5, 5, 9)),
        "relu": rng.random() < 0.7,
        "window_shape": (window,) * rank,
        "strides": (stride,) * rank,
        "padding": padding,
        "ceil_mode": padding == "VALID" and rng.random() < 0.3,
        "pool_first": rng.random() < 0.3,
        **_constants(rng),
        "axis": image.axis,
    }
    learned = ["alpha", "beta", "k"] if rng.random() < 0.2 else []
    if rng.random() < 0.6:
        kwargs |= cases.pool_bias(image.channels)
        learned.append("bias")
    return _Call(image, kwargs, learned, 8 * math.ceil(window / stride) ** rank)


def _divisive(rng: random.Random) -> _Call:
    match rng.choice(("channels", "channels", "space", "space", "both")):
        case "channels":
            image = _image(rng, (0, 1, 2, 2, 2), _CHANNELS[3:])
            size = rng.choice([n for n in (3, 5, 9, 15, 31, 65, 161) if n < 2 * image.channels])
            window, axis = (size,), image.axis
        case "space":
            image = _image(rng, (1, 2, 2, 2), _CHANNELS)
            size = rng.choice((3, 5, 7) if len(image.sides) == 2 else (5, 15, 31))
            window, axis = (size,) * len(image.sides), image.space
        case _:
            image = _image(rng, (2,), (4, 8, 16, 32))
            side = rng.choice((3, 5))
            window, axis = (side, side, rng.choice((3, 5, 7))), (*image.space, image.axis)
    kwargs = {
        "weights": cases.weights(window),
        "beta": rng.choice((0.5, 0.5, 1.0, 0.75)),
        "axis": axis,
        "padding": rng.choice(_PADDINGS),
    }
    learned = ["weights"] if rng.random() < 0.5 else []
    return _Call(image, kwargs, learned, 2 * math.prod(window))


def _l2(rng: random.Random) -> _Call:
    image = _image(rng, (0, 0, 1, 2, 2, 2), (*_CHANNELS[1:], 768, 2048))
    axes = [image.axis] * 4
    if image.sides:
        axes += [image.space, tuple(range(1, len(image.shape) + 1))]
    return _Call(image, {"axis": rng.choice(axes)})


def _grn(rng: random.Random) -> _Call:
    image = _image(rng, (1, 2, 2, 2, 3), (*_CHANNELS[1:], 768, 1536))
    parameters = cases.grn_parameters(image.channels)
    kwargs = parameters | {"axis": image.axis, "spatial_axes": image.space}
    return _Call(image, kwargs, list(parameters))


def _gdn(rng: random.Random) -> _Call:
    kind = rng.choice(("pointwise", "pointwise", "full", "depthwise"))
    if kind == "pointwise":
        image, window = _image(rng, (0, 1, 2, 2, 2), _CHANNELS[1:-2]), ()
    else:
        image = _image(rng, (1, 2, 2, 2), _CHANNELS[:8])
        window = (rng.choice((3, 3, 5)),) * len(image.sides)
    parameters = cases.gdn_parameters(image.channels, window, depthwise=kind == "depthwise")
    kwargs = parameters | {"inverse": rng.random() < 0.3, "axis": image.axis}
    kwargs |= rng.choice([{}, {}, {"alpha": 1.0, "epsilon": 1.0}, {"alpha": 1.5, "epsilon": 0.7}])
    if window:
        kwargs["padding"] = rng.choice(_PADDINGS)
    work = math.prod(window) * (8 if kind == "depthwise" else 2 + image.channels // 8)
    return _Call(image, kwargs, list(parameters), work)


def _lcn(rng: random.Random) -> _Call:
    image = _image(rng, (1, 2, 2, 2, 2), (1, 1, 3, 3, 16, 32, 64))
    size = rng.choice((3, 5, 7, 7, 9, 11))
    kwargs = {
        "size": size,
        "sigma": rng.choice((None, round(size / 4, 2))),
        "axis": image.space,
        "channel_axis": rng.choice((None, None, image.axis)),
        "variance": rng.choice(("window", "window", "residual")),
        "k": 1.0,
        "padding": rng.choice(("ignore", "ignore", "zeros", "edge", "reflect")),
    }
    return _Call(image, kwargs, work=8 * size)


_DRAW = {
    "lrn": _lrn,
    "pool": _pool,
    "divisive": _divisive,
    "l2": _l2,
    "grn": _grn,
    "gdn": _gdn,
    "lcn": _lcn,
}


def _text(operator: str, shape: tuple[int, ...], kwargs: dict[str, Any]) -> str:
    """The call as in Python, with the shape of each array in place of it."""
    shown = {k: list(v.shape) if isinstance(v, np.ndarray) else v for k, v in kwargs.items()}
    arguments = ", ".join(f"{name}={value!r}" for name, value in shown.items())
    return f"`{OPERATORS[operator]}({list(shape)}, {arguments})`"


def case(index: int, seed: int) -> tuple[Case, str]:
    """A call, and its passes."""
    rng = random.Random(f"{seed} {index}")
    operator = list(OPERATORS)[index % len(OPERATORS)]
    image, kwargs, learned, work = _DRAW[operator](rng)
    elements = min(2 ** rng.uniform(18, 22.5), _MOST_WORK / work)
    shape = (max(round(elements / image.size), 1), *image.shape)
    passes = rng.choice((FORWARD, BOTH, BOTH))
    # Scalars stay float32, which would widen a 16-bit formula by hand.
    dtypes = ["float32"] * 4 + ([] if "k" in learned else ["bfloat16", "bfloat16", "float16"])
    dtype = rng.choice(dtypes)
    # Summed in 16 bits, a parameter's gradient can be wrong in its first digit.
    widen = passes == BOTH and bool(learned)
    name = _text(operator, shape, kwargs)
    fixed = Case(operator, name, shape, image.last, kwargs, dtype=dtype, by_hand_in_float32=widen)
    return fixed.learning(*learned), passes


def _slowdown(bench: Bench, call: Case, passes: str, **rounds: int) -> tuple[float, str]:
    """How many times as long `None` takes as the fastest other form, and that form."""
    xla = [] if call.operator in ("gdn", "lcn") else ["xla"]  # those have one implementation
    names = ["lrnjax", *xla, *contenders.by_hand(call)]
    ours, *others = bench.compare(call, names, passes, **rounds).values()
    fastest = min(others, key=lambda result: (not result.rounds, result.best))
    return ours.best / fastest.best, fastest.contender


def table(calls: int, seed: int) -> Callable[[Bench], Table]:
    def sweep(bench: Bench) -> Table:
        """The sweep, and its calls that were slow in two timings"""
        yield ["Call", "Traced", "Passes", "Fastest other form", "Times as long, in each timing"]
        drawn = [case(index, seed) for index in range(calls)]
        first = [_slowdown(bench, *call, rounds=3, slow_rounds=1)[0] for call in drawn]
        if gains := [1 / ratio for ratio in first if not math.isnan(ratio)]:
            yield [f"Over {len(gains)} calls, `None` is {mean_and_range(gains)} times as fast"]
        for (call, passes), ratio in zip(drawn, first, strict=True):
            if ratio > _SLOW:
                again, fastest = _slowdown(bench, call, passes, rounds=9, slow_rounds=3)
                if again > _SLOW:
                    both = f"{number(ratio)}, {number(again)}"
                    label = f"{call.name} in {call.dtype}"
                    yield [label, ", ".join(call.parameters), passes, fastest, both]

    return sweep
