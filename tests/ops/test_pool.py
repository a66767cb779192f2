"""The fused LRN-pool on every implementation, against the float64 oracle."""

import functools
import itertools
import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax import conventions
from lrnjax._ops.pool.api import _fitted
from lrnjax._ops.pool.op import PoolWindow
from tests import oracle
from tests.family import shapes
from tests.support import each, jit_quickly, on

NAN, INF = np.nan, np.inf
lrn_pool = lrnjax.local_response_norm_pool

on_fast_forms = on("xla", "native", "pallas")


def step(size, **kwargs):
    def run(x, bias, g):
        y, pullback = jax.vjp(lambda x, bias: lrn_pool(x, size, bias=bias, **kwargs), x, bias)
        return y, *pullback(g)

    return run


def check(implementation, x, size=4, *, bias="random", **kwargs):
    """Checks y, dx and dbias. A cotangent above 0 keeps the bias's sum from cancelling."""
    kwargs = {"alpha": 2.0, "relu": True} | kwargs
    if isinstance(bias, str):
        bias = oracle.random(x.shape[kwargs.get("axis", -1)], seed=1)
    shape = oracle.lrn_pool(x, size, bias=bias, **kwargs).shape
    g = (1 + abs(oracle.random(shape, seed=2))).astype(x.dtype)
    results = jit_quickly(step(size, implementation=implementation, **kwargs))(x, bias, g)
    assert results[0].dtype == results[1].dtype == x.dtype
    y, dx, dbias = oracle.lrn_pool_all(x, g, size, bias=bias, **kwargs)
    oracle.assert_close(results[0], y)
    oracle.assert_close(results[1], dx)
    if bias is not None:
        oracle.assert_close(results[2], dbias)
    return jax.device_get(results)


GEOMETRIES = {
    "AlexNet": ((2, 11, 9, 16), {}),
    "GoogLeNet": ((2, 8, 10, 16), {"ceil_mode": True}),
    "channels first": ((2, 5, 8, 7), {"axis": 1, "ceil_mode": True}),
    "unbatched": ((7, 6, 3), {"window_shape": (2, 2)}),
    "same": ((2, 6, 7, 8), {"padding": "SAME", "window_shape": (3, 4), "strides": (1, 2)}),
    "gaps": ((1, 9, 9, 8), {"window_shape": (1, 2), "strides": (4, 3), "ceil_mode": True}),
    "a last window dropped": (
        (1, 5, 5, 8),
        {"window_shape": (2, 2), "padding": [(1, 1), (1, 1)], "ceil_mode": True},
    ),
    "one axis": (
        (2, 3, 40),
        {"axis": 1, "window_shape": (30,), "strides": (1,), "padding": [(3, 5)]},
    ),
    "three axes": ((2, 4, 5, 6, 3), {"window_shape": (2, 3, 3), "strides": (2, 1, 2)}),
    "an axis after": ((3, 6, 7, 2), {"axis": 0}),
    "ceil_mode past the input": ((2, 2, 2, 8), {"ceil_mode": True}),
    "wider than the input": ((1, 5, 4, 8), {"window_shape": (1000, 7), "padding": "SAME"}),
    "over 256 taps": ((1, 21, 19, 8), {"window_shape": (17, 19), "strides": (2, 1)}),
}
ONLY_ON_A_CPU = ["channels first", "one axis", "wider than the input", "over 256 taps"]
ONLY_XLA = ["three axes", "an axis after"]


def in_both_orders(geometries):
    return list(itertools.product(geometries, [False, True]))


@each(
    "geometry pool_first",
    kernels=in_both_orders(name for name in GEOMETRIES if name not in ONLY_ON_A_CPU + ONLY_XLA),
    native=in_both_orders(ONLY_ON_A_CPU),
    xla=[(name, i % 2 == 1) for i, name in enumerate(GEOMETRIES) if name != "unbatched"],
)
@pytest.mark.usefixtures("no_redo")
def test_geometries(implementation, geometry, pool_first):
    shape, kwargs = GEOMETRIES[geometry]
    check(implementation, oracle.random(shape), pool_first=pool_first, **kwargs)


@on("xla", "native")
@pytest.mark.usefixtures("no_redo")
def test_a_wide_window_over_two_channels(implementation):
    """At this beta y has a peak in x. The pool picks values near it, where dx's terms cancel."""
    x, bias = oracle.random((1, 21, 19, 2)), oracle.random(2, seed=1)
    kwargs = {"window_shape": (17, 19), "strides": (2, 1), "alpha": 2.0, "beta": 0.75, "relu": True}
    g = 1 + abs(oracle.random((1, 3, 1, 2), seed=2))
    y, dx, dbias = jit_quickly(step(4, implementation=implementation, **kwargs))(x, bias, g)
    expected = oracle.lrn_pool_all(x, g, 4, bias=bias, **kwargs)
    terms = oracle.lrn_pool_dx_terms(x, g, 4, bias=bias, **kwargs)
    oracle.assert_close(y, expected[0])
    oracle.assert_each_close(dx, expected[1], terms=terms)
    oracle.assert_each_close(dbias, expected[2], terms=terms.sum((0, 1, 2)))


