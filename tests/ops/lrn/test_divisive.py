"""`divisive_norm`: values and every gradient, for each implementation and padding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax._core import chunks
from tests import oracle


@pytest.fixture(params=["conv", "xla", "native"])
def implementation(request):
    if request.param == "native":
        request.getfixturevalue("needs_native")
    with jax.default_device(jax.devices("cpu")[0]):
        yield request.param


def check(implementation, x, sizes, axis, padding="zeros", beta=0.6, k=1.5):
    # A cotangent that leans towards x keeps the parameters' sums from cancelling.
    g = (oracle.random(x.shape, seed=1) + np.sign(x)).astype(x.dtype)
    point = {"x": x, "weights": np.abs(oracle.random(sizes, seed=2)), "beta": beta, "k": k}
    kwargs = {"axis": axis, "padding": padding}

    @jax.jit
    def run(point, g):
        f = functools.partial(lrnjax.divisive_norm, implementation=implementation, **kwargs)
        y, pullback = jax.vjp(lambda point: f(**point), point)
        return y, *pullback(g)

    y, grads = run(point, g)
    assert y.dtype == grads["x"].dtype == x.dtype
    expected_y, expected_grads = oracle.divisive_step(g=g, **point, **kwargs)
    oracle.assert_close(y, expected_y)
    for name, grad in grads.items():
        oracle.assert_close(grad, expected_grads[name])


@pytest.mark.parametrize(
    ("sizes", "axis", "padding"),
    [
        ((4,), 1, "zeros"),
        ((9,), 2, "zeros"),
        ((2, 3), (3, 1), "zeros"),
        ((1, 3), (1, 2), "zeros"),
        ((4,), -1, "wrap"),
        ((9,), 2, "wrap"),
        ((3, 2), (1, 2), "wrap"),
        ((9,), 2, "reflect"),
        ((3, 4), (0, 1), "reflect"),
        ((4, 3), (1, 3), "symmetric"),
        ((3, 4), (2, 1), "edge"),
    ],
    ids=str,
)
def test_values_and_every_gradient(implementation, sizes, axis, padding):
    check(implementation, oracle.random((2, 5, 3, 4)), sizes, axis, padding)


@pytest.mark.parametrize(("sizes", "axis"), [((3, 2, 2), (0, 1, 2)), ((8, 7), (1, 2))], ids=str)
def test_three_axes_and_many_weights(sizes, axis):
    check("xla", oracle.random((3, 9, 8)), sizes, axis, "wrap")


@pytest.mark.parametrize(
    ("padding", "scale"),
    [
        ("zeros", [5, 14, 13]),
        ("wrap", [14, 14, 14]),
        ("reflect", [9, 14, 17]),
        ("edge", [6, 14, 22]),
    ],
)
def test_padding_worked_out_by_hand(padding, scale):
    x = np.float32([1, 2, 3])
    y = lrnjax.divisive_norm(x, [1, 1, 1], beta=1, k=0, padding=padding)
    oracle.assert_close(y, x / scale)


def test_equal_weights_are_lrn(implementation):
    x, kwargs = oracle.random((2, 5, 3, 4)), {"beta": 0.75, "axis": (1, 2)}
    y = lrnjax.divisive_norm(x, np.full((3, 2), 0.7), implementation=implementation, **kwargs)
    oracle.assert_close(y, oracle.lrn(x, (3, 2), alpha=0.7, reduction="sum", **kwargs))


@pytest.mark.parametrize(("dtype", "padding"), [(jnp.float16, "zeros"), (jnp.bfloat16, "reflect")])
def test_16_bit_types(implementation, dtype, padding):
    check(implementation, oracle.random((4, 9), dtype), (3,), -1, padding)


def test_float64(implementation, x64):
    check(implementation, oracle.random((4, 9), np.float64), (3,), -1)


@pytest.mark.parametrize(("size", "k"), [(1e16, 1.0), (1e-12, 0.0)])
def test_gradients_of_huge_and_tiny_inputs(implementation, size, k):
    x = np.float32(size) * oracle.random((4, 9))
    g, weights = x / np.float32(size), np.float32([0.5, 1, 2])
    f = functools.partial(lrnjax.divisive_norm, beta=0.75, k=k, implementation=implementation)
    grads = oracle.divisive_step(x, g, weights, 0.75, k, -1)[1]
    for name, grad in zip(["x", "weights"], jax.vjp(f, x, weights)[1](g), strict=True):
        oracle.assert_close(grad, grads[name])


def test_the_residuals_are_x_and_the_scale():
    x, weights = jnp.ones((4, 9), jnp.bfloat16), jnp.ones(3)
    f = functools.partial(lrnjax.divisive_norm, padding="wrap")
    pullback = jax.eval_shape(lambda *args: jax.vjp(f, *args)[1], x, weights)
    kept = sorted((v.dtype.name, v.shape) for v in jax.tree.leaves(pullback) if v.size > 3)
    assert kept == [("bfloat16", x.shape), ("float32", x.shape)]


@pytest.mark.parametrize("shape", [(2, 4), (0, 4)])
def test_a_zero_scale_gives_zero_gradients(implementation, shape):
    point = {"x": jnp.zeros(shape), "weights": jnp.ones(3), "beta": 0.5, "k": 0.0}
    f = functools.partial(lrnjax.divisive_norm, implementation=implementation)
    grads = jax.jit(jax.grad(lambda point: f(**point).sum()))(point)
    assert not any(np.any(grad) for grad in jax.device_get(grads).values())


def test_an_unknown_padding_is_refused():
    with pytest.raises(
        ValueError, match="padding must be one of 'zeros', 'wrap', 'reflect', .* got"
    ):
        lrnjax.divisive_norm(jnp.ones(4), jnp.ones(3), padding="SAME")


@pytest.mark.parametrize("implementation", ["xla"], indirect=True)
@pytest.mark.parametrize("padding", ["zeros", "wrap"])
def test_a_batch_that_xla_takes_in_chunks(implementation, padding, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 4 * 7 * 5 * 3)
    monkeypatch.setattr(chunks, "_LEAST", 1)
    x, kwargs = oracle.random((3, 2, 7, 5, 3)), {"axis": (2, 3), "padding": padding}
    check(implementation, x, (3, 2), **kwargs)
    f = functools.partial(lrnjax.divisive_norm, implementation=implementation, **kwargs)
    assert "while" in jax.jit(jax.grad(lambda x: f(x, np.ones((3, 2))).sum())).lower(x).as_text()
