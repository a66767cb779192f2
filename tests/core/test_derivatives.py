"""Derivatives of every order and mode, against autodiff of the plain formulas in float64."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.test_util import check_grads

import lrnjax
from tests import oracle
from tests.family import (
    CASES,
    CHANNELS,
    KERNELS,
    QUICKLY,
    arguments,
    assert_all_close,
    each,
    expected_step,
    function,
    in_float64,
    kernel_calls,
    run,
    with_gradients,
)

SHAPE = (2, 3, 2, CHANNELS)


def dot(a, b):
    return jnp.vdot(ravel_pytree(a)[0], ravel_pytree(b)[0])


def point(name):
    """`z = (x, p)`, a direction to move it in, and a cotangent."""
    x, p, g = arguments(name, SHAPE)
    leaves, tree = jax.tree.flatten((x, p))
    return (x, p), tree.unflatten(oracle.random(v.shape, seed=7 + v.size) for v in leaves), g


@functools.cache
def expected(name, derivative):
    return in_float64(functools.partial(derivative, CASES[name].plain), *point(name))


def actual(name, implementation, derivative):
    return run(functools.partial(derivative, function(name, implementation)), *point(name))


def check(name, implementation, derivative):
    assert_all_close(actual(name, implementation, derivative), expected(name, derivative))


def first_order(f, z, v, g):
    linear = jax.linearize(f, *z)[1]
    return jax.jvp(f, z, v), linear(*v), jax.linear_transpose(linear, *z)(g)


@each()
def test_jvp_linearize_and_transpose(name, implementation):
    check(name, implementation, first_order)


def forward_over_reverse(f, z, v, g):
    return jax.jvp(jax.grad(lambda z: dot(f(*z), g)), (z,), (v,))[1]


def reverse_over_reverse(f, z, v, g):
    return jax.grad(lambda z: dot(jax.grad(lambda z: dot(f(*z), g))(z), v))(z)


def reverse_over_forward(f, z, v, g):
    return jax.grad(lambda z: dot(jax.jvp(f, z, v)[1], g))(z)


@each()
def test_grad_of_grad(name, implementation):
    product = actual(name, implementation, reverse_over_reverse)
    assert_all_close(product, expected(name, forward_over_reverse))


@each("traced", "l2_and_norm", "pool", on=KERNELS)
def test_grad_of_jvp(name, implementation):
    product = actual(name, implementation, reverse_over_forward)
    assert_all_close(product, expected(name, forward_over_reverse))


def jacobians_and_hessian(f, z, v, g):
    x, p = z
    hessian = jax.hessian(lambda x: dot(f(x, p), g))(x)
    return jax.jacfwd(f, (0, 1))(*z), jax.jacrev(f, (0, 1))(*z), hessian


@each("across", "traced", "l2", "pool", on=KERNELS)
def test_jacfwd_jacrev_and_hessian(name, implementation):
    check(name, implementation, jacobians_and_hessian)


def through_scan(f, z, v, g):
    def layers(x, p):
        return jax.lax.scan(lambda x, _: (x + f(x, p), None), x, length=2)[0]

    return reverse_over_reverse(layers, z, v, g)


def third_order(f, z, v, g):
    return jax.jvp(lambda z: reverse_over_forward(f, z, v, g), (z,), (v,))[1]


@pytest.mark.parametrize("derivative", [through_scan, third_order])
@each("across", "l2", "grn", on=KERNELS)
def test_higher_orders(name, implementation, derivative):
    check(name, implementation, derivative)


@each("pool", on=KERNELS)
def test_the_third_derivative_of_the_fused_lrn_pool(name, implementation):
    check(name, implementation, third_order)


@each(on=KERNELS)
def test_checkpoint(name, implementation):
    step = with_gradients(jax.checkpoint(function(name, implementation)))
    assert_all_close(run(step, *arguments(name, SHAPE)), expected_step(name, SHAPE))


@each("traced", "l2_and_norm", on=("native",))
def test_finite_differences_to_second_order(name, implementation, x64):
    z, unravel = ravel_pytree(jax.tree.map(lambda v: v.astype("float64"), point(name)[0]))
    flat = jax.jit(lambda z: ravel_pytree(function(name, implementation)(*unravel(z)))[0])
    check_grads(flat, (z,), order=2, modes=["rev"], eps=1e-6)


@pytest.mark.parametrize("active", ["alpha", "beta", "k"])
def test_the_derivative_in_one_constant_alone(active):
    x, p, _ = arguments("traced", SHAPE)

    def slope(f, x, p):
        return jax.jacfwd(lambda c: f(x, p | {active: c}))(p[active])

    assert_all_close(
        run(functools.partial(slope, function("traced", None)), x, p),
        in_float64(functools.partial(slope, CASES["traced"].plain), x, p),
    )


def test_the_backward_pass_is_differentiable_in_x_and_g(implementation):
    z, v, g = point("across")

    def backward(x, g):
        return lrnjax.local_response_norm_grad(
            x, g, 4, alpha=2.0, k=1.5, implementation=implementation
        )

    def plain(x, g):
        return with_gradients(CASES["across"].plain)(x, {}, g)[1]

    args = z[0], g, v[0]
    assert_all_close(run(with_gradients(backward), *args), in_float64(with_gradients(plain), *args))


@pytest.mark.parametrize("name", ["across", "l2", "grn", "gdn", "pool"])
def test_second_derivatives_are_finite_at_zero(name):
    (x, p), v, g = point(name)
    x[0], x[1, ..., 2] = 0, 0
    product = run(functools.partial(reverse_over_reverse, function(name, None)), (x, p), v, g)
    assert np.isfinite(ravel_pytree(product)[0]).all()


def results_of_each_kernel(f, *args):
    """How many results each has, without the empty ones that stand for "not wanted"."""
    calls = kernel_calls(jax.jit(f).lower(*args))
    return [sum(0 not in shape for shape in results) for results in calls]


@each("across", "recomputed", "l2", on=KERNELS)
def test_grad_runs_one_forward_and_one_backward_kernel(name, implementation):
    f, args = function(name, implementation), arguments(name, SHAPE)
    assert results_of_each_kernel(f, *args[:2]) == [1]  # and so writes no scale
    forward = 1 if name == "recomputed" else 2
    assert sorted(results_of_each_kernel(with_gradients(f), *args)) == [1, forward]
    program = jax.jit(with_gradients(f)).lower(*args).compile(QUICKLY).as_text()
    assert program.count("custom_call_target") == 2
    assert not any(f" {op}(" in program for op in ("multiply", "add", "rsqrt", "divide"))


def largest_sum(lowered):
    """The elements in the largest array that XLA reduces or convolves."""
    operation = r"stablehlo\.(?:reduce|convolution|dot_general).*? : \(tensor<((?:\d+x)*)"
    found = re.findall(operation, lowered.as_text(), re.DOTALL)
    return max((math.prod(map(int, shape.split("x")[:-1])) for shape in found), default=0)


@each("divisive", "grn", "pool", on=("native",))
def test_the_backward_kernel_gives_the_parameters_gradients_too(name, implementation):
    def lower(implementation):
        return jax.jit(with_gradients(function(name, implementation))).lower(*args)

    args = arguments(name, SHAPE)
    assert len(kernel_calls(lower(implementation))) == 2
    # XLA may still add up a kernel's sums for each image and channel.
    assert largest_sum(lower(implementation)) <= SHAPE[0] * CHANNELS < largest_sum(lower("xla"))


@each("across", on=KERNELS)
def test_kernels_under_checkpoint_and_jvp(name, implementation):
    f, (x, p, g) = function(name, implementation), arguments(name, SHAPE)
    # Both forward passes write a scale, though nothing reads the first one.
    assert sorted(results_of_each_kernel(with_gradients(jax.checkpoint(f)), x, p, g)) == [1, 2, 2]
    assert results_of_each_kernel(lambda x, g: jax.jvp(f, (x, p), (g, p)), x, g) == [2]


def test_the_function_itself_has_no_transpose():
    x = oracle.random((2, 8))
    with pytest.raises(NotImplementedError):
        jax.linear_transpose(lrnjax.local_response_norm, x)(x)
    with pytest.raises(NotImplementedError, match="not linear in x"):
        jax.linear_transpose(lambda v: lrnjax.local_response_norm_grad(v, x), x)(x)
