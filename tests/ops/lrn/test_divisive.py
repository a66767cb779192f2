"""`divisive_norm`: values and every gradient, for each implementation and padding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.support import each, with_gradients


def check(implementation, x, sizes, axis, padding="zeros", beta=0.6, k=1.5):
    # A cotangent that leans towards x keeps the parameters' sums from cancelling.
    g = (oracle.random(x.shape, seed=1) + np.sign(x)).astype(x.dtype)
    point = {"x": x, "weights": np.abs(oracle.random(sizes, seed=2)), "beta": beta, "k": k}
    kwargs = {"axis": axis, "padding": padding}

    f = functools.partial(lrnjax.divisive_norm, implementation=implementation, **kwargs)
    y, grads = with_gradients(f)(point, g)
    assert y.dtype == grads["x"].dtype == x.dtype
    expected_y, expected_grads = oracle.divisive_step(g=g, **point, **kwargs)
    oracle.assert_close(y, expected_y)
    for name, grad in grads.items():
        oracle.assert_close(grad, expected_grads[name])


@each(
    "sizes axis padding",
    native=[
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
    xla=[
        ((2, 3), (3, 1), "zeros"),
        ((9,), 2, "wrap"),
        ((2, 2, 2), (1, 2, 3), "symmetric"),
        ((3, 2), (2, 1), "edge"),
    ],
    conv=[((2, 3), (3, 1), "zeros")],
)
@pytest.mark.usefixtures("no_redo")
def test_values_and_every_gradient(implementation, sizes, axis, padding):
    check(implementation, oracle.random((2, 5, 3, 4)), sizes, axis, padding)


@pytest.mark.parametrize("form", ["gpu"], indirect=True)
@pytest.mark.parametrize(("sizes", "padding"), [((3, 2), "zeros"), ((8, 7), "wrap")], ids=str)
@pytest.mark.usefixtures("no_redo")
def test_the_forms_for_accelerators(form, sizes, padding):
    check(form.implementation, oracle.random((2, 3, 9, 8)), sizes, (2, 3), padding)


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


def test_equal_weights_are_lrn():
    x, kwargs = oracle.random((2, 5, 3, 4)), {"beta": 0.75, "axis": (1, 2)}
    y = lrnjax.divisive_norm(x, np.full((3, 2), 0.7), **kwargs)
    oracle.assert_close(y, oracle.lrn(x, (3, 2), alpha=0.7, reduction="sum", **kwargs))


@each(
    "dtype padding",
    native=[("float16", "zeros"), ("bfloat16", "reflect"), ("float64", "zeros")],
    xla=[("bfloat16", "reflect")],
)
@pytest.mark.usefixtures("no_redo")
def test_other_dtypes(implementation, dtype, padding):
    with jax.enable_x64(dtype == "float64"):
        check(implementation, oracle.random((4, 9), jnp.dtype(dtype)), (3,), -1, padding)


def test_the_residuals_are_x_and_the_scale():
    x, weights = jnp.ones((4, 9), jnp.bfloat16), jnp.ones(3)
    f = functools.partial(lrnjax.divisive_norm, padding="wrap")
    pullback = jax.eval_shape(lambda *args: jax.vjp(f, *args)[1], x, weights)
    kept = sorted((v.dtype.name, v.shape) for v in jax.tree.leaves(pullback) if v.size > 3)
    assert kept == [("bfloat16", x.shape), ("float32", x.shape)]


@each("shape", native=[((2, 4),), ((0, 4),)])
def test_a_zero_scale_gives_zero_gradients(implementation, shape):
    point = {"x": jnp.zeros(shape), "weights": jnp.ones(3), "beta": 0.5, "k": 0.0}
    f = functools.partial(lrnjax.divisive_norm, implementation=implementation)
    grads = with_gradients(f)(point, np.ones(shape, np.float32))[1]
    assert not any(np.any(grad) for grad in jax.device_get(grads).values())


def test_an_unknown_padding_is_refused():
    with pytest.raises(
        ValueError, match="padding must be one of 'zeros', 'wrap', 'reflect', .* got"
    ):
        lrnjax.divisive_norm(jnp.ones(4), jnp.ones(3), padding="SAME")
