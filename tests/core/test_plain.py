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
    OPERATORS,
    SMALL,
    arguments,
    assert_all_close,
    direction,
    each,
    expected_slopes,
    expected_step,
    formula_step,
    function,
    run,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("quickly")


@each(*OPERATORS[1:])
def test_bfloat16_values_and_gradients_with_no_primitive_and_no_custom_rule(name):
    """Autodiff adds up several terms for each element, which must be rounded only once."""
    f, (x, p, g) = function(name, "plain"), arguments(name, SMALL)
    x = x.astype(jnp.bfloat16)
    program, types = jax.make_jaxpr(f, return_shape=True)(x, p)
    assert "response_norm[" not in str(program) and "custom_" not in str(program)
    g = jax.tree.map(lambda g, t: g.astype(t.dtype), g, types)
    assert_all_close(run(with_gradients(f), x, p, g), formula_step(name, x, p, g))


@each("across", "pool")
def test_a_bfloat16_tangent_is_rounded_once(name):
    x, p, g = arguments(name, SMALL)
    x, v = x.astype(jnp.bfloat16), oracle.random(SMALL, jnp.bfloat16, seed=5)
    tangent = run(lambda x, v: jax.jvp(lambda x: function(name, None)(x, p), [x], [v])[1], x, v)
    up, down = (
        formula_step(name, np.float64(x) + h * np.float64(v), p, g)[0] for h in (1e-6, -1e-6)
    )
    oracle.assert_close(tangent, (up - down) / 2e-6)


def test_the_backward_pass_alone():
    x, _, g = arguments("across", SMALL)
    grad = functools.partial(lrnjax.local_response_norm_grad, implementation="plain")
    assert "response_norm[" not in str(jax.make_jaxpr(grad)(x, g))
    oracle.assert_close(grad(x, g, 4, alpha=2.0, k=1.5), expected_step("across", SMALL)[1])


@each(*OPERATORS[1:])
def test_jet(name):
    (x, p, _), (v, _) = arguments(name, SMALL), direction(name, SMALL)

    def y(x):
        return jax.tree.leaves(function(name, "plain")(x, p))[0]

    along_x = v, jax.tree.map(np.zeros_like, p)
    expected = [jax.tree.leaves(expected_slopes(name, SMALL, along_x, n))[0] for n in (1, 2)]
    assert_all_close(run(lambda x, v: jet.jet(y, [x], [[v, 0 * v]])[1], x, v), expected)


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
