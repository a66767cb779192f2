"""`vmap`, and calls outside `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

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
    with_gradients,
)

SHAPE = (2, 3, 2, CHANNELS)


def several(tree, count, axis=0):
    """`count` different multiples of each array, stacked."""
    factors = np.linspace(1, 1.5, count, dtype=np.float32)
    return jax.tree.map(lambda v: np.stack([v * c for c in factors], axis), tree)


def check(name, implementation, transform, *args):
    """Checks `transform(f)(*args)`, and that a batch is one kernel call each way, not a loop."""
    lowered = jax.jit(transform(function(name, implementation))).lower(*args)
    expected = in_float64(transform(CASES[name].plain), *args)
    assert_all_close(lowered.compile(QUICKLY)(*args), expected)
    if implementation in KERNELS:
        assert len(kernel_calls(lowered)) == 2
        assert "while" not in lowered.as_text()


@each()
def test_a_batch_on_any_axis_with_shared_parameters(name, implementation):
    x, p, g = arguments(name, SHAPE)
    axis = list(CASES).index(name) % 5
    x, g = several(x, 3, axis), several(g, 3, -1)
    check(name, implementation, lambda f: with_gradients(jax.vmap(f, (axis, None), -1)), x, p, g)


@each("across", "l2_and_norm", "pool", on=KERNELS)
def test_only_the_cotangent_is_mapped(name, implementation):
    x, p, g = arguments(name, SHAPE)
    transform = lambda f: jax.vmap(with_gradients(f), (None, None, 2))  # noqa: E731
    check(name, implementation, transform, x, p, several(g, 3, 2))


@pytest.mark.parametrize("sweep", ["inside", "outside"])
@each("traced", "divisive", "grn", "pool", on=("xla", "native"))
def test_a_sweep_nested_with_a_batch(name, implementation, sweep):
    x, p, g = arguments(name, SHAPE)
    axes = [(None, 0, None), (1, None, None)][:: 1 if sweep == "inside" else -1]

    def transform(f):
        return jax.vmap(jax.vmap(with_gradients(f), axes[0]), axes[1])

    check(name, implementation, transform, several(x, 2, 1), several(p, 3), g)


@each("traced", "divisive", on=("conv", "native"))
def test_the_gradient_of_a_grid_of_constants(name, implementation):
    x, p, g = arguments(name, SHAPE)
    p = p | {"beta": several(p["beta"], 2), "k": several(p["k"], 3)}

    def transform(f):
        for swept in ("beta", "k"):
            f = jax.vmap(f, (None, {key: 0 if key == swept else None for key in p}))
        return with_gradients(f)

    check(name, implementation, transform, x, p, several(several(g, 2), 3))


def test_nothing_is_mapped_or_the_batch_is_empty(implementation):
    x, f = oracle.random(SHAPE), function("across", implementation)
    y = jax.vmap(lambda _: f(x, {}), out_axes=None)(np.ones(3))
    oracle.assert_close(y, expected_step("across", SHAPE)[0])
    assert jax.vmap(f)(np.ones((0, *SHAPE), np.float32), {}).shape == (0, *SHAPE)


@pytest.mark.parametrize("disabled", [False, True], ids=["eager", "disable_jit"])
@each("across", "traced", "l2", "divisive", "grn", "pool", on=KERNELS)
def test_outside_jit(name, implementation, disabled):
    with jax.disable_jit(disabled):
        results = with_gradients(function(name, implementation))(*arguments(name, SHAPE))
    assert_all_close(results, expected_step(name, SHAPE))


def test_vmap_and_jvp_with_jit_disabled(implementation):
    x, _, g = arguments("across", SHAPE)

    def tangent(f, x, g):
        return jax.jvp(jax.vmap(lambda x: f(x, {})), (x[None],), (g[None],))

    with jax.disable_jit():
        actual = tangent(function("across", implementation), x, g)
    assert_all_close(actual, in_float64(lambda *a: tangent(CASES["across"].plain, *a), x, g))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.float64])
@pytest.mark.parametrize("name", ["traced", "l2", "divisive", "grn", "gdn", "pool_first"])
def test_x64_mode_keeps_every_dtype(x64, name, dtype):
    x, p, _ = arguments(name, SHAPE)
    x, p, f = x.astype(dtype), jax.tree.map(np.float64, p), function(name, None)

    def derivatives(x, p):
        results, tangents = jax.jvp(f, (x, p), (x, p))
        return (
            jax.tree.leaves(results)[0],
            jax.tree.leaves(tangents)[0],
            *with_gradients(f)(x, p, results)[1:],
        )

    y, dy, dx, dp = jax.jit(derivatives).lower(x, p).out_info
    assert y.dtype == dy.dtype == dx.dtype == dtype
    assert all(v.dtype == np.float64 for v in dp.values())


def test_traced_python_scalars_do_not_widen_the_result(x64, implementation):
    if implementation == "pallas":
        pytest.skip("the GPU kernels need concrete constants")
    x = oracle.random((2, 8))
    f = jax.jit(
        lambda a: lrnjax.local_response_norm(x, alpha=a, k=a, implementation=implementation)
    )
    for alpha in (2, 2.0):
        assert f(alpha).dtype == np.float32
        oracle.assert_close(f(alpha), oracle.lrn(x, alpha=2.0, k=2.0))
