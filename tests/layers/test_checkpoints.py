"""The layers' variables are a stored format. A failure here means old checkpoints break."""

import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import lrnjax
from tests import oracle

X = np.random.default_rng(0).normal(size=(2, 4, 5, 3)).astype(np.float32)

FORMAT = {
    "lrn": {"log_alpha": (), "log_beta": (), "log_k": ()},
    "divisive": {"log_weights": (3, 2), "log_beta": (), "log_k": ()},
    "grn": {"gamma": (3,), "beta": (3,)},
    "gdn": {"gamma": (3, 3), "beta": (3,)},
    "l2": {"scale": (3,)},
    "pool": {"bias": (3,)},
}


def layers(api, **common):
    sized = common | ({"num_features": 3} if api is lrnjax.nnx else {})
    return {
        "lrn": api.LocalResponseNorm(3, learnable=("alpha", "beta", "k"), **common),
        "divisive": api.DivisiveNorm(
            np.ones((3, 2)), axis=(1, 2), learnable=("weights", "beta", "k"), **common
        ),
        "grn": api.GlobalResponseNorm(**sized),
        "gdn": api.GeneralizedDivisiveNorm(**sized),
        "l2": api.L2Normalize(use_scale=True, **sized),
        "pool": api.LocalResponseNormPool(alpha=2.0, use_bias=True, relu=True, **sized),
    }


class LinenModel(nn.Module):
    param_dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x):
        for name, layer in layers(lrnjax.linen, param_dtype=self.param_dtype, parent=None).items():
            x = layer.copy(name=name)(x)
        return x


class NnxModel(nnx.Module):
    def __init__(self, param_dtype=jnp.float32):
        for name, layer in layers(lrnjax.nnx, param_dtype=param_dtype).items():
            setattr(self, name, layer)

    def __call__(self, x):
        for name in FORMAT:
            x = getattr(self, name)(x)
        return x


def fresh_linen(**settings):
    return LinenModel(**settings).init(jax.random.key(0), X)["params"]


def fresh_nnx(**settings):
    return nnx.to_pure_dict(nnx.state(NnxModel(**settings)))


def run_linen(params):
    return LinenModel().apply({"params": params}, X)


def run_nnx(params):
    model = NnxModel()
    nnx.update(model, params)
    return model(X)


def through_msgpack(params, template, directory):
    return serialization.from_bytes(template, serialization.to_bytes(params))


def through_orbax(params, template, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "checkpoint", params)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "checkpoint", template)


@pytest.mark.parametrize("fresh", [fresh_linen, fresh_nnx])
@pytest.mark.parametrize("param_dtype", [jnp.float32, jnp.bfloat16])
def test_names_shapes_and_types(fresh, param_dtype):
    params = jax.eval_shape(lambda: fresh(param_dtype=param_dtype))
    assert jax.tree.map(lambda p: p.shape, params) == FORMAT
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype(param_dtype)}


@pytest.mark.parametrize(
    "round_trip, saver, loader, run",
    [
        (through_msgpack, fresh_linen, fresh_nnx, run_nnx),
        (through_orbax, fresh_nnx, fresh_linen, run_linen),
    ],
    ids=["linen to nnx", "nnx to linen"],
)
def test_round_trip(round_trip, saver, loader, run, tmp_path):
    rng = np.random.default_rng(1)
    trained = jax.tree.map(
        lambda p: np.array(p + rng.normal(0, 0.3, p.shape), p.dtype), jax.device_get(saver())
    )
    restored = round_trip(trained, loader(), tmp_path)
    jax.tree.map(np.testing.assert_array_equal, restored, trained)
    np.testing.assert_array_equal(run(restored), run_linen(trained))
    assert np.abs(run(restored) - run(loader())).max() > 0.01


def test_nnx_state_round_trip_through_orbax(tmp_path):
    trained, restored = NnxModel(), NnxModel()
    nnx.update(trained, jax.tree.map(lambda p: np.array(np.asarray(p) + 0.25), nnx.state(trained)))
    nnx.update(restored, through_orbax(nnx.state(trained), nnx.state(restored), tmp_path))
    assert restored.lrn == trained.lrn != NnxModel().lrn
    np.testing.assert_array_equal(restored(X), trained(X))


@pytest.mark.parametrize("run", [run_linen, run_nnx])
def test_meaning_of_the_stored_numbers(run):
    """Natural logarithms, and for GDN square roots, whatever the layer's starting values."""
    weights = np.array([[0.5, 2.0], [1.0, 0.25], [3.0, 0.125]], np.float32)
    gamma, beta = np.float32([[1, -2, 0.5], [0.25, 0, -1]])
    roots = np.float32([[1, 0.5, 0], [2, 0.25, -3], [0, 1.5, 0.75]])  # a negative one is clipped
    params = {
        "lrn": {"log_alpha": np.log(6.0), "log_beta": np.log(0.4), "log_k": np.log(2.0)},
        "divisive": {"log_weights": np.log(weights), "log_beta": np.log(0.3), "log_k": np.log(0.5)},
        "grn": {"gamma": gamma, "beta": beta},
        "gdn": {"gamma": roots, "beta": np.array([2.0, 0.5, -1.0])},
        "l2": {"scale": gamma},
        "pool": {"bias": beta},
    }
    y = lrnjax.local_response_norm(X, 3, alpha=6.0, beta=0.4, k=2.0)
    y = lrnjax.divisive_norm(y, weights, beta=0.3, k=0.5, axis=(1, 2))
    y = np.asarray(lrnjax.global_response_norm(y, gamma, beta))
    y = y / np.sqrt(np.float32([4, 0.25, 1e-6]) + y**2 @ np.maximum(roots, 0) ** 2)
    y = gamma * y / np.linalg.norm(y, axis=-1, keepdims=True)
    y = lrnjax.local_response_norm_pool(np.maximum(y + beta, 0), alpha=2.0)
    params = jax.tree.map(lambda p: jnp.asarray(p, jnp.float32), params)
    np.testing.assert_allclose(run(params), y, rtol=3e-6, atol=3e-6)


