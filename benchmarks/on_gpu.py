"""The tables for a GPU, with the most important rows first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial

from benchmarks import cases, contenders, nets
from benchmarks.cases import BOTH, FORWARD, Case
from benchmarks.layers import LAYERS, POOL_LAYERS, Layer, PoolLayer
from benchmarks.measure import Bench
from benchmarks.on_cpu import net_row
from benchmarks.report import OPERATORS, Table, number

# An input this large overflows any GPU's cache, and a call on it outlasts the next one's launch.
_LEAST_BYTES = 2**28
_COLUMNS = {
    "pallas": "`pallas`",
    "lrnjax": "Default",
    "xla": "`xla`",
    "hand-written": "Hand-written",
    "torch.compile": "torch.compile",
    "cuDNN": "cuDNN",
}
_l2 = partial(cases.over_channels, "l2")


def _large(
    make: Callable[..., Case], layer: Layer | PoolLayer, dtype: str, last: bool = True
) -> Case:
    """With the least batch that is a power of two and fills `_LEAST_BYTES`."""
    image = make(layer, 1, last).but(dtype=dtype)
    batch = 2 ** math.ceil(math.log2(_LEAST_BYTES / image.bytes))
    return image.but(shape=(batch, *image.shape[1:]))


def arrays_moved(case: Case, passes: str) -> float:
    """The inputs and outputs of each of lrnjax's passes, in arrays of the size of `x`."""
    _, g, *_ = contenders.arguments(case)
    y = g.size / math.prod(case.shape)
    if passes == FORWARD:
        return 1 + y
    residuals = contenders.kept_bytes(case, "lrnjax") / case.bytes - 1  # x is kept too
    x_again = 0 if case.kwargs.get("pool_first") else 1  # the pooled maxima serve in its place
    return (1 + y + residuals) + (x_again + residuals + y + 1)


def _shares(bench: Bench, chosen: Iterable[Case]) -> Table:
    """Every contender in a row is credited with the same bytes, so a larger share is faster."""
    yield ["", "Passes", "Arrays", "Copy, GB/s", "Default, ms", *_COLUMNS.values()]
    for case in chosen:
        recomputing = "cache_scale" in case.kwargs  # which only lrnjax's backward pass can do
        names = [n for n in _COLUMNS if n in contenders.OURS or not recomputing]
        words = [OPERATORS[case.operator], case.name, f"batch {case.shape[0]}", case.dtype]
        words += ["channels first"] * (not case.last) + ["recomputing"] * recomputing
        for passes in [BOTH] if recomputing else [BOTH, FORWARD]:
            found = bench.compare(case, ["copy", *names], passes)
            copy, arrays = found["copy"], arrays_moved(case, passes)
            shares = {n: (arrays / found[n].best) / (2 / copy.best) for n in names}
            yield [
                ", ".join(words),
                passes,
                number(arrays),
                number(2 * copy.case.bytes / copy.best / 1e9),
                number(found["lrnjax"].best * 1e3),
                *(f"{shares[n]:.0%}" if shares.get(n, 0) > 0 else "" for n in _COLUMNS),
            ]


FIRST_LAYER = [
    _large(cases.lrn_pool, POOL_LAYERS[0], "float32"),
    _large(cases.lrn, LAYERS[0], "float32"),
    _large(_l2, LAYERS[0], "float32"),
    _large(cases.lrn_pool, POOL_LAYERS[0], "bfloat16"),
    _large(cases.lrn, LAYERS[0], "bfloat16"),
    _large(cases.lrn, LAYERS[0], "float32", last=False),
    _large(_l2, LAYERS[0], "float32", last=False),
]
MORE_LAYERS = [
    _large(cases.lrn_pool, POOL_LAYERS[4], "float32"),
    _large(cases.lrn_pool, POOL_LAYERS[5], "bfloat16"),
    _large(cases.lrn_pool, POOL_LAYERS[1], "float16"),  # cuDNN's LRN has no bfloat16
    _large(cases.lrn, LAYERS[0], "float32").with_kwargs(cache_scale=False),
    _large(cases.lrn, LAYERS[1], "float16", last=False),
    _large(cases.lrn, LAYERS[5], "float32"),
    _large(_l2, Layer("SSD", 512, 38, 38), "bfloat16"),
]


def layers(bench: Bench) -> Table:
    """AlexNet's first layer, as a share of a copy's bandwidth"""
    return _shares(bench, FIRST_LAYER)


def more_layers(bench: Bench) -> Table:
    """Other layers, as a share of a copy's bandwidth"""
    return _shares(bench, MORE_LAYERS)


NETS = [("AlexNet", 256), ("GoogLeNet", 128)]


def whole_nets(bench: Bench) -> Table:
    """Whole nets in bfloat16"""
    yield ["", "Default, ms", "Times as fast as hand-written", "As `xla`"]
    for name, batch in NETS:
        case = nets.case(name, batch).but(dtype="bfloat16")
        for passes in (BOTH, FORWARD):
            yield net_row(bench, case, passes, ["hand-written", "xla"])


TABLES = {"layers": layers, "nets": whole_nets, "more": more_layers}
