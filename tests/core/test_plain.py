"""`implementation="plain"`, under the tools that interpret a program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import checkify, jet

import lrnjax
from tests import oracle
from tests.family import (
    CASES,
    CHANNELS,
    arguments,
    assert_all_close,
    expected_step,
    function,
    in_float64,
    run,
    with_gradients,
)

SHAPE = (2, 3, 2, CHANNELS)
every_case = pytest.mark.parametrize("name", CASES)


@every_case
def test_values_and_gradients_with_no_primitive_and_no_custom_rule(name):
    f, (x, p, g) = function(name, "plain"), arguments(name, SHAPE)
    program = str(jax.make_jaxpr(f)(x, p))
    assert "response_norm[" not in program and "custom_" not in program
    assert_all_close(run(with_gradients(f), x, p, g), expected_step(name, SHAPE))


@every_case
def test_bfloat16_derivatives_are_rounded_once(name):
    """Autodiff adds up several terms for each element, in reverse mode and in forward mode."""
    x, p, _ = arguments(name, SHAPE)
    x, v = x.astype(jnp.bfloat16), oracle.random(SHAPE, jnp.bfloat16, seed=5)

    def y_of(f, x):
        return jax.tree.leaves(f(x, p))[0]

    def gradient(f, x, g):
        return jax.vjp(functools.partial(y_of, f), x)[1](g)

    def tangent(f, x, v):
        return jax.jvp(functools.partial(y_of, f), [x], [v])[1]

    f, formula = function(name, "plain"), CASES[name].plain
    g = oracle.random(jax.eval_shape(functools.partial(y_of, f), x).shape, jnp.bfloat16, seed=6)
    with jax.numpy_dtype_promotion("standard"):
        expected_dx = in_float64(functools.partial(gradient, formula), x, g)
        expected_dy = in_float64(functools.partial(tangent, formula), x, v)
    assert_all_close(run(functools.partial(gradient, f), x, g), expected_dx)
    assert_all_close(run(functools.partial(tangent, function(name, None)), x, v), expected_dy)


def test_the_backward_pass_alone():
    x, _, g = arguments("across", SHAPE)
    grad = functools.partial(lrnjax.local_response_norm_grad, implementation="plain")
    assert "response_norm[" not in str(jax.make_jaxpr(grad)(x, g))
    oracle.assert_close(grad(x, g, 4, alpha=2.0, k=1.5), expected_step("across", SHAPE)[1])


@every_case
def test_jet(name):
    x, p, _ = arguments(name, SHAPE)
    v = oracle.random(SHAPE, seed=5)

    def first_result(f, p, x):
        return jax.tree.leaves(f(x, p))[0]

    def by_jet(x, p, v):
        f = functools.partial(first_result, function(name, "plain"), p)
        return tuple(jet.jet(f, [x], [[v, 0 * v]])[1])

    def by_jvp(x, p, v):
        f = functools.partial(first_result, CASES[name].plain, p)
        return jax.jvp(lambda x: jax.jvp(f, [x], [v])[1], [x], [v])

    assert_all_close(run(by_jet, x, p, v), in_float64(by_jvp, x, p, v))


def test_checkify_finds_the_nan_from_a_negative_k():
    def f(k):
        return lrnjax.local_response_norm(np.ones(4, np.float32), k=k, implementation="plain")

    checked = jax.jit(checkify.checkify(f, checkify.nan_checks))
    assert "nan generated" in checked(-2.0)[0].get()
    assert checked(2.0)[0].get() is None


def test_tabulate_counts_flops():
    layer, x = lrnjax.nnx.LocalResponseNorm(5), np.ones((3, 111), np.float32)
    with lrnjax.prefer_implementation("plain"):
        table = nnx.tabulate(layer, x, compute_flops=True, console_kwargs={"color_system": None})
    row = next(line for line in table.splitlines() if "│" in line and "float32" in line)
    (flops,) = (int(cell) for cell in row.split("│") if cell.strip().lstrip("-").isdigit())
    assert flops >= 5 * x.size