@pytest.mark.parametrize(
    "layer, name, low, high",
    [
        ("lrn", "alpha", 1e-12, 1e12),
        ("lrn", "beta", 1e-3, 3),
        ("lrn", "k", 1e-8, 1e8),
        ("divisive", "weights", 0, 1e12),
        ("divisive", "beta", 1e-3, 3),
        ("divisive", "k", 1e-8, 1e8),
    ],
)
def test_ranges(layer, name, low, high):
    for stored, expected in [(-math.inf, low), (math.inf, high)]:
        params = {key: np.full(shape, stored, np.float32) for key, shape in FORMAT[layer].items()}
        constants = layers(lrnjax.linen)[layer].apply({"params": params}, method="constants")
        np.testing.assert_allclose(constants[name], expected, rtol=3e-6)


def test_a_zero_weight_is_stored_as_a_finite_number():
    layer = lrnjax.nnx.DivisiveNorm([1, 0, math.e], learnable="weights")
    np.testing.assert_array_equal(layer.log_weights[...], [0, -8192, 1])


def test_weights_given_as_a_jax_array_are_not_in_the_nnx_state():
    layer = lrnjax.nnx.DivisiveNorm(jnp.ones(2), learnable="weights")
    assert list(nnx.state(layer)) == ["log_weights"] and len(jax.tree.leaves(layer)) == 1


def test_gdn_stores_the_roots_of_its_values_plus_a_pedestal():
    layer = lrnjax.nnx.GeneralizedDivisiveNorm(2, gamma_init=0.25)
    np.testing.assert_array_equal(layer.gamma[...], [[0.5, 2**-18], [2**-18, 0.5]])
    np.testing.assert_array_equal(layer.beta[...], [1, 1])
    layer.gamma[...] = jnp.float32([[2**-17, 2**-18], [0, 3]])
    np.testing.assert_array_equal(layer.constants()["gamma"], [[3 * 2**-36, 0], [0, 9]])


@pytest.mark.parametrize("api", [lrnjax.linen, lrnjax.nnx])
def test_the_optional_variables(api):
    def start(layer):
        if api is lrnjax.nnx:
            return nnx.to_pure_dict(nnx.state(layer))
        return layer.lazy_init(jax.random.key(0), jax.ShapeDtypeStruct(X.shape, X.dtype))["params"]

    def assert_stored(layer, **wanted):
        check = functools.partial(np.testing.assert_allclose, rtol=1e-6, strict=True)
        jax.tree.map(check, start(layer), jax.tree.map(np.float32, wanted))

    assert_stored(api.L2Normalize(use_scale=True, feature_axis=()), scale=1)
    pool = api.LocalResponseNormPool(alpha=2.0, k=3.0, learnable=("alpha", "beta", "k"))
    assert_stored(pool, log_alpha=np.log(2), log_beta=np.log(0.75), log_k=np.log(3))

    sized = {"num_features": 3} if api is lrnjax.nnx else {}
    for depthwise, identity in [(False, np.eye(3)), (True, np.ones((1, 3)))]:
        gamma = np.full((3, 4, *identity.shape), 2.0**-18)
        gamma[1, 1][identity == 1] = 0.5
        settings = {"gamma_init": 0.25, "kernel_size": (3, 4), "depthwise": depthwise}
        layer = api.GeneralizedDivisiveNorm(**settings, **sized)
        assert_stored(layer, gamma=gamma, beta=np.ones(3))


def test_old_checkpoints_load_after_fusing_unless_layers_are_numbered_by_position():
    """The advice in docs/layers.md."""

    def separate():
        return [nn.relu, lrnjax.linen.LocalResponseNorm(alpha=2.0), pool]

    def pool(x):
        return nn.max_pool(x, (3, 3), (2, 2))

    def fused():
        return [lrnjax.linen.LocalResponseNormPool(alpha=2.0, relu=True)]

    def sequential(block):
        return nn.Sequential([nn.Dense(3), *block(), nn.Dense(2)])

    class Compact(nn.Module):
        block: Callable

        @nn.compact
        def __call__(self, x):
            x = nn.Dense(3)(x)
            for layer in self.block():
                x = layer(x)
            return nn.Dense(2)(x)

    def names(model):
        return list(jax.eval_shape(model.init, jax.random.key(0), X)["params"])

    assert names(Compact(separate)) == names(Compact(fused))
    assert names(sequential(separate)) == ["layers_0", "layers_4"] != names(sequential(fused))

    def padded():
        return [*fused(), jax.nn.identity, jax.nn.identity]

    shapes = jax.eval_shape(sequential(separate).init, jax.random.key(0), X)
    old = jax.tree.map(lambda p: oracle.random(p.shape), shapes)
    y, new_y = jax.jit(lambda: [sequential(block).apply(old, X) for block in (separate, padded)])()
    oracle.assert_close(new_y, y)

    def nnx_names(*block):
        model = nnx.Sequential(*block, lrnjax.nnx.GlobalResponseNorm(3))
        return list(nnx.state(model)["layers"])

    one = lrnjax.nnx.LocalResponseNormPool(relu=True)
    old_names = nnx_names(nnx.relu, lrnjax.nnx.LocalResponseNorm(), pool)
    assert nnx_names(one) != old_names == nnx_names(one, jax.nn.identity, jax.nn.identity)
