"""The tables of docs/performance.md, in its order."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks import cases, contenders, nets
from benchmarks.cases import BOTH, FORWARD, Case
from benchmarks.layers import GRN_LAYERS, LAYERS, POOL_LAYERS, Layer
from benchmarks.measure import Bench
from benchmarks.report import OPERATORS, Table, mean, mean_and_range, number

MESH_DEVICES = 2
_BATCH = 32


def _layouts(make: Callable[..., Case], *args: Any, **kwargs: Any) -> list[Case]:
    """With the channels last, then first."""
    return [make(*args, last, **kwargs) for last in (True, False)]


# AlexNet's first layer, which several tables share.
_LRN = _layouts(cases.lrn, LAYERS[0], _BATCH)
_POOL = _layouts(cases.lrn_pool, POOL_LAYERS[0], _BATCH)


def net_row(bench: Bench, case: Case, passes: str, rivals: Sequence[str]) -> list[str]:
    """The median round's time, and the median of each rival's ratios within a round."""
    found = bench.compare(case, ["lrnjax", *rivals], passes, slow_rounds=5)
    ours = found["lrnjax"].rounds
    columns = [[1e3 * seconds for seconds in ours]]
    columns += [[a / b for a, b in zip(found[n].rounds, ours, strict=False)] for n in rivals]
    work = "inference" if passes == FORWARD else "training"
    cells = [number(statistics.median(column)) if column else "" for column in columns]
    return [f"{case.name}, batch {case.shape[0]}, {work}", *cells]


def whole_nets(bench: Bench) -> Table:
    """Whole nets"""
    rivals = ["hand-written", "separate calls", "no LRN"]
    yield ["", "ms", "Times as fast as hand-written", "As the separate calls", "As no LRN"]
    yield net_row(bench, nets.case("CIFAR-size net", 128), BOTH, rivals)
    for name, batch, in_training in [("AlexNet", 16, rivals[:2]), ("GoogLeNet", 4, rivals[:1])]:
        case = nets.case(name, batch)
        yield net_row(bench, case, BOTH, in_training)
        yield net_row(bench, case, FORWARD, rivals[:1])
    for name in ("ConvNeXt V2 block", "Codec with GDN"):
        yield net_row(bench, nets.case(name, 4), BOTH, rivals[:1])


def layers(bench: Bench) -> Table:
    """The fused LRN-pool, and LRN alone"""
    rivals = {
        "hand-written": "Hand-written",
        "separate calls": "The separate calls",
        "xla": "`xla`",
        "OpenVINO": "OpenVINO",
        "TensorFlow": "TensorFlow (last only)",
        "onnxruntime": "onnxruntime (first only)",
        "PyTorch": "PyTorch",
        "torch.compile": "torch.compile",
    }
    both_layers = {
        "pool": [_POOL, _layouts(cases.lrn_pool, POOL_LAYERS[1], _BATCH)],
        "lrn": [_LRN, _layouts(cases.lrn, LAYERS[1], _BATCH)],
    }

    def gains(same_layout: Sequence[Case], passes: str) -> dict[str, str]:
        names = [n for n in rivals if n != "separate calls" or same_layout[0].operator == "pool"]
        found = [bench.compare(case, ["lrnjax", *names], passes) for case in same_layout]
        return {n: number(mean([v[n].best / v["lrnjax"].best for v in found])) for n in names}

    columns = list(itertools.product(both_layers, (FORWARD, BOTH)))
    yield ["Times as fast as", *(f"{OPERATORS[name]}, {passes}" for name, passes in columns)]
    measured = [
        [gains(same_layout, passes) for same_layout in zip(*both_layers[name], strict=True)]
        for name, passes in columns
    ]
    for name, label in rivals.items():
        yield [label, *(", ".join(v[name] for v in column if v.get(name)) for column in measured)]


def _wide(channels: int, side: int, last: bool, *window: int) -> Case:
    """At the default beta the power is cheap by hand too, so the window decides."""
    layer = Layer("Map", channels, side, side)
    return cases.divisive(layer, 8, last, window).with_kwargs(beta=0.5)


def _gdn(channels: int, last: bool, *window: int, depthwise: bool = False, **kwargs: float) -> Case:
    case = cases.over_channels("gdn", Layer("Map", channels, 32, 32), 8, last).with_kwargs(**kwargs)
    return case.but(parameters=cases.gdn_parameters(channels, window, depthwise=depthwise))


_GDN = _layouts(cases.over_channels, "gdn", Layer("Map", 192, 64, 64), 8)
_IMAGE, _MAP = Layer("Image", 3, 224, 224), Layer("Map", 64, 56, 56)
_OTHERS = {
    "LRN within each channel": [
        cases.lrn(LAYERS[-2], 8, True),
        cases.lrn(LAYERS[-1], _BATCH, False),
    ],
    "Learning LRN's constants, or up to 5×5 weights": [
        cases.learned_constants(_LRN[0].with_kwargs(beta=0.6)),
        cases.learned_weights(LAYERS[0], _BATCH, False, within=False),
        cases.learned_weights(LAYERS[0], _BATCH, True, within=True),
    ],
    "`l2_normalize`": _layouts(cases.over_channels, "l2", LAYERS[0], _BATCH),
    "GRN": [
        cases.over_channels("grn", layer, 16, last)
        for layer, last in zip(GRN_LAYERS, (True, False, False, True), strict=True)
    ],
    "`divisive_norm`, 65 to 161 weights": [
        _wide(96, 27, True, 161),
        _wide(96, 27, False, 65).learning("weights"),
        _wide(384, 13, True, 65).learning("weights"),
        _wide(384, 13, False, 161),
    ],
    "`divisive_norm`, 9×9×31 weights": [
        _wide(16, 32, True, 9, 9, 31).learning("weights"),
        _wide(16, 32, False, 9, 9, 31),
    ],
    "GDN": _GDN,
    "GDN with other exponents or a window": [
        _gdn(128, False, alpha=1.0, epsilon=1.0),
        _gdn(128, True, alpha=1.5, epsilon=0.7).learning("alpha", "epsilon"),
        _gdn(32, False, 3, 3),
        _gdn(32, True, 5, 5, depthwise=True, alpha=1.0, epsilon=1.0),
    ],
    "`local_contrast_norm`": [
        cases.contrast(_IMAGE, 8, True, size=7, sigma=7 / 6, k=1.0, padding="edge"),  # MSCN
        cases.contrast(_MAP, 8, False, size=9, sigma=2.0, channel_axis=1, variance="residual"),
        cases.contrast(_MAP, 8, True, size=7),
    ],
}


def operators(bench: Bench) -> Table:
    """The other operators"""

    def gain(case: Case) -> float:
        ours, *others = bench.compare(case, ["lrnjax", *contenders.by_hand(case)], BOTH).values()
        return min((v.best for v in others if v.rounds), default=float("nan")) / ours.best

    yield ["Forward + backward", "Times as fast as the best form by hand"]
    for label, own in _OTHERS.items():
        yield [label, mean_and_range([gain(case) for case in own])]


def costs(bench: Bench) -> Table:
    """What a change costs"""

    def ratio(changed: tuple[Case, str], usual: tuple[Case, str], passes: str = BOTH) -> str:
        top, bottom = bench.side_by_side([changed, usual], passes, slow_rounds=5)
        return number(top.best / bottom.best)

    def cost(changed: Case, usual: Case) -> str:
        return ratio((changed, "lrnjax"), (usual, "lrnjax"))

    def rival(case: Case, changed: str, usual: str, passes: str = BOTH) -> str:
        return ratio((case, changed), (case, usual), passes)

    def wide(size: int) -> str:
        pairs = (_layouts(cases.lrn, Layer("Map", 2048, 4, 8, n), 16) for n in (size, 5))
        return ", ".join(map(cost, *pairs))

    pool, lrn = _POOL[0], _LRN[0]
    yield ["Forward + backward, unless named", "Compared with", "Times as long"]
    yield ["LRN-pool, channels first", "Channels last", cost(_POOL[1], pool)]
    yield ["LRN, channels first", "Channels last", cost(_LRN[1], lrn)]
    yield ["LRN-pool in bfloat16", "float32", cost(pool.but(dtype="bfloat16"), pool)]
    yield ["LRN-pool, pooling first", "Pooling last", cost(pool.with_kwargs(pool_first=True), pool)]
    for case in (pool, lrn):
        label = f"{OPERATORS[case.operator]} learning its constants"
        yield [label, "Fixed", cost(cases.learned_constants(case), case)]
    for label, within in [("5", False), ("5×5", True)]:
        learned = cases.learned_weights(LAYERS[0], _BATCH, True, within=within)
        yield [f"Learning {label} weights", "Fixed LRN", cost(learned, lrn)]
    yield ["LRN, beta 0.6", "Beta 0.75", cost(lrn.with_kwargs(beta=0.6), lrn)]
    for size in (65, 1025):
        yield [f"LRN of size {size:,}: last, first", "Size 5", wide(size)]
    yield ["LRN, forward", "A donated buffer", rival(lrn, "lrnjax", "donated", FORWARD)]
    yield ["LRN, forward, donated", "A copy", rival(lrn, "donated", "copy", FORWARD)]
    step = nets.case("CIFAR-size net", 128)
    label = "CIFAR-size step, bias in the convolution"
    yield [label, "In the layer", rival(step, "bias outside", "lrnjax")]
    label = "CIFAR-size step, automatic mesh of two"
    yield [label, "`shard_map`", rival(step.but(devices=MESH_DEVICES), "lrnjax", "shard_map")]


def _temporaries(case: Case, contender: str) -> int:
    program = contenders.program(case, contender, BOTH)
    jitted = jax.jit(program, in_shardings=contenders.shardings(case))
    return jitted.lower(*contenders.arguments(case)).compile().memory_analysis().temp_size_in_bytes


def memory(bench: Bench) -> Table:
    """Memory"""
    yield ["Bytes, by the compiler's count", "Compared with", "Share"]
    pools = [case for layer in POOL_LAYERS for case in _layouts(cases.lrn_pool, layer, _BATCH)]
    most = max(_temporaries(case, "lrnjax") / case.bytes for case in pools)
    yield ["The LRN-pool's temporaries, at most", "Its input", number(most)]
    step = nets.case("CIFAR-size net", 128).but(devices=MESH_DEVICES)
    share = _temporaries(step, "lrnjax") / _temporaries(step, "shard_map")
    yield ["Temporaries under the automatic mesh", "`shard_map`", number(share)]
    ours, theirs = (contenders.kept_bytes(_GDN[0], name) for name in ("lrnjax", "hand-written"))
    yield ["What GDN keeps for the backward pass", "Hand-written", number(ours / theirs)]


TABLES = {
    "nets": whole_nets,
    "layers": layers,
    "operators": operators,
    "costs": costs,
    "memory": memory,
}
