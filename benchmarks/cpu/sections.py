"""The CPU command's sections, the most important first.

Each takes a batch size and yields groups of cases. A group is timed side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks import cases
from benchmarks.cases import BOTH, FORWARD, RECOMPUTING, Case
from benchmarks.layers import GRN_LAYERS, LAYERS, POOL_LAYERS, Layer

Groups = Iterator[list[Case]]

LAYOUTS = (True, False)
_ALEXNET = LAYERS[0]
_IN_JAX = ("lrnjax", "xla", "hand-written")


def blocks(batch: int) -> Groups:
    """Bias, ReLU, LRN and max-pool in the real nets."""
    contenders = ("copy", *_IN_JAX, "separate", "OpenVINO", "PyTorch", "torch.compile")
    for block in POOL_LAYERS:
        yield [cases.lrn_pool(block, batch, last).but(contenders=contenders) for last in LAYOUTS]


def layers(batch: int) -> Groups:
    """LRN alone in the real nets."""
    peers = ("OpenVINO", "onnxruntime", "TensorFlow", "PyTorch", "torch.compile")
    contenders = ("copy", *_IN_JAX, "recycled", "conv", *peers)
    for layer in LAYERS:
        variant = "within-channel" if layer.within else ""
        fields = {"contenders": contenders, "passes": (FORWARD, BOTH, RECOMPUTING)}
        yield [cases.lrn(layer, batch, last).but(**fields, variant=variant) for last in LAYOUTS]


def variants(batch: int) -> Groups:
    """The real blocks that pool last, changed in one way."""
    for block in (block for block in POOL_LAYERS if not block.pool_first):
        case = cases.lrn_pool(block, batch, True).but(contenders=("lrnjax",))
        yield [
            case,
            case.but(dtype="bfloat16", variant="bfloat16"),
            case.with_kwargs(window_shape=(2, 2)).but(variant="2×2 pooling"),
            case.with_kwargs(pool_first=True).but(variant="pooling first"),
        ]


def learning(batch: int) -> Groups:
    """Learned constants and weights on AlexNet's first layer, beside fixed LRN."""
    for last in LAYOUTS:
        fixed = cases.lrn(_ALEXNET, batch, last).but(contenders=("lrnjax",), variant="fixed")
        general = fixed.with_kwargs(beta=0.6).but(variant="fixed, beta 0.6")
        learned = [
            cases.learned_constants(general),
            *(cases.learned_weights(_ALEXNET, batch, last, within=v) for v in (False, True)),
        ]
        group = [fixed, general, *(case.but(contenders=_IN_JAX) for case in learned)]
        yield [case.but(passes=(BOTH,)) for case in group]


def _beside_formula(operator: str, layer: Layer, batch: int, contenders: tuple[str, ...]) -> Groups:
    for last in LAYOUTS:
        case = cases.over_channels(operator, layer, batch, last)
        yield [case.but(contenders=("copy", *contenders))]


