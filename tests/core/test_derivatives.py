"""Derivatives of every order and mode, against the plain formulas in float64."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle
from tests.family import (
    CHANNELS,
    OPERATORS,
    QUICKLY,
    SMALL,
    arguments,
    assert_all_close,
    direction,
    each,
    expected_slopes,
    expected_step,
    formula_step,
    function,
    kernel_calls,
    on_its_kernel,
    run,
    stacked,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("needs_native")


def dot(a, b):
    return sum(map(jnp.vdot, jax.tree.leaves(a), jax.tree.leaves(b)))


def point(name):
    """`z = (x, p)`, a direction to move it in, and a cotangent."""
    x, p, g = arguments(name, SMALL)
    return (x, p), direction(name, SMALL), g


def slopes(name, order=1):
    """The tangent of the results, and that of the gradients."""
    tangent, *of_gradients = expected_slopes(name, SMALL, direction(name, SMALL), order)
    return tangent, tuple(of_gradients)


@each(*OPERATORS)
def test_linearize_and_transpose(name):
    def derivatives(z, v, g):
        results, linear = jax.linearize(on_its_kernel(name), *z)
        return linear(*v), (results, *jax.linear_transpose(linear, *z)(g))

    assert_all_close(run(derivatives, *point(name)), (slopes(name)[0], expected_step(name, SMALL)))


def grad_of_grad(f, z, v, g):
    return jax.grad(lambda z: dot(jax.grad(lambda z: dot(f(*z), g))(z), v))(z)


def grad_of_jvp(f, z, v, g):
    return jax.grad(lambda z: dot(jax.jvp(f, z, v)[1], g))(z)


@each(*OPERATORS)
def test_grad_of_grad_is_right_and_finite_at_zero(name):
    product = jax.jit(
        functools.partial(grad_of_grad, on_its_kernel(name)), compiler_options=QUICKLY
    )
    (x, p), v, g = point(name)
    assert_all_close(product((x, p), v, g), slopes(name)[1])
    zeros = x.copy()
    zeros[0], zeros[1, ..., 2] = 0, 0
    assert all(np.isfinite(v).all() for v in jax.tree.leaves(product((zeros, p), v, g)))


def test_grad_of_jvp():
    product = run(functools.partial(grad_of_jvp, on_its_kernel("traced")), *point("traced"))
    assert_all_close(product, slopes("traced")[1])


def test_grad_of_grad_through_scan():
    def scanned(x, p):
        return jax.lax.scan(lambda _, x: (None, on_its_kernel("across")(x, p)), None, x)[1]

    (x, p), (v, _), g = point("across")
    dx, _ = run(functools.partial(grad_of_grad, scanned), (x[None], p), (v[None], p), g[None])
    oracle.assert_close(dx[0], slopes("across")[1][0])


def test_the_third_derivative():
    def third(z, v, g):
        return jax.jvp(lambda z: grad_of_jvp(on_its_kernel("pool"), z, v, g), (z,), (v,))[1]

    assert_all_close(run(third, *point("pool")), slopes("pool", order=2)[1])


def test_jacfwd_jacrev_and_hessian():
    f, ((x, p), (v, _), g) = on_its_kernel("pool"), point("pool")

    def matrices(x, p):
        hessian = jax.hessian(lambda x: dot(f(x, p), g))(x)
        return jax.jacfwd(f, (0, 1))(x, p), jax.jacrev(f, (0, 1))(x, p), hessian

    forward, reverse, hessian = jax.device_get(run(matrices, x, p))
    rows = [formula_step("pool", x, p, e.reshape(g.shape))[1:] for e in np.eye(g.size)]
    jacobian = jax.tree.map(lambda m: m.reshape(*g.shape, *m.shape[1:]), stacked(rows))
    assert_all_close((forward, reverse), (jacobian, jacobian))
    product = expected_slopes("pool", SMALL, (v, {"bias": np.zeros(CHANNELS)}))[1]
    oracle.assert_close(np.tensordot(hessian, v, v.ndim), product)


def test_the_derivative_in_one_constant_alone():
    f, (x, p, _) = on_its_kernel("traced"), arguments("traced", SMALL)
    tangent = run(jax.jacfwd(lambda beta: f(x, p | {"beta": beta})), p["beta"])
    along_beta = np.zeros(SMALL), {"alpha": 0, "beta": 1, "k": 0}
    assert_all_close(tangent, expected_slopes("traced", SMALL, along_beta)[0])


def test_the_backward_pass_is_differentiable_in_x_and_g():
    def backward(x, g):
        return lrnjax.local_response_norm_grad(x, g, 4, alpha=2.0, k=1.5)

    (x, _), (v, _), g = point("across")
    tangent, (product, _) = slopes("across")
    expected = expected_step("across", SMALL)[1], product, tangent
    assert_all_close(run(with_gradients(backward), x, g, v), expected)


def results_of_each_kernel(program):
    """How many results each has, without the empty ones that stand for "not wanted"."""
    return sorted(sum(0 not in shape for shape in results) for results in kernel_calls(program))


@each("across", "recomputed", "l2")
def test_grad_runs_one_forward_and_one_backward_kernel(name):
    f, args = on_its_kernel(name), arguments(name, SMALL)
    assert results_of_each_kernel(jax.jit(f).lower(*args[:2])) == [1]  # and so writes no scale
    step = jax.jit(with_gradients(f)).lower(*args)
    assert results_of_each_kernel(step) == [1, 1 if name == "recomputed" else 2]
    program = step.compile(QUICKLY).as_text()
    assert program.count("custom_call_target") == 2
    assert not any(f" {op}(" in program for op in ("multiply", "add", "rsqrt", "divide"))


def largest_sum(lowered):
    """The elements in the largest array that XLA reduces or convolves."""
    operation = r"stablehlo\.(?:reduce|convolution|dot_general).*? : \(tensor<((?:\d+x)*)"
    found = re.findall(operation, lowered.as_text(), re.DOTALL)
    return max((math.prod(map(int, shape.split("x")[:-1])) for shape in found), default=0)


def lowered_for_a_cpu(f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=("cpu",))


@each("divisive", "grn", "pool")
def test_the_backward_kernel_gives_the_parameters_gradients_too(name):
    args = arguments(name, SMALL)
    step = lowered_for_a_cpu(with_gradients(function(name, "native")), *args)
    assert len(kernel_calls(step)) == 2
    # XLA may still add up a kernel's sums for each image and channel.
    assert largest_sum(step) <= SMALL[0] * CHANNELS
    assert largest_sum(lowered_for_a_cpu(jnp.sum, args[0])) == math.prod(SMALL)


@each("across", "pool_first", "l2", "divisive", "grn", "gdn", "lcn")
def test_checkpoint(name):
    f, args = on_its_kernel(name), arguments(name, SMALL)
    step = jax.jit(with_gradients(jax.checkpoint(f))).lower(*args)
    assert_all_close(step.compile(QUICKLY)(*args), expected_step(name, SMALL))
    if calls := kernel_calls(step):  # the first forward pass writes no more than a plain call
        assert len(calls) == 3 and calls[:1] == kernel_calls(jax.jit(f).lower(*args[:2]))


def test_a_gradient_that_nothing_reads_is_not_computed():
    step, args = with_gradients(function("traced", "native")), arguments("traced", SMALL)
    assert results_of_each_kernel(lowered_for_a_cpu(step, *args)) == [2, 2]
    only_dx = lowered_for_a_cpu(lambda *args: step(*args)[1], *args)
    assert results_of_each_kernel(only_dx) == [1]


def test_jvp_runs_the_forward_kernel_for_the_value():
    f, (x, p, g) = on_its_kernel("across"), arguments("across", SMALL)
    assert results_of_each_kernel(jax.jit(lambda x: jax.jvp(f, (x, p), (g, p))).lower(x)) == [2]


def test_the_function_itself_has_no_transpose():
    x = oracle.random((2, 8))
    with pytest.raises(NotImplementedError):
        jax.linear_transpose(lrnjax.local_response_norm, x)(x)
    with pytest.raises(NotImplementedError, match="not linear in x"):
        jax.linear_transpose(lambda v: lrnjax.local_response_norm_grad(v, x), x)(x)
