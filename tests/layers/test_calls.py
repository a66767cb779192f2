"""What the layers compute, alone and under Flax's transformations."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lrnjax
from lrnjax import linen
from tests import oracle
from tests.layers.cases import (
    CONSTANTS,
    KEY,
    LAYERS,
    WEIGHTS,
    G,
    X,
    assert_trees_close,
    both_apis,
    every_layer,
    expected,
    gradients,
    make,
    moved,
    pure,
    run,
)
from tests.oracle import assert_close


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 4, "before": 3, "axis": 1, "reduction": "sum"},
        {"size": [3, 2], "axis": [1, 2]},
        lrnjax.conventions.torch(4, axis=1),
    ],
)
@both_apis
def test_fixed_lrn_has_no_variables(api, settings):
    settings = settings | CONSTANTS
    params, apply = pure(api.LocalResponseNorm(**settings))
    assert params == {}
    assert_close(apply(params, X), oracle.lrn(X, **settings))


@both_apis
def test_fixed_divisive_norm_has_no_variables(api):
    params, apply = pure(api.DivisiveNorm(WEIGHTS, beta=0.7, k=2, axis=(1, 2)))
    assert params == {}
    assert_close(apply(params, X), oracle.divisive(X, WEIGHTS, beta=0.7, k=2, axis=(1, 2)))


@both_apis
def test_global_response_norm_starts_as_the_identity_on_any_axis(api):
    channels = [4] if api is lrnjax.nnx else []
    params, apply = pure(api.GlobalResponseNorm(*channels, axis=1, spatial_axes=(3,)))
    np.testing.assert_array_equal(apply(params, X), X)
    params = moved(params)
    assert_close(apply(params, X), oracle.grn(X, **params, axis=1, spatial_axes=(3,)))


@pytest.mark.parametrize("kind", ["lrn", "l2", "pool", "divisive", "grn"])
@both_apis
def test_implementation_reaches_the_function(api, kind):
    layer = make(api, kind, implementation="native")
    with pytest.raises(ValueError, match="implementation='native' cannot run"):
        jax.jit(lambda x: run(layer, x)).trace(X).lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize(("api", "padding"), [(linen, "edge"), (lrnjax.nnx, "symmetric")])
def test_padding_reaches_divisive_norm(api, padding):
    y = run(api.DivisiveNorm([1.0, 0.0, 2.0], padding=padding))
    assert_close(y, oracle.divisive(X, [1, 0, 2], padding=padding))


@pytest.mark.parametrize("depthwise", [False, True])
@both_apis
def test_every_setting_reaches_gdn(api, depthwise):
    settings = {"alpha": 1.5, "epsilon": 0.7, "padding": "edge"}
    params, apply = pure(make(api, "gdn", kernel_size=(3, 2), depthwise=depthwise, **settings))
    params = moved(params)
    gamma, beta = (np.float64(params[name]) ** 2 for name in ("gamma", "beta"))
    assert_close(apply(params, X), oracle.gdn(X, gamma, beta, **settings))


@both_apis
def test_one_scale_for_all_channels(api):
    twenty = nn.initializers.constant(20)
    layer = api.L2Normalize(axis=(1, 3), use_scale=True, feature_axis=(), scale_init=twenty)
    params, apply = pure(layer)
    unit = oracle.l2(X, axis=(1, 3))
    assert_close(apply(params, X), 20 * unit)
    assert_close(gradients(apply, params, g=X)[0]["scale"], np.vdot(unit, X))


@both_apis
def test_every_setting_reaches_the_fused_lrn_pool(api):
    settings = lrnjax.conventions.torch(4, 2.0, 0.6, 1.5, axis=1)
    settings |= {"ceil_mode": True, "pool_first": True}
    settings |= {"window_shape": (2, 3), "strides": (2, 1), "padding": [(0, 0), (1, 0)]}
    params, apply = pure(api.LocalResponseNormPool(**settings))
    assert params == {}
    np.testing.assert_array_equal(apply(params, X), lrnjax.local_response_norm_pool(X, **settings))


@pytest.mark.parametrize("axis", [1, (1,)])
@both_apis
def test_the_scale_lies_along_the_norms_axis(api, axis):
    channels = [4] if api is lrnjax.nnx else []
    ramp = nn.initializers.constant(np.arange(4.0))
    y = run(api.L2Normalize(*channels, axis=axis, use_scale=True, scale_init=ramp))
    assert_close(y, oracle.l2(X, axis=1) * np.arange(4)[:, None, None])


def test_a_scaled_float16_zero_has_a_finite_gradient():
    zeros = np.zeros(3, np.float16)
    params, apply = pure(linen.L2Normalize(use_scale=True), zeros)
    np.testing.assert_array_equal(gradients(apply, params, zeros, zeros + 1)[1], 0)


def test_a_mask_leaves_positions_out_of_the_global_response():
    params = moved(pure(make(linen, "grn"))[0])
    x, mask = X.copy(), np.arange(4).reshape(4, 1, 1) < 3
    x[:, 3] = 1e6
    layer = make(lrnjax.nnx, "grn")
    nnx.update(layer, params)
    for y in (layer(x, mask=mask), make(linen, "grn").apply({"params": params}, x, mask=mask)):
        assert_close(y[:, :3], expected("grn", params, X[:, :3]))


@both_apis
def test_convnext_v2_parameters_load_in_their_own_shape(api):
    params, apply = pure(make(api, "grn"))
    params = moved(params)
    loaded = {name: value.reshape(1, 1, 1, -1) for name, value in params.items()}
    assert_close(apply(loaded, X), expected("grn", params))
    assert gradients(apply, loaded)[0]["gamma"].shape == (1, 1, 1, 6)
    with pytest.raises(ValueError, match=r"gamma must have shape \(6,\).* got \(2, 3\)"):
        apply(params | {"gamma": params["gamma"].reshape(2, 3)}, X)


@both_apis
def test_inverse_gdn_on_another_axis_starts_as_compressai_does(api):
    channels = [4] if api is lrnjax.nnx else []
    assert_close(
        run(api.GeneralizedDivisiveNorm(*channels, True, axis=1)), X * np.sqrt(1 + X**2 / 10)
    )


INITIALIZED = pytest.mark.parametrize(
    "kind, name", [("grn", "gamma"), ("grn", "beta"), ("pool", "bias"), ("l2", "scale")]
)


@INITIALIZED
def test_initializers_may_partition(kind, name):
    three = nn.initializers.constant(3)
    layer = make(linen, kind, **{f"{name}_init": nn.with_partitioning(three, ("model",))})
    params, apply = pure(layer)
    assert nn.get_partition_spec(params)[name] == P("model")
    assert_close(apply(params, X), expected(kind, nn.unbox(params)))

    with jax.set_mesh(jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])):
        layer = make(lrnjax.nnx, kind, **{f"{name}_init": nnx.with_partitioning(three, ("model",))})
    assert getattr(layer, name).get_value().sharding.spec == P("model")
    np.testing.assert_array_equal([getattr(layer, name).get_value(), params[name].value], 3)


@INITIALIZED
def test_only_a_custom_nnx_initializer_draws_a_key(kind, name):
    rngs, random = nnx.Rngs(0), {f"{name}_init": nnx.initializers.normal()}
    make(lrnjax.nnx, kind, rngs=rngs)
    layer = make(lrnjax.nnx, kind, rngs=rngs, **random)
    first = nnx.initializers.normal()(nnx.Rngs(0).params(), (6,))
    np.testing.assert_array_equal(getattr(layer, name)[...], first)
    assert pickle.loads(pickle.dumps(layer)) == layer
    with pytest.raises(TypeError, match=f"rngs must be given if {name}_init is random"):
        make(lrnjax.nnx, kind, **random)


# Values and types


@every_layer
def test_values_and_gradients(kind, x64):
    x, g = X[:2].astype(np.float64), G[:2].astype(np.float64)
    params, apply = pure(make(linen, kind, param_dtype=jnp.float64), x)
    params = moved(params)
    assert_close(apply(params, x), expected(kind, params, x))
    dparams, dx = gradients(apply, params, x, g)
    assert_close(dx, oracle.slope(lambda x: np.vdot(expected(kind, params, x), g), x), 1e-6)
    assert dparams.keys() == params.keys() != set()
    for name, gradient in dparams.items():

        def loss(value, name=name):
            return np.vdot(expected(kind, params | {name: value}, x), g)

        assert_close(gradient, oracle.slope(loss, params[name]), 1e-6)


@every_layer
def test_linen_and_nnx_agree_exactly(kind):
    results = []
    for api in (linen, lrnjax.nnx):
        params, apply = pure(make(api, kind))
        results.append((params, apply(moved(params), X), gradients(apply, moved(params))))
    jax.tree.map(np.testing.assert_array_equal, *results)


@pytest.mark.parametrize(
    "kind, given, dtype, result",
    [
        *((kind, jnp.bfloat16, jnp.float16, jnp.float16) for kind in LAYERS),
        # L2Normalize converts by itself. The other layers share LocalResponseNorm's way.
        *((kind, jnp.bfloat16, None, jnp.bfloat16) for kind in ("lrn", "l2")),
        *((kind, jnp.int32, None, jnp.float32) for kind in ("lrn", "l2")),
        *((kind, jnp.float32, jnp.bfloat16, jnp.bfloat16) for kind in ("lrn", "l2")),
        *((kind, jnp.bfloat16, jnp.float32, jnp.float32) for kind in ("lrn", "l2")),
    ],
)
def test_dtype_is_the_results_type_with_one_rounding(kind, given, dtype, result):
    x = (3 * X).astype(given)
    params, apply = pure(make(linen, kind, dtype=dtype), x)
    y = apply(moved(params), x)
    assert y.dtype == result
    assert_close(y, expected(kind, moved(params), x))


@every_layer
def test_sixteen_bit_variables_are_read_in_float32(kind):
    params, apply = pure(make(lrnjax.nnx, kind, param_dtype=jnp.bfloat16))
    assert_close(apply(moved(params), X), expected(kind, moved(params)))


@both_apis
def test_statistics_stay_float32(api):
    y, scale = run(api.LocalResponseNorm(3, **CONSTANTS, return_scale=True, dtype=jnp.float16))
    assert (y.dtype, scale.dtype) == (jnp.float16, jnp.float32)
    assert_close(scale, oracle.lrn_scale(X, 3, **CONSTANTS))
    y, norm = run(api.L2Normalize(return_norm=True, dtype=jnp.float16))
    assert (y.dtype, norm.dtype) == (jnp.float16, jnp.float32)
    assert_close(norm, oracle.l2_all(X, G)[1])


# Flax's combinators and transformations

# The other layers declare their variables as one of these does.
each_way_to_declare = pytest.mark.parametrize("kind", ["lrn", "grn", "gdn"])


@pytest.mark.parametrize("kind", ["lrn", "grn"])
def test_scan(kind):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return make(linen, kind, name="norm")(x), None

    stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    params = moved(stack.init(KEY, X, None).get("params", {}))
    _, apply = pure(make(linen, kind))

    def scanned(params, x):
        return stack.apply({"params": params}, x, None)[0]

    def unrolled(params, x):
        for i in range(3):
            x = apply({name: value[i] for name, value in params.get("norm", {}).items()}, x)
        return x

    assert_close(scanned(params, X), unrolled(params, X))
    assert_trees_close(gradients(scanned, params), gradients(unrolled, params))


@each_way_to_declare
def test_vmap_makes_an_ensemble(kind):
    name, settings = LAYERS[kind]
    mapped = nn.vmap(
        getattr(linen, name), variable_axes={"params": 0}, split_rngs={"params": True}
    )(**settings)
    xs = np.stack([X, G])
    params, apply = pure(mapped, xs)
    params = moved(params)
    for i, y in enumerate(apply(params, xs)):
        assert_close(y, expected(kind, {name: p[i] for name, p in params.items()}, xs[i]))


@each_way_to_declare
def test_nnx_vmap_and_scan(kind):
    stack = nnx.vmap(lambda: make(lrnjax.nnx, kind), in_axes=(), axis_size=2)()
    params = moved(nnx.to_pure_dict(nnx.state(stack)))
    nnx.update(stack, params)
    y = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(X, stack)
    first, second = ({name: p[i] for name, p in params.items()} for i in range(2))
    assert_close(y, expected(kind, second, expected(kind, first)))


@pytest.mark.parametrize(
    "how, kind",
    # The layers' own arithmetic: a logarithm's bounds, a root's, and the scale.
    [("explicit", "l2"), ("explicit", "gdn"), ("automatic", "l2"), ("shard_map", "lrn")],
)
def test_a_sharded_batch_needs_only_the_gradients_reduction(kind, how):
    params, apply = pure(make(lrnjax.nnx if how == "explicit" else linen, kind))
    params = moved(params)
    wanted = gradients(apply, params)

    axis_type = AxisType.Auto if how == "automatic" else AxisType.Explicit
    mesh = jax.make_mesh((8,), ("batch",), axis_types=(axis_type,), devices=jax.devices("cpu"))
    if how == "shard_map":
        apply = jax.shard_map(apply, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P("batch"))
    params = jax.device_put(params, NamedSharding(mesh, P()))
    x, g = jax.device_put((X, G), NamedSharding(mesh, P("batch")))
    with jax.set_mesh(mesh):
        forward = jax.jit(apply).lower(params, x).compile()
        backward = jax.jit(lambda *args: gradients(apply, *args)).lower(params, x, g).compile()
    assert_close(forward(params, x), expected(kind, params))
    assert_trees_close(backward(params, x, g), wanted)

    def collectives(program):
        names = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")
        return [name for name in names if name in program.as_text()]

    assert (collectives(forward), collectives(backward)) == ([], ["all-reduce"])