@each("pool_first", kernels=[(False,), (True,)], conv=[(False,)])
@pytest.mark.usefixtures("no_redo")
def test_no_bias_and_no_relu_with_other_constants(implementation, pool_first):
    kwargs = {"beta": 0.6, "k": 0.5, "before": 2, "reduction": "sum", "pool_first": pool_first}
    check(implementation, oracle.random((2, 7, 7, 8)), 3, bias=None, relu=False, **kwargs)


@each(
    "dtype pool_first",
    kernels=in_both_orders([jnp.bfloat16, np.float16]),
    native=in_both_orders([np.float64]),
    xla=[(jnp.bfloat16, True)],
)
@pytest.mark.usefixtures("no_redo")
def test_dtypes_are_rounded_once(implementation, pool_first, dtype):
    wide = np.float64 if dtype == np.float64 else np.float32
    with jax.enable_x64(dtype == np.float64):
        x, bias = oracle.random((2, 7, 9, 16), dtype), oracle.random(16, wide, seed=1)
        check(implementation, x, bias=bias, pool_first=pool_first)


@each(
    "window pool_first",
    kernels=in_both_orders([3]),
    native=in_both_orders([6]),
    xla=[(3, False), (6, True)],
)
@pytest.mark.usefixtures("no_redo")
def test_ties_nans_and_padding(implementation, pool_first, window):
    """Each image has one kind of hard input, with the same value in every channel of a pixel."""
    pixels = np.random.default_rng(0).integers(-2, 1, (4, 9, 9, 1)).astype(np.float32)
    pixels[1], pixels[2, 4, 4], pixels[2, 0, 8], pixels[3, :6, :6] = -3, NAN, NAN, -1e4
    kwargs = {"window_shape": (window,) * 2, "strides": (2, 1), "padding": [(1, 2), (2, 0)]}
    x = np.repeat(pixels, 8, -1)
    y, *_ = check(implementation, x, bias=None, relu=False, pool_first=pool_first, **kwargs)
    assert (y[1] < 0).all() and np.isnan(y[2]).any() and not np.isnan(y[2]).all()


@on_fast_forms
def test_padding_does_not_beat_minus_infinity(implementation):
    x, g = np.full((1, 3, 3, 8), -INF, np.float32), np.ones((1, 2, 2, 8), np.float32)
    kwargs = {"alpha": 0, "padding": 1, "pool_first": True, "implementation": implementation}
    y, dx, _ = jax.device_get(jit_quickly(step(1, **kwargs))(x, None, g))
    assert (y == -INF).all()
    np.testing.assert_array_equal(dx[0, ..., 0] != 0, [[1, 1, 0], [1, 1, 0], [0, 0, 0]])


def test_plain_sends_a_tie_at_the_padding_to_the_first_real_element():
    x = np.repeat(np.random.default_rng(0).integers(-2, 1, (2, 5, 5, 1)), 4, -1).astype(np.float32)
    check("plain", x, bias=None, relu=False, padding=[(1, 2), (2, 0)], pool_first=True)


@on_fast_forms
@pytest.mark.usefixtures("no_redo")
def test_a_nan_passes_the_relu_and_zero_has_no_gradient(implementation):
    x = np.maximum(oracle.random((2, 5, 5, 8)), 0)
    x[0, 0, 0, 0], x[1] = NAN, 0
    y, dx, _ = check(implementation, x, bias=None)
    assert np.isnan(y[0, 0, 0, 0]) and not dx[1].any()


@pytest.mark.parametrize("shape", [(0, 5, 5, 8), (2, 5, 5, 0)])
def test_empty_arrays(shape):
    x, g = np.zeros(shape, np.float32), np.zeros((shape[0], 2, 2, shape[3]), np.float32)
    y, dx, dbias = step(5)(x, np.zeros(shape[3], np.float32), g)
    assert (y.shape, dx.shape, dbias.shape, dbias.any()) == (g.shape, shape, shape[3:], False)


@pytest.mark.parametrize(
    "pooling",
    [
        {"window_shape": (3, 3), "strides": None, "padding": "same"},
        {"window_shape": (2, 3), "strides": (2, 1), "padding": ((1, 0), (1, 2))},
    ],
)
def test_it_is_flaxs_max_pool_of_lrn(pooling):
    x = oracle.random((2, 6, 7, 8))
    expected = nn.max_pool(np.float32(oracle.lrn(x, alpha=2.0)), **pooling)
    oracle.assert_close(lrn_pool(x, alpha=2.0, **pooling), expected)


def test_ceil_mode_keeps_a_window_larger_than_the_input():
    x = np.float32([[1, 2], [3, 4]])[..., None]
    oracle.assert_close(lrn_pool(x, alpha=0, ceil_mode=True), [[[4]]])


