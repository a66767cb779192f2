"""Exported programs call the C++ entries directly, so a malformed call must get an error.

Each test starts from a call that runs, and changes one thing.
"""

import jax
import numpy as np
import pytest

from lrnjax._cpu import loader

pytestmark = pytest.mark.usefixtures("on_cpu")


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def ints(*values):
    return np.array(values, np.int64)


X, Y, ABSENT = ones(2, 4, 4, 3), ones(2, 2, 2, 3), ones(0)
WINNERS, NORMS = Y.astype(np.uint8), ones(2, 3)
LRN = {"axes": ints(1, 3, 1, 1)}
L2 = {"stride": 3, "length": 16, "epsilon": 0.0}
GRN = {"channels": 3, "positions": 16, "channels_last": True, "epsilon": 0.0}
POOL = {
    "windows": ints(2, 2, 0, 2, 2, 0),
    "reach": ints(1, 1),
    "channels_first": False,
    "relu": True,
    "pool_first": True,
}
POOL_OPERANDS = {"x": X, "constants": ones(3), "bias": ones(3)}
POOL_BACKWARD_OPERANDS = POOL_OPERANDS | {"g": Y, "winners": WINNERS, "pooled": Y}

# Operands, results and attributes. A name that starts with "format 1" is no entry.
CALLS = {
    "lrn_forward": ({"x": X, "constants": ones(3), "weights": ABSENT}, {"y": X, "scale": X}, LRN),
    "lrn_backward": (
        {"x": X, "constants": ones(3), "weights": ones(3), "g": X, "scale": X},
        {"dx": X, "grads": ones(6)},
        LRN | {"constant_grads": True},
    ),
    "pool_forward": (POOL_OPERANDS, {"y": Y, "winners": WINNERS, "pooled": Y}, POOL),
    "pool_backward": (POOL_BACKWARD_OPERANDS, {"dx": X, "grads": ones(3)}, POOL),
    "pool_backward_with_constants": (POOL_BACKWARD_OPERANDS, {"dx": X, "grads": ones(6)}, POOL),
    "l2_forward": ({"x": X}, {"y": X, "norms": NORMS}, L2),
    "l2_backward": ({"x": X, "g": X, "norms": NORMS}, {"dx": X}, L2 | {"slope_at_zero": 0.0}),
    "grn_forward": (
        {"x": X, "mask": ones(2, 16), "gamma": ones(3), "beta": ones(3)},
        {"y": X, "norms": NORMS},
        GRN,
    ),
    "grn_backward": (
        {"x": X, "mask": ones(2, 16), "gamma": ones(3), "norms": NORMS, "g": X},
        {"dx": X, "sum_gx": NORMS, "sum_g": NORMS},
        GRN,
    ),
    "format 1, LRN": ({"constants": ones(1, 3), "x": X}, {"y": X, "scale": X}, LRN | {"l2": False}),
    "format 1, L2": (
        {"constants": ones(1, 2), "x": X, "g": X, "norms": NORMS},
        {"dx": X},
        {"axes": ints(3, 16, 0, 0), "l2": True},
    ),
}


def call(name, **changes):
    operands, results, attributes = (
        {key: changes.get(key, value) for key, value in part.items()} for part in CALLS[name]
    )
    if not name.startswith("format 1"):
        attributes["entry"] = name
    types = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in results.values()]
    function = jax.ffi.ffi_call(loader.TARGET, types)
    arrays = [v for v in operands.values() if v is not None]
    return jax.block_until_ready(function(*arrays, isa=changes.get("isa", "best"), **attributes))


def assert_refused(name, message, **changes):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"lrnjax: .*{message}"):
        call(name, **changes)


