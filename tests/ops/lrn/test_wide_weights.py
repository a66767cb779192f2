"""`divisive_norm` with many weights: the banded product, and windows wider than their axis."""

import functools
import itertools

import jax
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.support import jit_quickly

PADDINGS = ["zeros", "wrap", "reflect", "symmetric", "edge"]


def step(x, weights, g, **kwargs):
    y, pullback = jax.vjp(functools.partial(lrnjax.divisive_norm, **kwargs), x, weights)
    return y, *pullback(g)


def arguments(shape, sizes):
    """A cotangent that leans towards x keeps the weights' sums from cancelling."""
    x = oracle.random(shape)
    return x, abs(oracle.random(sizes, seed=2)), oracle.random(shape, seed=1) + np.sign(x)


def check(x, weights, g, implementation="xla", **kwargs):
    """Checks y and both gradients, and returns the lowered program."""
    f = functools.partial(step, implementation=implementation, **kwargs)
    lowered = jit_quickly(f).lower(x, weights, g)
    y, gradients = oracle.divisive_step(x, g, weights, **kwargs)
    actual = lowered.compile()(x, weights, g)
    for ours, expected in zip(actual, (y, gradients["x"], gradients["weights"]), strict=True):
        oracle.assert_close(ours, expected)
    return lowered.as_text()


def is_banded(program):
    return "stablehlo.scatter" in program or jax.default_backend() != "cpu"


@pytest.mark.parametrize(
    ("shape", "sizes", "axis", "padding"),
    [
        ((8, 9, 24), (22,), -1, "symmetric"),
        ((8, 24, 9), (40,), 1, "zeros"),
        ((3, 24, 5, 6), (23,), 1, "edge"),
        ((6, 7, 8, 6), (4, 3, 10), (1, 2, 3), "zeros"),
        ((6, 6, 8, 7), (10, 4), (1, 3), "reflect"),
    ],
    ids=str,
)
@pytest.mark.usefixtures("no_redo")
def test_the_banded_product(shape, sizes, axis, padding):
    assert is_banded(check(*arguments(shape, sizes), axis=axis, padding=padding, beta=0.6))


def test_a_bad_value_stays_in_its_window():
    program = jit_quickly(functools.partial(step, implementation="xla"))
    assert is_banded(program.lower(*arguments((80, 64), (20,))).as_text())
    for where, bad in itertools.product("xg", [np.nan, np.inf]):
        x, weights, g = arguments((80, 64), (20,))
        {"x": x, "g": g}[where][3, 30] = bad
        y, gradients = oracle.divisive_step(x, g, weights)
        for ours, expected in zip(program(x, weights, g), (y, gradients["x"]), strict=False):
            finite = np.isfinite(expected)
            np.testing.assert_array_equal(np.isfinite(ours), finite)
            oracle.assert_close(np.asarray(ours)[finite], expected[finite])


def test_a_bad_tangent_stays_in_its_window():
    x, weights, v = arguments((80, 64), (20,))
    f = functools.partial(lrnjax.divisive_norm, weights=weights, implementation="xla")
    program = jit_quickly(lambda x, v: jax.jvp(f, [x], [v])[1])
    assert "dot_general" in program.lower(x, v).as_text() or jax.default_backend() != "cpu"
    clean, inside = np.asarray(program(x, v)), np.zeros(x.shape, bool)
    v[3, 30], inside[3, 20:40] = np.nan, True
    spoiled = np.asarray(program(x, v))
    np.testing.assert_array_equal(np.isnan(spoiled), inside)
    oracle.assert_close(spoiled[~inside], clean[~inside])


def test_the_tangent_of_the_weights_exports_with_a_symbolic_batch():
    x, weights, g = arguments((3, 64), (51,))

    def tangent(x, weights):
        return jax.jvp(functools.partial(lrnjax.divisive_norm, x), [weights], [weights])[1]

    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 64"), x.dtype)
    dy = jax.export.export(jax.jit(tangent))(any_batch, weights).call(x, weights)
    expected = np.vdot(oracle.divisive_step(x, g, weights)[1]["weights"], weights)
    assert np.vdot(np.float64(dy), g) == pytest.approx(expected, rel=1e-5)


def test_forward_mode_and_a_sweep_of_weights():
    x, weights, g = arguments((80, 24), (22,))
    y, gradients = oracle.divisive_step(x, g, weights)
    f = functools.partial(lrnjax.divisive_norm, implementation="xla")
    tangent = jit_quickly(lambda v: jax.jvp(f, (x, weights), (v, weights))[1])(x)
    expected = np.vdot(gradients["x"], x) + np.vdot(gradients["weights"], weights)
    assert np.vdot(np.float64(tangent), g) == pytest.approx(expected, rel=1e-5)
    sweep = jit_quickly(jax.vmap(f))(np.stack([x, 1e30 * x]), np.stack([weights, 2 * weights]))
    oracle.assert_close(sweep, [y, oracle.divisive(1e30 * x, 2 * weights)])


@pytest.mark.parametrize(
    ("channels", "size", "name"), [(96, 5, "native"), (96, 161, "xla"), (384, 65, "native")]
)
def test_none_takes_the_product_where_the_window_fills_it(needs_native, channels, size, name):
    x = jax.ShapeDtypeStruct((32, 27, 27, channels), "float32")
    arguments = {"function": "divisive_norm", "weights": np.ones(size), "platform": "cpu"}
    assert lrnjax.choose_implementation(x, **arguments).name == name


@pytest.mark.parametrize(
    ("padding", "length", "size"),
    [*((p, 5, 23) for p in PADDINGS), ("reflect", 1, 4), ("edge", 4, 8), ("wrap", 4, 8)],
)
def test_a_window_wider_than_its_axis(padding, length, size):
    check(*arguments((3, length), (size,)), implementation=None, padding=padding)


@pytest.mark.parametrize("padding", ["zeros", "edge", "reflect"])
def test_a_million_weights_make_no_larger_a_program(padding):
    def lines(size):
        x, weights = (jax.ShapeDtypeStruct(s, "float32") for s in [(4, 16), (size,)])
        lowered = jax.jit(functools.partial(step, padding=padding)).lower(x, weights, x)
        return lowered.as_text().count("\n")

    assert lines(1_000_001) < 1.1 * lines(101)


def test_an_eager_call_folds_its_weights_with_no_implicit_transfer():
    x, weights, _ = arguments((2, 4), (9,))
    on_device = jax.device_put((x, weights))
    with jax.transfer_guard("disallow"):
        y = lrnjax.divisive_norm(*on_device, padding="wrap")
    oracle.assert_close(y, oracle.divisive(x, weights, padding="wrap"))


def test_folded_weights_on_an_explicit_mesh():
    """Stored split among the devices, and made outside the mesh for per-example gradients."""
    x, weights, g = arguments((4, 6), (20,))
    split = jax.NamedSharding(jax.make_mesh((2,), ("i",), devices=jax.devices("cpu")), jax.P("i"))
    y, gradients = oracle.divisive_step(x, g, weights, padding="wrap")
    f = functools.partial(step, padding="wrap")
    x, g, split_weights = jax.device_put((x, g, weights), split)
    oracle.assert_close(jax.jit(f)(x, split_weights, g)[0], y)
    each = jax.jit(lambda x, g: jax.vmap(f, (0, None, 0))(x, jax.numpy.asarray(weights), g))(x, g)
    oracle.assert_close(np.sum(jax.device_get(each[2]), 0), gradients["weights"])
