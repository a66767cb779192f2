"""Each element against its own size, so that an error in a small one cannot hide behind a large."""

import functools

import jax
import numpy as np
import pytest

import lrnjax
from tests import oracle

SHAPE = (2, 5, 7, 32)
WEIGHTS = np.float32([0.5, 1, 2, 0.25])

on_each_form = pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)


def run(function, x, g, *args, **kwargs):
    def step(x, g):
        y, pullback = jax.vjp(lambda x: function(x, *args, **kwargs), x)
        return y, *pullback(g)

    return jax.jit(step)(x, g)


@on_each_form
@pytest.mark.parametrize(
    ("function", "step", "kwargs"),
    [
        (lrnjax.local_response_norm, oracle.lrn_step, {"size": 4, "alpha": 2.0}),
        (lrnjax.local_response_norm, oracle.lrn_step, {"size": 3, "alpha": 2.0, "axis": (1, 2)}),
        (lrnjax.divisive_norm, oracle.divisive_step, {"weights": WEIGHTS, "beta": 0.6}),
        (lrnjax.l2_normalize, oracle.l2_step, {}),
    ],
    ids=["across", "within", "divisive", "l2"],
)
def test_operators_that_divide(implementation, function, step, kwargs):
    x, g = oracle.mixed_magnitudes(SHAPE), oracle.random(SHAPE, seed=1)
    y, dx = run(function, x, g, implementation=implementation, **kwargs)
    expected_y, gradients = step(x, g, **kwargs)
    oracle.assert_each_close(y, expected_y)
    oracle.assert_each_close(dx, gradients["x"], terms=oracle.dx_terms(step, x, g, **kwargs))


@on_each_form
def test_the_fused_lrn_pool(implementation):
    x, kwargs = abs(oracle.mixed_magnitudes(SHAPE)), {"size": 4, "alpha": 2.0}
    clear = oracle.has_clear_winner(1e-5, x, **kwargs)
    g = oracle.random(clear.shape, seed=1) * clear
    y, dx = run(lrnjax.local_response_norm_pool, x, g, implementation=implementation, **kwargs)
    expected_y, gradients = oracle.lrn_pool_step(x, g, **kwargs)
    oracle.assert_each_close(y, expected_y)

    # The terms are LRN's, for the cotangent that reaches each maximum.
    _, sources = oracle.max_pool(oracle.lrn(x, **kwargs), 1, (3, 3), (2, 2), "VALID", False)
    reaching = np.bincount(sources.ravel(), abs(g).ravel(), x.size).reshape(SHAPE)
    terms = oracle.dx_terms(oracle.lrn_step, x, reaching, **kwargs)
    oracle.assert_each_close(dx, gradients["x"], terms=terms)


@on_each_form
def test_global_response_norm(implementation):
    x = (
        oracle.mixed_magnitudes(SHAPE)
        * oracle.mixed_magnitudes(SHAPE[-1:], seed=2)[None, None, None]
    )
    gamma, g = abs(oracle.random(32, seed=3)), abs(oracle.random(SHAPE, seed=1)) * np.sign(x)
    f = functools.partial(lrnjax.global_response_norm, implementation=implementation)
    y, dx = run(f, x, g, gamma, 0.0)
    expected_y, gradients = oracle.grn_step(x, g, gamma, np.zeros(32))
    oracle.assert_each_close(y, expected_y)
    direct = g * expected_y / x
    oracle.assert_each_close(dx, gradients["x"], terms=abs(direct) + abs(gradients["x"] - direct))
