"""The GPU command's cases. Within a section the most important come first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from benchmarks import cases
from benchmarks.cases import BOTH, FORWARD, RECOMPUTING, Case
from benchmarks.layers import GRN_LAYERS, LAYERS, POOL_LAYERS, Layer, PoolLayer

Cases = Iterator[Case]
Size = Literal["full", "smoke", "quick"]

BATCH = 256
_ACROSS = [layer for layer in LAYERS if not layer.within]
_ALEXNET = _ACROSS[:2]
_EVERY_PASS = (FORWARD, BOTH, RECOMPUTING)
_LAYOUTS = (True, False)
_DTYPES = ("float32", "float16", "bfloat16")
TILES = [f"candidate {i}" for i in range(5)]


def _kernels(dtypes: Sequence[str]) -> Cases:
    layer = Layer("small", 96, 27, 27)  # one image's bytes are no multiple of 256, in any dtype
    for dtype in dtypes:
        found = [
            *(cases.lrn(layer, 3, last).but(passes=_EVERY_PASS) for last in _LAYOUTS),
            cases.lrn_pool(PoolLayer(layer), 3, True).but(variant="LRN-pool"),
            cases.lrn_pool(PoolLayer(layer._replace(height=14), True, True), 3, True).but(
                variant="LRN-pool, pooling first"
            ),
            *(cases.over_channels("l2", layer, 3, last).but(variant="l2") for last in _LAYOUTS),
        ]
        yield from (case.but(dtype=dtype, contenders=("pallas",)) for case in found)


def values() -> Cases:
    """Every kernel on operands that are slices of larger arrays. Not timed."""
    return _kernels(_DTYPES)


def sanitized() -> Cases:
    """Every kernel, under compute-sanitizer. Not timed."""
    return _kernels(("float32", "bfloat16"))


def _real(make: Callable[..., Case], shapes: Sequence[Layer | PoolLayer]) -> Cases:
    """Every shape in float32 and float16, which cuDNN has, and the first two in bfloat16."""
    for dtype in _DTYPES:
        for shape in shapes[: 2 if dtype == "bfloat16" else None]:
            for last in _LAYOUTS:
                peers = ("hand-written",) if dtype == "bfloat16" else ("hand-written", "cuDNN")
                case = make(shape, BATCH, last)
                yield case.but(dtype=dtype, contenders=("copy", "pallas", "xla", *peers))


def layers() -> Cases:
    """LRN alone in the real nets."""
    for case in _real(cases.lrn, _ACROSS):
        slow = case.name.startswith("AlexNet") and case.dtype == "float32"
        more = ("conv", "PyTorch", "torch.compile") if slow else ()
        yield case.but(contenders=case.contenders + more, passes=_EVERY_PASS)


def blocks() -> Cases:
    """Bias, ReLU, LRN and max-pool in the real nets. cuDNN has PyTorch's bias and ReLU."""
    for case in _real(cases.lrn_pool, POOL_LAYERS):
        alexnet = case.name.startswith("AlexNet")
        names = [*case.contenders, "separate"]
        names += ["torch.compile"] if alexnet or case.dtype == "float32" else []
        names += ["PyTorch"] if alexnet else []
        if case.last:
            yield case.but(contenders=tuple(names))
        elif alexnet and case.dtype == "float32":  # the kernels need channels last
            yield case.but(contenders=tuple(name for name in names if name != "pallas"))


def l2() -> Cases:
    """`l2_normalize` over channels."""
    contenders = ("copy", "pallas", "xla", "hand-written")
    for dtype in ("float32", "bfloat16"):
        for layer in (*_ALEXNET, Layer("SSD", 512, 38, 38)):
            for last in _LAYOUTS:
                case = cases.over_channels("l2", layer, BATCH, last)
                yield case.but(dtype=dtype, contenders=contenders)


def family() -> Cases:
    """The operators that run on `xla`."""
    found = [
        cases.over_channels("grn", GRN_LAYERS[1], BATCH, True).but(variant="GRN"),
        cases.over_channels("gdn", Layer("GDN", 192, 32, 32), BATCH, True),
        cases.learned_constants(cases.lrn(_ACROSS[0], BATCH, True)),
        *(cases.learned_weights(_ACROSS[0], BATCH, True, within=v) for v in (False, True)),
        cases.lrn(LAYERS[-1], BATCH, True).but(variant="3×3 within each channel"),
    ]
    return (case.but(contenders=("copy", "xla", "hand-written")) for case in found)


def training() -> Cases:
    """A training step of AlexNet, where a kernel can cost a layout copy that XLA would not make."""
    contenders = ("pallas", "xla", "separate", "hand-written")
    for dtype in ("bfloat16", "float32"):
        yield cases.net("AlexNet", BATCH).but(dtype=dtype, contenders=contenders, passes=(BOTH,))


def sweep() -> Cases:
    """The kernels with each of their `candidates` for a tile, or the last. 0 is the default."""
    found = [
        *(cases.lrn(_ACROSS[0], BATCH, last) for last in _LAYOUTS),
        cases.lrn_pool(POOL_LAYERS[0], BATCH, True).but(name="LRN-pool"),
        *(cases.over_channels("l2", _ACROSS[0], BATCH, last).but(name="L2") for last in _LAYOUTS),
    ]
    for variant in TILES:
        yield from (v.but(variant=variant, contenders=("pallas",), passes=(BOTH,)) for v in found)


def clocks() -> Cases:
    """Work that takes far longer than its launches, on which the two clocks must agree."""
    case = cases.lrn(_ACROSS[0], 2 * BATCH, False)
    yield case.but(contenders=("copy", "PyTorch"), passes=(FORWARD,))


SECTIONS = {
    section.__name__: section
    for section in (values, sanitized, clocks, layers, blocks, l2, family, training, sweep)
}
ON_TORCH = ("PyTorch", "torch.compile", "cuDNN")


def _tiny(case: Case) -> Case:
    return case.but(name="tiny", shape=(3, 5, 5, 8) if case.last else (3, 8, 5, 5))


def chosen(names: Sequence[str], contender: str, size: Size) -> list[tuple[str, Case]]:
    """One contender's cases in these sections, float32 first."""
    found = []
    for name in names:
        own = [case for case in SECTIONS[name]() if contender in case.contenders]
        if size == "quick" and name != "training":
            own = [_tiny(case) for case in own[:1]]
        elif size == "quick":
            own = [case.but(shape=(1, *case.shape[1:])) for case in own[-1:]]
        elif size == "smoke":
            own = own[:1]
        found += [(name, case) for case in own]
    return sorted(found, key=lambda entry: _DTYPES.index(entry[1].dtype))
