"""The instructions that compute. An approximate one gives the accurate result."""

import re

import numpy as np

from tests.ptx.emulator.faults import NotModelled, require
from tests.ptx.emulator.registers import TYPES


def _wide(v):
    return v.astype(f"{v.dtype.kind}{2 * v.itemsize}")


def _high_half_of_product(a, b):
    return (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)


def _permute_bytes(a, b, selectors):
    """Each 4 bits of `selectors` pick a byte of `b:a`, or with their top bit set, its sign."""
    both = _wide(a) | _wide(b) << 32
    result = np.zeros_like(a)
    for i in range(4):
        selector = selectors >> 4 * i
        byte = (both >> _wide(8 * (selector & 7))).astype(np.uint32) & 255
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * i
    return result


def _extract_bits(a, start, length):
    width = 8 * a.itemsize
    require((length > 0) & (start + length <= width), "bfe beyond the word", NotModelled)
    start, length = start.astype(a.dtype), length.astype(a.dtype)
    return a << (width - start - length) >> (width - length)


def _shift_count(a, n):
    """NumPy, like PTX, shifts everything out when the count is the width or more."""
    return np.minimum(n, 64).astype(a.dtype)


def _ordered(a, b):
    return (a == a) & (b == b)


def _flush(v):
    """Subnormal values become 0, and keep their sign."""
    return np.where(np.abs(v) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), v), v)


_INTEGER = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "mul.lo": np.multiply,
    "mul.hi": _high_half_of_product,
    "mul.wide": lambda a, b: _wide(a) * _wide(b),
    "mad.lo": lambda a, b, c: a * b + c,
    "mad.wide": lambda a, b, c: _wide(a) * _wide(b) + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "min.relu": lambda a, b: np.maximum(np.minimum(a, b), 0),
    "max.relu": lambda a, b: np.maximum(np.maximum(a, b), 0),
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": lambda a, n: a << _shift_count(a, n),
    "shr": lambda a, n: a >> _shift_count(a, n),
    "bfe": _extract_bits,
    "prmt": _permute_bytes,
}
_FLOAT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda a, b: np.copysign(b, a),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: (1 / np.sqrt(_wide(a))).astype(np.float32),
    "ex2": np.exp2,
    "lg2": np.log2,
    # These take two operands, or on Blackwell three.
    "min": lambda *v: np.fmin.reduce(v),
    "max": lambda *v: np.fmax.reduce(v),
    "min.NaN": lambda *v: np.minimum.reduce(v),
    "max.NaN": lambda *v: np.maximum.reduce(v),
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": _ordered,
    "nan": lambda a, b: ~_ordered(a, b),
}


def _integer(bind, operands, name, type_name):
    types = [type_name] * (len(operands) - 1)
    if name in ("shl", "shr", "bfe"):  # counts of bits
        types[1:] = ["u32"] * len(types[1:])
    if name == "mad.wide":
        types[2] = f"{type_name[0]}{2 * int(type_name[1:])}"
    return bind.function(_INTEGER[name], operands, types)


def _float(bind, operands, name, flush, type_name):
    """Computes in at least float32. A type that ends in `x2` holds two values."""
    element = TYPES[type_name.removesuffix("x2")]
    require(not flush or element == np.float32, "flushing a 16-bit type", NotModelled)
    adjust = _flush if flush else np.asarray
    f = _FLOAT[name]

    def compute(*packed):
        values = [adjust(v.view(element).astype(np.float32, copy=False)) for v in packed]
        return adjust(f(*values)).astype(element, copy=False).view(TYPES[type_name])

    plain = (
        type_name in ("f32", "f64") and not flush
    )  # most instructions, so worth skipping the steps
    return bind.function(f if plain else compute, operands, [type_name] * (len(operands) - 1))


def _mixed_precision(bind, operands, name, narrow):
    """Blackwell's arithmetic in float32, where every argument but the last has 16 bits."""

    def compute(*values):
        return _FLOAT[name](*(v.astype(np.float32) for v in values))

    return bind.function(compute, operands, [narrow] * (len(operands) - 2) + ["f32"])


def _compare(bind, operands, name, or_unordered, logic, type_name):
    """`setp`, whose result `logic` may combine with another predicate."""

    def compute(a, b, *other):
        result = _COMPARISONS[name](a, b)
        if or_unordered:
            result |= ~_ordered(a, b)
        return _INTEGER[logic](result, *other) if logic else result

    return bind.function(compute, operands, [type_name] * 2 + ["pred"] * bool(logic))


def _select(bind, operands, type_name):
    types = [type_name, type_name, "pred"]
    return bind.function(lambda a, b, condition: np.where(condition, a, b), operands, types)


def _convert(bind, operands, to, source):
    return bind.function(lambda v: v.astype(TYPES[to]), operands, [source])


def _convert_pair(bind, operands, to):
    def compute(high, low):
        return np.stack([low, high], 1).astype(TYPES[to]).view(np.uint32)[:, 0]

    return bind.function(compute, operands, ["f32", "f32"])


def _truncate(bind, operands, to):
    """A float32 to an integer: it saturates, and NaN gives 0."""
    limits = np.iinfo(TYPES[to])

    def compute(v):
        return np.nan_to_num(_wide(v)).clip(limits.min, limits.max).astype(TYPES[to])

    return bind.function(compute, operands, ["f32"])


def _round_towards_zero(bind, operands):
    return bind.function(np.trunc, operands, ["f32"])


def _one_of(names):
    return "|".join(map(re.escape, names))


_WHOLE = r"[bus](?:8|16|32|64)"
_REAL = r"bf16|f16|f32|f64"
_SCALAR = rf"{_WHOLE}|{_REAL}"
_ROUNDING = r"(?:\.rn|\.approx|\.full)?"

DECODERS = {
    rf"({_one_of(_INTEGER)})\.({_WHOLE}|pred)": _integer,
    rf"({_one_of(_FLOAT)}){_ROUNDING}(\.ftz)?\.((?:{_REAL})(?:x2)?)": _float,
    r"(add|sub|fma)(?:\.rn)?\.f32\.(bf16|f16)": _mixed_precision,
    rf"setp\.({_one_of(_COMPARISONS)})(u)?(?:\.(and|or|xor))?\.({_SCALAR})": _compare,
    rf"selp\.({_SCALAR})": _select,
    rf"cvt\.({_WHOLE})\.({_WHOLE})": _convert,
    rf"cvt(?:\.rn)?\.({_REAL})\.({_SCALAR})": _convert,
    r"cvt\.rn\.(bf16|f16)x2\.f32": _convert_pair,
    r"cvt\.rzi\.([su]32)\.f32": _truncate,
    r"cvt\.rzi\.f32\.f32": _round_towards_zero,
}