@pytest.mark.parametrize("name", CALLS)
def test_every_array_must_have_its_size_and_type(name):
    call(name)
    operands, results, _ = CALLS[name]
    for key, array in (operands | results).items():
        if array.size:
            assert_refused(name, "must", **{key: ones(1, 1, 1, 7, dtype=array.dtype)})
            assert_refused(name, f"{key}.* must .*got .*S16", **{key: array.astype(np.int16)})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("lrn_forward", {"constants": ABSENT}, "constants must have 3 elements of F32 for each"),
        (
            "lrn_forward",
            {"constants": ones(5, 3)},
            "groups must be .* divisor of 96, got 5",
        ),
        ("lrn_forward", {"axes": ints()}, "axes must have 4 or 8 values, got 0"),
        ("lrn_forward", {"axes": ints(*[1, 1, 0, 0] * 3)}, "4 or 8 values, got 12"),
        ("lrn_forward", {"axes": ints(0, 3, 1, 1)}, "stride must be a positive divisor"),
        ("lrn_forward", {"axes": ints(2, 2**62, 1, 1)}, "length must be a positive divisor of 48"),
        ("lrn_forward", {"axes": ints(1, 3, -1, 1)}, "before must be at least 0, got -1"),
        ("lrn_forward", {"axes": ints(3, 4, 1, 1, 12, 4, 1, 1)}, "stride must .* of 3, got 12"),
        ("lrn_forward", {"isa": "mmx"}, "lacks mmx"),
        ("lrn_backward", {"axes": ints(1, 3, 1, 2**62)}, "after must be from 0 to 1"),
        ("lrn_backward", {"weights": ABSENT}, "grads must have 3 elements"),
        ("lrn_backward", {"g": ABSENT}, "g must have 96 elements of F32, got 0"),
        ("pool_forward", {"windows": ints(2, 2)}, "windows must have 3 or 6 values, got 2"),
        ("pool_forward", {"windows": ints(0, 2, 0, 2, 2, 0)}, "size must be from 1"),
        ("pool_forward", {"windows": ints(2, 0, 0, 2, 2, 0)}, "stride must be at least 1"),
        ("pool_forward", {"windows": ints(2, 2, 2, 2, 2, 0)}, "padding must be from 0 to 1"),
        ("pool_forward", {"windows": ints(2, 4, 0, 2, 2, 0)}, "length must be 1, got 2"),
        ("pool_forward", {"windows": ints(17, 2, 0, 17, 2, 0)}, "winners must .* of S32"),
        ("pool_forward", {"windows": ints(*[2**20, 2, 0] * 2)}, "number of taps"),
        ("pool_forward", {"reach": ints(1)}, "length of reach must be 2, got 1"),
        ("pool_forward", {"reach": ints(1, -1)}, "reach must be at least 0"),
        ("pool_forward", {"x": ones(4, 4)}, "rank of x must be at least 3, got 2"),
        ("pool_forward", {"y": ones(24)}, "rank of y or g must be 4, got 1"),
        ("pool_forward", {"pool_first": False}, "pooled must have 0 elements"),
        ("pool_backward", {"winners": ABSENT}, "winners must not be empty"),
        ("pool_backward", {"pooled": ABSENT}, "pooled must not be empty"),
        ("pool_backward", {"constants": ones(3, 3)}, "groups must be a positive divisor of 2"),
        ("l2_forward", {"stride": 0}, "stride must be a positive divisor of 96, got 0"),
        ("l2_forward", {"length": -16}, "length must be a positive divisor of 32, got -16"),
        ("l2_backward", {"norms": ABSENT}, "norms must have 6 elements"),
        ("grn_forward", {"channels": 0}, "channels must be a positive divisor"),
        ("grn_forward", {"positions": 5}, "positions must be a positive divisor of 32, got 5"),
        ("grn_backward", {"gamma": ones(3, 3)}, "groups must be a positive divisor of 2, got 3"),
        ("format 1, LRN", {"axes": ints(*[1, 1, 0, 0] * 3)}, "4 or 8 values, got 12"),
        ("format 1, L2", {"axes": ints(3)}, "length of axes must be 4, got 1"),
        ("format 1, L2", {"norms": None}, "norms must have 6 elements"),
    ],
)
def test_a_malformed_call_is_named(name, changes, message):
    assert_refused(name, message, **changes)


def test_a_reach_beyond_the_axis_is_the_whole_axis():
    far, whole = (call("lrn_forward", axes=ints(1, 3, n, n))[0] for n in (2**62, 2))
    np.testing.assert_array_equal(far, whole)
    far, whole = (call("pool_forward", reach=ints(n, n))[0] for n in (2**62, 2))
    np.testing.assert_array_equal(far, whole)
