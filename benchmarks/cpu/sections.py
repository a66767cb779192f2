"""The CPU command's sections, the most important first.

Each takes a batch size and yields groups of cases. A group is timed side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks import cases
from benchmarks.cases import BOTH, FORWARD, RECOMPUTING, Case
from benchmarks.layers import GRN_LAYERS, LAYERS, POOL_LAYERS, Layer, PoolLayer

Groups = Iterator[list[Case]]

LAYOUTS = (True, False)
MESH_DEVICES = 2
_ALEXNET = LAYERS[0]
_IN_JAX = ("lrnjax", "xla", "hand-written")


def pool(batch: int) -> Groups:
    """The fused LRN-pool, with a bias and a ReLU, in the real nets."""
    contenders = ("copy", *_IN_JAX, "separate", "OpenVINO", "PyTorch", "torch.compile")
    for layer in POOL_LAYERS:
        yield [cases.lrn_pool(layer, batch, last).but(contenders=contenders) for last in LAYOUTS]


def layers(batch: int) -> Groups:
    """LRN alone in the real nets."""
    peers = ("OpenVINO", "onnxruntime", "TensorFlow", "PyTorch", "torch.compile")
    contenders = ("copy", *_IN_JAX, "recycled", "conv", *peers)
    for layer in LAYERS:
        variant = "within-channel" if layer.within else ""
        fields = {"contenders": contenders, "passes": (FORWARD, BOTH, RECOMPUTING)}
        yield [cases.lrn(layer, batch, last).but(**fields, variant=variant) for last in LAYOUTS]


def variants(batch: int) -> Groups:
    """The real nets' fused LRN-pools that pool last, changed in one way."""
    for layer in (layer for layer in POOL_LAYERS if not layer.pool_first):
        case = cases.lrn_pool(layer, batch, True).but(contenders=("lrnjax",))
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


def pool_learning(batch: int) -> Groups:
    """The fused LRN-pool learning its three constants, beside the fixed one at that beta."""
    for layer in (POOL_LAYERS[0], POOL_LAYERS[3]):
        for last in LAYOUTS:
            for beta in (0.75, 0.6):
                fixed = cases.lrn_pool(layer, batch, last).with_kwargs(beta=beta)
                fixed = fixed.but(name=f"{fixed.name}, beta {beta}", variant="fixed")
                fixed = fixed.but(contenders=("lrnjax",), passes=(BOTH,))
                yield [fixed, cases.learned_constants(fixed)]


def layouts(batch: int) -> Groups:
    """Channels first beside channels last, on real layers too large for the cache."""
    for layer in (POOL_LAYERS[0], POOL_LAYERS[5], POOL_LAYERS[6]):
        fields = {"contenders": ("lrnjax",), "variant": "LRN-pool"}
        yield [cases.lrn_pool(layer, batch, last).but(**fields) for last in LAYOUTS]
        fields |= {"variant": "LRN"}
        yield [cases.lrn(layer.layer, batch, last).but(**fields) for last in LAYOUTS]