def grn(batch: int) -> Groups:
    """`global_response_norm` in ConvNeXt V2-T, at half the batch."""
    for layer in GRN_LAYERS:
        yield from _beside_formula("grn", layer, max(batch // 2, 1), _IN_JAX)


def gdn(batch: int) -> Groups:
    """`generalized_divisive_norm` with 192 channels, at a quarter of the batch."""
    layer = Layer("GDN", 192, 64, 64)
    yield from _beside_formula("gdn", layer, max(batch // 4, 1), ("lrnjax", "hand-written"))


def l2(batch: int) -> Groups:
    """`l2_normalize` over channels."""
    yield from _beside_formula("l2", _ALEXNET, batch, _IN_JAX)


def power(batch: int) -> Groups:
    """Fixed LRN at beta 0.6 on 16×45×45×120. Its speed can depend on where the buffers lie."""
    fields = {"contenders": ("copy", "lrnjax", "recycled"), "passes": (RECOMPUTING,)}
    for run in range(1, 4):
        for last in LAYOUTS:
            case = cases.lrn(Layer("beta 0.6,", 120, 45, 45), 16, last).with_kwargs(beta=0.6)
            yield [case.but(**fields, variant=f"run {run}")]


def cifar(batch: int) -> Groups:
    """Two 5×5 convolutions of 64 channels, each with a block, and a dense layer."""
    yield [cases.net("CIFAR net", 4 * batch).but(contenders=("lrnjax", "separate", "hand-written"))]


def alexnet(batch: int) -> Groups:
    """The whole of AlexNet, where the convolutions take most of the time."""
    case = cases.net("AlexNet", max(batch // 2, 1))
    yield [case.but(contenders=("lrnjax", "separate", "hand-written"))]


def corners(batch: int) -> Groups:
    """LRN with other dtypes, powers, windows and shapes."""
    fields = {"contenders": ("copy", "lrnjax", "xla"), "passes": (BOTH,)}
    for last in LAYOUTS:
        case = cases.lrn(_ALEXNET, batch, last).but(**fields)
        for dtype in ("bfloat16", "float16"):
            yield [case.but(dtype=dtype)]
        for name, value in [("beta", 0.5), ("beta", 1.0), ("size", 4), ("size", 11)]:
            yield [case.with_kwargs(**{name: value}).but(variant=f"{name} {value}")]
    yield [cases.lrn(Layer("image", 3, 224, 224), 2 * batch, True).but(**fields)]
    yield [cases.lrn(Layer("small maps", 256, 3, 3), 128 * batch, False).but(**fields)]


def scaling(batch: int) -> Groups:
    """LRN on ten times the data."""
    fields = {"contenders": ("lrnjax",), "passes": (BOTH,)}
    for last in LAYOUTS:
        yield [cases.lrn(_ALEXNET, n * batch, last).but(**fields) for n in (1, 10)]


def windows(batch: int) -> Groups:
    """LRN with wider windows, on 512 pixels."""
    fields = {"contenders": ("lrnjax", "xla"), "passes": (BOTH,)}
    for last in LAYOUTS:
        yield [
            cases.lrn(Layer("wide", 2048, 4, 8, n), 16, last).but(**fields, variant=f"size {n}")
            for n in (5, 65, 1025)
        ]


def overhead(batch: int) -> Groups:
    """One call on 128 elements. An eager call checks its arguments, but traces nothing again."""
    case = cases.lrn(Layer("tiny", 8, 4, 4), 1, True)
    yield [case.but(contenders=("copy", "lrnjax", "eager"), passes=(FORWARD,))]


class Section(NamedTuple):
    groups: Callable[[int], Groups]
    every_batch: bool = False  # or only the first of --batches
    rounds: int = 5
    slow_rounds: int = 2


SECTIONS = {
    "blocks": Section(blocks, every_batch=True),
    "layers": Section(layers, every_batch=True),
    "variants": Section(variants),
    "learning": Section(learning),
    "grn": Section(grn),
    "gdn": Section(gdn, rounds=7, slow_rounds=7),
    "l2": Section(l2),
    "power": Section(power),
    "cifar": Section(cifar, rounds=7, slow_rounds=7),
    "alexnet": Section(alexnet, rounds=7, slow_rounds=7),
    "corners": Section(corners),
    "scaling": Section(scaling),
    "windows": Section(windows),
    "overhead": Section(overhead, rounds=15),
}


def too_slow(section: str, case: Case, contender: str, *, first_batch: bool) -> bool:
    """What only `--thorough` runs. It would take most of the time, and add little."""
    if section not in ("blocks", "layers"):
        return False
    if not first_batch:
        return not case.last or contender not in ("copy", "lrnjax", "separate", "OpenVINO")
    if contender == "recycled":  # glibc can reuse a smaller buffer
        return case.bytes <= 2**25
    if contender == "torch.compile":
        return case.name != _ALEXNET.name
    slow = ["conv", "onnxruntime", "PyTorch"]
    if section == "blocks":  # there `xla` is what lrnjax runs with channels first
        slow += [] if case.last else ["xla", "hand-written"]
    return contender in slow and not case.name.startswith("AlexNet")
