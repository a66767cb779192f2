"""`vmap`, against a loop over the plain formula."""

import jax
import numpy as np
import pytest

from tests import oracle
from tests.family import (
    OPERATORS,
    QUICKLY,
    SMALL,
    arguments,
    assert_all_close,
    each,
    expected_step,
    formula_step,
    function,
    kernel_calls,
    multiples,
    on_its_kernel,
    stacked,
    summed,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("needs_native", "quickly")


def check(step, args, expected):
    """Checks the values, and that a batch is one call of a kernel each way, not a loop."""
    lowered = jax.jit(step).lower(*args)
    assert_all_close(lowered.compile(QUICKLY)(*args), expected)
    if calls := kernel_calls(lowered):
        assert len(calls) == 2 and "while" not in lowered.as_text()


@each(*OPERATORS)
def test_a_batch_on_any_axis_with_shared_parameters(name):
    axis, (x, p, g) = OPERATORS.index(name) % 5, arguments(name, SMALL)
    xs, gs = multiples(x, 3), multiples(g, 3)
    ys, dxs, dps = zip(*map(formula_step, [name] * 3, xs, [p] * 3, gs), strict=True)
    check(
        with_gradients(jax.vmap(on_its_kernel(name), (axis, None), -1)),
        (stacked(xs, axis), p, stacked(gs, -1)),
        (stacked(ys, -1), stacked(dxs, axis), summed(dps)),
    )


@each("within", "pool")
def test_only_the_cotangent_is_mapped(name):
    x, p, g = arguments(name, SMALL)
    gs = multiples(g, 3)
    step = jax.vmap(with_gradients(on_its_kernel(name)), (None, None, 2))
    check(step, (x, p, stacked(gs, 2)), stacked([formula_step(name, x, p, g) for g in gs]))


@pytest.mark.parametrize(
    ("name", "implementation", "sweep"),
    [("traced", "xla", "inside"), ("pool", None, "outside"), ("divisive", None, "inside")],
)
def test_a_sweep_nested_with_a_batch(name, implementation, sweep):
    x, p, g = arguments(name, SMALL)
    xs, ps, step = multiples(x, 2), multiples(p, 3), with_gradients(function(name, implementation))
    inner, outer = [(None, 0, None), (1, None, None)][:: 1 if sweep == "inside" else -1]
    sweeps = [stacked([formula_step(name, x, p, g) for p in ps]) for x in xs]
    expected = stacked(sweeps, 0 if sweep == "inside" else 1)
    check(jax.vmap(jax.vmap(step, inner), outer), (stacked(xs, 1), stacked(ps), g), expected)


def test_the_gradient_of_a_grid_of_constants():
    f, (x, p, g) = on_its_kernel("traced"), arguments("traced", SMALL)
    for swept in ("beta", "k"):
        f = jax.vmap(f, (None, {key: 0 if key == swept else None for key in p}))
    betas, ks = np.float32([0.6, 0.9]), np.float32([1, 1.5, 2])
    rows = [[formula_step("traced", x, p | {"beta": b, "k": k}, g) for b in betas] for k in ks]
    results, dx, dp = stacked(map(stacked, rows))
    dp = {"alpha": dp["alpha"].sum(), "beta": dp["beta"].sum(0), "k": dp["k"].sum(1)}
    args = x, p | {"beta": betas, "k": ks}, stacked([stacked([g] * 2)] * 3)
    check(with_gradients(f), args, (results, dx.sum((0, 1)), dp))


def test_nothing_is_mapped_or_the_batch_is_empty():
    x, f = oracle.random(SMALL), on_its_kernel("across")
    y = jax.vmap(lambda _: f(x, {}), out_axes=None)(np.ones(3))
    oracle.assert_close(y, expected_step("across", SMALL)[0])
    assert jax.vmap(f)(np.ones((0, *SMALL), np.float32), {}).shape == (0, *SMALL)
