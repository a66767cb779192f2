"""JAX's modes: outside `jit`, under its checks for NaN and infinity, and with 64-bit types."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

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
    function,
    on_its_kernel,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("needs_native", "quickly")


def test_outside_jit():
    results = with_gradients(on_its_kernel("traced"))(*arguments("traced", SMALL))
    assert_all_close(results, expected_step("traced", SMALL))


def test_vmap_and_jvp_with_jit_disabled():
    x, v = oracle.random(SMALL), direction("across", SMALL)
    with jax.disable_jit():
        _, tangent = jax.jvp(jax.vmap(on_its_kernel("across")), (x[None], {}), (v[0][None], {}))
    oracle.assert_close(tangent[0], expected_slopes("across", SMALL, v)[0])


@each(*OPERATORS, "spatial_gdn")
def test_no_operator_makes_an_infinity_or_a_nan_of_its_own(name):
    """With `jit` disabled, JAX checks the result of every operation."""
    step, (x, p, g) = with_gradients(function(name, None)), arguments(name, SMALL)
    with jax.disable_jit(), jax.debug_infs(True), jax.debug_nans(True):
        results, *_ = (step(v, p, g) for v in (x, np.ones_like(x), np.maximum(x, 0)))
    assert_all_close(results, expected_step(name, SMALL))


def cast(tree, dtype):
    return jax.tree.map(lambda v: jnp.asarray(v, dtype), tree)


@contextlib.contextmanager
def explicit_float64():
    usual = jax.config.jax_explicit_x64_dtypes
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    try:
        yield
    finally:
        jax.config.update("jax_explicit_x64_dtypes", usual)


def run_outside_x64(name, f, x, p, g):
    """The results and gradients of `f`, beside those expected.

    There jax 0.10 cannot transpose its own `pad` in float64, so it gives only the results of the
    cases that use its autodiff.
    """
    if jax.__version_info__ < (0, 12) and name in ("traced", "gdn", "lcn"):
        return jax.device_get(jax.jit(f)(x, p)), expected_step(name, SMALL)[0]
    return jax.device_get(jax.jit(with_gradients(f))(x, p, g)), expected_step(name, SMALL)


@each(*OPERATORS[1:])
def test_an_explicit_float64_array_stays_float64(name):
    with explicit_float64():
        args = cast(arguments(name, SMALL), "float64")
        results, expected = run_outside_x64(name, function(name, None), *args)
    assert {v.dtype.name for v in jax.tree.leaves(results)} == {"float64"}
    assert_all_close(results, expected)


def test_numpys_float64_is_not_explicit():
    with explicit_float64():
        assert lrnjax.l2_normalize(np.ones(8)).dtype == np.float32


@pytest.mark.filterwarnings("error")
@each(*OPERATORS[1:])
def test_a_float64_call_inside_a_float32_jit(name):
    """Its derivatives and its lowering come after the block has ended. It is rounded once."""

    def in_float64(x, p):
        with jax.enable_x64(True):
            return cast(function(name, None)(*cast((x, p), "float64")), "float32")

    results, expected = run_outside_x64(name, in_float64, *arguments(name, SMALL))
    jax.tree.map(functools.partial(oracle.assert_close, tolerance=2.0**-24), results, expected)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("traced", "float32"),
        ("l2", "bfloat16"),
        ("divisive", "bfloat16"),
        ("grn", "float32"),
        ("gdn", "bfloat16"),
        ("lcn", "float32"),
        ("pool_first", "bfloat16"),
    ],
)
def test_x64_mode_keeps_every_dtype(x64, name, dtype):
    x, p, _ = arguments(name, SMALL)
    x, p, f = x.astype(dtype), jax.tree.map(np.float64, p), function(name, None)

    def derivatives(x, p):
        results, pullback = jax.vjp(f, x, p)
        return jax.tree.leaves(results)[0], *pullback(results)

    y, dx, dp = jax.jit(derivatives).lower(x, p).out_info
    assert y.dtype == dx.dtype == dtype
    assert all(v.dtype == np.float64 for v in dp.values())


def test_traced_python_scalars_do_not_widen_the_result(x64):
    x = oracle.random((2, 8))
    y = jax.jit(lambda alpha, k: lrnjax.local_response_norm(x, alpha=alpha, k=k))(2, 2.0)
    assert y.dtype == np.float32
    oracle.assert_close(y, oracle.lrn(x, alpha=2.0, k=2.0))