def weights(batch: int) -> Groups:
    """`divisive_norm` with wide windows, fixed and learned, at a quarter of the batch."""

    def fixed_and_learned(case: Case, *contenders: str) -> Groups:
        # At the default beta the power is cheap by hand too, so the window decides.
        case = case.with_kwargs(beta=0.5).but(contenders=contenders, passes=(BOTH,))
        yield [case]
        yield [case.learning("weights").but(variant=f"learning {case.variant}")]

    batch = max(batch // 4, 1)
    for channels, side, size, last in [
        (96, 27, 161, True),
        (96, 27, 65, False),
        (384, 13, 65, True),
        (384, 13, 161, False),
    ]:
        case = cases.divisive(Layer("wide", channels, side, side), batch, last, (size,))
        yield from fixed_and_learned(case, "lrnjax", "xla", "banded product")
    for last in LAYOUTS:
        case = cases.divisive(Layer("dense", 16, 32, 32), batch, last, (9, 9, 31))
        yield from fixed_and_learned(case, "lrnjax", "dense convolution")


def pooling(batch: int) -> Groups:
    """The fused LRN-pool's forward pass with wide pools at stride 1, and with one channel."""
    for variant, layer, share in [
        ("31×31 pool", PoolLayer(Layer("map", 32, 64, 64), window=31, stride=1), 4),
        ("300×300 pool", PoolLayer(Layer("map", 4, 384, 384), window=300, stride=1), 32),
        ("one channel", PoolLayer(Layer("image", 1, 224, 224)), 1),
    ]:
        fields = {"contenders": ("lrnjax", "xla"), "passes": (FORWARD,), "variant": variant}
        for last in LAYOUTS:
            yield [cases.lrn_pool(layer, max(batch // share, 1), last).but(**fields)]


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


def general_gdn(batch: int) -> Groups:
    """`generalized_divisive_norm` with other exponents and windows, at a quarter of the batch."""
    ones = {"alpha": 1.0, "epsilon": 1.0}
    for variant, layer, kwargs, window, depthwise in [
        ("exponents of 1", Layer("GDN", 128, 32, 32), ones, (), False),
        (
            "learning the exponents",
            Layer("GDN", 128, 32, 32),
            {"alpha": 1.5, "epsilon": 0.7},
            (),
            False,
        ),
        ("3×3 window", Layer("GDN", 32, 32, 32), {}, (3, 3), False),
        ("5×5 depthwise window", Layer("GDN", 32, 32, 32), ones, (5, 5), True),
    ]:
        contenders = ("lrnjax", "hand-written", *(["shifted slices"] if depthwise else []))
        parameters = cases.gdn_parameters(layer.channels, window, depthwise=depthwise)
        for last in LAYOUTS:
            case = cases.over_channels("gdn", layer, max(batch // 4, 1), last).with_kwargs(**kwargs)
            case = case.but(contenders=contenders, parameters=parameters, variant=variant)
            yield [case.learning(*kwargs) if variant.startswith("learning") else case]


def contrast(batch: int) -> Groups:
    """`local_contrast_norm` as two published models have it, at a quarter of the batch."""
    for last in LAYOUTS:
        space, channel = ((1, 2), 3) if last else ((2, 3), 1)
        mscn = {"size": 7, "sigma": 7 / 6, "k": 1.0, "padding": "edge"}
        jarrett = {"size": 9, "sigma": 2.0, "channel_axis": channel, "variance": "residual"}
        for variant, layer, kwargs in [
            ("MSCN", Layer("image", 3, 224, 224), mscn),
            ("Jarrett's", Layer("map", 64, 56, 56), jarrett),
            ("the defaults", Layer("map", 64, 56, 56), {"size": 7}),
        ]:
            shape, kwargs = layer.shape(max(batch // 4, 1), last), kwargs | {"axis": space}
            case = Case("lcn", layer.name, shape, last, kwargs, variant=variant)
            for_a_box = () if "sigma" in kwargs else ("reduce_window",)
            yield [case.but(contenders=("lrnjax", "hand-written", "banded product", *for_a_box))]


def l2(batch: int) -> Groups:
    """`l2_normalize` over channels."""
    yield from _beside_formula("l2", _ALEXNET, batch, _IN_JAX)


def power(batch: int) -> Groups:
    """LRN at beta 0.6, which takes the general power, beside beta 0.75."""
    for last in LAYOUTS:
        case = cases.lrn(_ALEXNET, batch, last).but(contenders=("lrnjax",))
        yield [case, case.with_kwargs(beta=0.6).but(variant="beta 0.6")]


def cifar(batch: int) -> Groups:
    """Two 5×5 convolutions of 64 channels, each with a fused LRN-pool, and a dense layer."""
    contenders = ("lrnjax", "drop-in", "separate", "hand-written", "no LRN")
    yield [cases.net("CIFAR net", 4 * batch).but(contenders=contenders)]


def mesh(batch: int) -> Groups:
    """The CIFAR net's training step on two devices, under an automatic mesh."""
    case = cases.net("CIFAR net", 4 * batch).but(devices=MESH_DEVICES, passes=(BOTH,))
    yield [case.but(contenders=("lrnjax", "shard_map", "xla"))]


def alexnet(batch: int) -> Groups:
    """The whole of AlexNet, where the convolutions take most of the time."""
    case = cases.net("AlexNet", max(batch // 2, 1))
    yield [case.but(contenders=("lrnjax", "separate", "hand-written"))]


def convnext(batch: int) -> Groups:
    """GRN in ConvNeXt V2-T's first block, between its stem and a classifier."""
    case = cases.net("ConvNeXt V2 block", max(batch // 8, 1))
    yield [case.but(contenders=("lrnjax", "hand-written"))]


def codec(batch: int) -> Groups:
    """GDN in an autoencoder of six 5×5 convolutions with 64 channels, on 128×128 images."""
    yield [cases.net("codec", max(batch // 8, 1)).but(contenders=("lrnjax", "hand-written"))]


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
    "cifar": Section(cifar, rounds=9, slow_rounds=9),
    "mesh": Section(mesh, rounds=9, slow_rounds=9),
    "pool": Section(pool, every_batch=True),
    "layers": Section(layers, every_batch=True),
    "variants": Section(variants),
    "layouts": Section(layouts, rounds=7, slow_rounds=7),
    "learning": Section(learning),
    "pool-learning": Section(pool_learning),
    "weights": Section(weights),
    "pooling": Section(pooling),
    "l2": Section(l2),
    "grn": Section(grn),
    "gdn": Section(gdn, slow_rounds=5),
    "general-gdn": Section(general_gdn),
    "contrast": Section(contrast),
    "alexnet": Section(alexnet, slow_rounds=5),
    "convnext": Section(convnext, rounds=7, slow_rounds=7),
    "codec": Section(codec, rounds=7, slow_rounds=7),
    "power": Section(power),
    "corners": Section(corners),
    "scaling": Section(scaling),
    "windows": Section(windows),
    "overhead": Section(overhead, rounds=15),
}


def too_slow(section: str, case: Case, contender: str, *, first_batch: bool) -> bool:
    """What only `--thorough` runs. It would take most of the time, and add little."""
    if section not in ("pool", "layers"):
        return False
    if not first_batch:
        return not case.last or contender not in ("copy", "lrnjax", "separate", "OpenVINO")
    if contender == "recycled":  # glibc can reuse a smaller buffer
        return case.bytes <= 2**25
    on_every_shape = ("copy", "lrnjax", "separate" if section == "pool" else "hand-written")
    return contender not in on_every_shape and not case.name.startswith("AlexNet")