def test_every_small_geometry_keeps_its_windows_when_it_is_shrunk():
    def windows(length, size, stride, before, count):
        starts = [i * stride - before for i in range(count)]
        return [range(max(start, 0), min(start + size, length)) for start in starts]

    checked = 0
    for length, size, stride, before, after in itertools.product(range(1, 5), *[range(9)] * 4):
        if not (size and stride) or (count := (before + length + after - size) // stride + 1) < 1:
            continue
        if all(expected := windows(length, size, stride, before, count)):
            w = _fitted(PoolWindow(-2, size, stride, before, after), length, ceil_mode=False)
            assert windows(length, w.size, w.stride, w.before, w.output_length(length)) == expected
            assert w.size <= count * length and w.stride <= length
            checked += 1
    assert checked > 5000


@pytest.mark.parametrize(("window", "strides"), [(40_000, 1), (40_000, 20_000)])
@pytest.mark.usefixtures("no_redo")
def test_memory_follows_the_input_and_not_the_window(window, strides):
    pooling = {"window_shape": (window, window), "strides": strides, "padding": "SAME"}
    x = jax.ShapeDtypeStruct((1, 16, 16, 8), "float32")
    g = jax.eval_shape(functools.partial(lrn_pool, **pooling), x)
    lowered = jax.jit(step(5, implementation="xla", **pooling)).lower(x, None, g)
    assert max(map(math.prod, shapes(lowered.as_text("hlo")))) <= 16 * x.size


def test_an_int_serves_every_axis():
    x = oracle.random((2, 6, 7, 8))
    expected = oracle.lrn_pool(x, strides=(3, 3), padding=[(1, 1), (1, 1)])
    for padding in (1, (1, 1)):
        oracle.assert_close(lrn_pool(x, strides=3, padding=padding), expected)


@pytest.mark.parametrize(("given", "meant"), [((3,), (3,)), (3, (3, 3)), ((2, 3, 2), (2, 3, 2))])
def test_strides_default_to_2_on_each_axis_and_an_int_is_a_square(given, meant):
    x = oracle.random((5, 6, 7, 8))
    expected = oracle.lrn_pool(x, window_shape=meant, strides=(2,) * len(meant))
    oracle.assert_close(lrn_pool(x, window_shape=given), expected)


def test_it_takes_a_convention():
    x, settings = oracle.random((2, 9, 7, 7)), conventions.caffe(5, alpha=2.0, axis=1)
    oracle.assert_close(lrn_pool(x, **settings), oracle.lrn_pool(x, 5, alpha=2.0, axis=1))


@pytest.mark.parametrize(("platform", "window", "stride"), [("cpu", 200, 1), ("cuda", 200, 200)])
def test_xla_has_no_scatter_and_stays_small(platform, window, stride):
    pooling = {"window_shape": (window,) * 2, "strides": stride, "implementation": "xla"}
    x = jax.ShapeDtypeStruct((1, 400, 400, 8), "float32")
    g = jax.eval_shape(functools.partial(lrn_pool, **pooling), x)
    traced = jax.jit(step(5, **pooling)).trace(x, None, g)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "scatter" not in text and text.count("\n") < 2000


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"window_shape": (8, 3)}, ValueError, "window_shape must fit in the padded input, got a"),
        ({"window_shape": (9, 3), "ceil_mode": True}, ValueError, "less than the stride of 2, got"),
        ({"window_shape": 2.5}, TypeError, "window_shape must be an integer, got 2.5"),
        ({"window_shape": (2,) * 4}, ValueError, "1 to 3 pooled axes, such as (3, 3), got (2, 2,"),
        ({"window_shape": (0, 3)}, ValueError, "window_shape must be at least 1, got 0"),
        ({"strides": (2,)}, ValueError, "strides must have one entry for each of window_sh"),
        ({"strides": (2, 0)}, ValueError, "strides must be at least 1, got 0"),
        ({"strides": (2, 1.5)}, TypeError, "strides must be an integer, got 1.5"),
        ({"padding": "full"}, ValueError, "padding must be one of 'VALID', 'SAME'"),
        ({"padding": -1}, ValueError, "padding must be at least 0, got -1"),
        ({"padding": [(1, 1, 1), 0]}, ValueError, "padding must have a (low, high) pair"),
        ({"padding": [(3, 0), 0]}, ValueError, "padding must leave part of x in every window"),
        ({"padding": [(0, 5), 0]}, ValueError, "padding must leave part of x in every window"),
        ({"bias": np.ones(3)}, ValueError, "bias must have shape (4,), one value for each channel"),
        ({"bias": 2.0}, ValueError, "got a scalar. TensorFlow's and ONNX's `bias` is `k` here"),
        ({"axis": (1, 2)}, TypeError, "axis must be an integer, got (1, 2)"),
        ({"axis": 2}, ValueError, "needs 2 axes after axis=2, got x of shape (2, 7, 7, 4)"),
        ({"relu": 1}, TypeError, "relu must be a static True or False, got 1"),
    ],
)
def test_bad_arguments(kwargs, error, message):
    with pytest.raises(error, match=re.escape(message)):
        lrn_pool(np.ones((2, 7, 7, 4), np.float32), **kwargs)
