"""The constants that layers learn, and what keeps them valid."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import lrnjax
from lrnjax import linen
from tests import oracle
from tests.layers.cases import (
    CONSTANTS,
    WEIGHTS,
    G,
    X,
    expected,
    in_linen,
    make,
    moved,
    pure,
    start,
    step,
)
from tests.oracle import assert_close


@pytest.mark.parametrize(("api", "names"), [(linen, ("beta",)), (lrnjax.nnx, ("alpha", "k"))])
def test_any_subset_is_learnable_and_starts_at_the_given_values(api, names):
    params, apply = pure(api.LocalResponseNorm(3, **CONSTANTS, learnable=names))
    assert set(params) == {f"log_{name}" for name in names}
    assert_close(apply(params, X), oracle.lrn(X, 3, **CONSTANTS))


@pytest.mark.parametrize("name", ["LocalResponseNorm", "LocalResponseNormPool"])
def test_constants_reports_learned_and_fixed_values(name):
    wanted = pytest.approx({"alpha": 3.0, "beta": 0.75, "k": 1.0})
    params = {"log_alpha": jnp.log(3.0)}
    layer = getattr(linen, name)(learnable="alpha")
    assert layer.apply({"params": params}, method="constants") == wanted
    layer = getattr(lrnjax.nnx, name)(learnable="alpha")
    nnx.update(layer, params)
    assert layer.constants() == wanted


EVERY_LEARNABLE = [
    (kind, name)
    for kind, names in [
        ("lrn", CONSTANTS),
        ("pool", CONSTANTS),
        ("divisive", ("weights", "beta", "k")),
    ]
    for name in names
]


@pytest.mark.parametrize(("kind", "name"), EVERY_LEARNABLE)
def test_a_learnable_nnx_attribute_reads_the_current_value_and_refuses_assignment(kind, name):
    layer = make(lrnjax.nnx, kind, learnable=name)
    shape = WEIGHTS.shape if name == "weights" else ()
    nnx.update(layer, {f"log_{name}": np.full(shape, np.log(0.3), np.float32)})
    for copy in (layer, nnx.clone(layer), jax.tree.map(np.array, layer)):
        assert_close(getattr(copy, name), np.full(shape, 0.3))
    assert f" {name}=" not in re.sub(r"\x1b\[[\d;]*m", "", repr(layer))
    with pytest.raises(AttributeError, match=rf"{name} is learnable.*log_{name}\[...\] = "):
        setattr(layer, name, 0.5)
    with pytest.raises(AttributeError, match="learnable .* cannot change"):
        layer.learnable = ()


@pytest.mark.parametrize("as_array", [jnp.float32, np.array])
def test_a_starting_value_in_the_nnx_state_is_neither_read_nor_assigned(as_array):
    layer = lrnjax.nnx.LocalResponseNorm(alpha=as_array(1.0), learnable="alpha")
    assert nnx.to_pure_dict(nnx.state(layer)) == {"alpha": 1, "log_alpha": 0}
    nnx.update(layer, {"log_alpha": np.log(np.float32(3)), "alpha": 1.0})
    assert layer.alpha == pytest.approx(3)
    with pytest.raises(AttributeError, match="alpha is learnable"):
        layer.alpha = 2.0


def test_assigning_to_a_fixed_nnx_attribute_takes_effect():
    layer = lrnjax.nnx.LocalResponseNorm(3, alpha=2.0, beta=0.6, learnable="alpha")
    layer.k = 1.5
    assert_close(layer(X), oracle.lrn(X, 3, **CONSTANTS))


def test_gdns_exponents_may_be_nnx_params():
    exponents = {"alpha": 1.5, "epsilon": 0.7}
    variables = {name: nnx.Param(jnp.float32(value)) for name, value in exponents.items()}
    layer = lrnjax.nnx.GeneralizedDivisiveNorm(6, **variables)
    grads = nnx.jit(nnx.grad(lambda layer: jnp.vdot(layer(X), X)))(layer)
    wanted = oracle.gdn_step(X, X, np.eye(6) / 10, 1, **exponents)[1]
    for name in exponents:
        assert_close(grads[name].get_value(), wanted[name])


@pytest.mark.parametrize("kind", ["lrn", "divisive"])
def test_no_step_makes_the_output_or_gradients_invalid(kind):
    x = np.maximum(X, 0)
    x[0] = 0  # windows in which the scale is k alone
    params = jax.tree.map(np.asarray, start(kind))
    both = jax.jit(lambda params: step(in_linen(kind), params, x))
    for size, *signs in itertools.product((20.0, 3e38, np.inf), *[(-1, 0, 1)] * 3):
        stepped = {
            name: value + (sign and sign * size)
            for (name, value), sign in zip(params.items(), signs, strict=True)
        }
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(both(stepped))), signs


def test_a_zero_weight_has_no_gradient():
    layer = lrnjax.nnx.DivisiveNorm([1.0, 0.0, 2.0], learnable="weights")
    params, apply = pure(layer)
    y, gradients, _ = step(apply, params)
    assert_close(y, oracle.divisive(X, [1, 0, 2]))
    assert (np.asarray(gradients["log_weights"]) != 0).tolist() == [True, False, True]


@pytest.mark.parametrize("stored", [0.5, np.float64(0.5)])
def test_a_variable_may_be_a_plain_number(stored):
    y = linen.LocalResponseNorm(learnable="alpha").apply({"params": {"log_alpha": stored}}, X)
    assert_close(y, oracle.lrn(X, alpha=np.exp(0.5)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def descend(optimizer, loss, params, steps, target):
    def update(_, carry):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, target), state, params)
        return optax.apply_updates(params, updates), state

    with jax.numpy_dtype_promotion("standard"):  # which Optax needs
        return jax.lax.fori_loop(0, steps, update, (params, optimizer.init(params)))[0]


def test_beta_comes_back_from_its_bound():
    x = X[0, 0]
    layer = linen.LocalResponseNorm(alpha=1.0, learnable="beta", implementation="xla")
    variables, optimizer = {"params": {"log_beta": np.log(np.float32(0.75))}}, optax.adam(1e-2)

    def loss(variables, target):
        return jnp.sum((layer.apply(variables, x) - target) ** 2)

    for beta, steps, reached in [(4.0, 2_000, 3.0), (0.75, 20_000, 0.75)]:
        target = oracle.lrn(x, alpha=1.0, beta=beta).astype(np.float32)
        variables = descend(optimizer, loss, variables, steps, target)
        assert layer.apply(variables, method="constants")["beta"] == pytest.approx(reached, 1e-3)


def test_past_a_bound_only_a_gradient_that_leads_back_passes():
    layer = linen.LocalResponseNorm(learnable="beta")

    def beta(stored):
        return layer.apply({"params": {"log_beta": stored}}, method="constants")["beta"]

    @jax.jit
    def derivatives(stored, direction):
        value, pullback = jax.vjp(beta, stored)
        return value, *pullback(direction), jax.jvp(beta, (stored,), (direction,))[1]

    for stored, outward in [(2.0, 1), (-9.0, -1)]:
        # Descent goes against the gradient, so an outward gradient leads back in.
        value, *slopes = map(float, derivatives(np.float32(stored), np.float32(outward)))
        assert slopes == [outward * value, 0]
        assert list(map(float, derivatives(np.float32(stored), np.float32(-outward)))) == [
            value,
            0,
            0,
        ]


def test_forward_mode_and_second_derivatives(x64):
    x, g = X[0].astype(np.float64), G[0].astype(np.float64)
    params, apply = moved(start("lrn"), np.float64), in_linen("lrn")
    direction = jax.tree.map(lambda p: oracle.random(p.shape, np.float64), params)

    def loss(t, apply=apply):
        return (apply(jax.tree.map(lambda p, d: p + t * d, params, direction), x) * g).sum()

    h = 1e-3  # five points allow a step at which rounding does not matter
    values = [loss(i * h, lambda p, x: expected("lrn", p, x)) for i in range(-2, 3)]
    derivatives = [jax.jacfwd(loss), jax.hessian(loss), jax.grad(jax.grad(loss))]
    first, *second = jax.jit(lambda t: [f(t) for f in derivatives])(0.0)
    assert first == pytest.approx(np.dot([1, -8, 0, 8, -1], values) / (12 * h), rel=1e-5)
    curvature = np.dot([-1, 16, -30, 16, -1], values) / (12 * h**2)
    assert second == pytest.approx([curvature] * 2, rel=1e-5)


def test_gdn_keeps_its_constants_valid_and_lets_them_leave_their_bounds():
    x, layer = X[0, :, :, :2], linen.GeneralizedDivisiveNorm(beta_min=0.01)
    variables = {"params": {"gamma": np.full((2, 2), -0.5), "beta": np.full(2, -0.5)}}
    constants = layer.apply(variables, method="constants")
    np.testing.assert_array_equal(constants["gamma"], 0)
    np.testing.assert_allclose(constants["beta"], 0.01, rtol=1e-6)

    wanted = {"gamma": np.float32([[0.5, 0.25], [1, 0.75]]), "beta": np.float32([0.5, 2])}
    target = x / np.sqrt(wanted["beta"] + x**2 @ wanted["gamma"])

    def loss(variables, target):
        return jnp.mean(jnp.abs(layer.apply(variables, x) - target))

    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, 20_000), eps=1e-12)
    variables = descend(optimizer, loss, variables, 20_000, target)
    constants = layer.apply(variables, method="constants")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-2), constants, wanted)
