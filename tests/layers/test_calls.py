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
    in_linen,
    make,
    moved,
    pure,
    run,
    start,
    step,
)
from tests.oracle import assert_close


@pytest.mark.parametrize(
    ("api", "settings"),
    [
        (linen, {"size": 4, "before": 3, "axis": 1, "reduction": "sum"}),
        (lrnjax.nnx, {"size": [3, 2], "axis": [1, 2]}),
    ],
)
def test_fixed_lrn_has_no_variables(api, settings):
    settings = settings | CONSTANTS
    params, apply = pure(api.LocalResponseNorm(**settings))
    assert params == {}
    assert_close(apply(params, X), oracle.lrn(X, **settings))


@both_apis
def test_fixed_divisive_norm_has_no_variables(api):
    settings = {"beta": 0.7, "k": 2, "axis": (1, 2), "padding": "edge"}
    params, apply = pure(api.DivisiveNorm(WEIGHTS, **settings))
    assert params == {}
    assert_close(apply(params, X), oracle.divisive(X, WEIGHTS, **settings))


@both_apis
def test_global_response_norm_starts_as_the_identity_on_any_axis(api):
    channels = [4] if api is lrnjax.nnx else []
    params, apply = pure(api.GlobalResponseNorm(*channels, axis=1, spatial_axes=(3,)))
    np.testing.assert_array_equal(apply(params, X), X)
    params = moved(params)
    assert_close(apply(params, X), oracle.grn(X, **params, axis=1, spatial_axes=(3,)))


@both_apis
def test_global_response_norm_needs_its_spatial_axes_below_rank_4(api):
    params = moved(start("grn"))
    with pytest.raises(ValueError, match=r"spatial_axes is required.*spatial_axes=\(0, 1\)"):
        jax.vmap(pure(make(api, "grn"))[1], (None, 0))(params, X)
    _, apply = pure(make(api, "grn", spatial_axes=(0, 1)), X[0])
    assert_close(apply(params, X[0]), expected("grn", params)[0])


@pytest.mark.parametrize("kind", ["lrn", "l2", "pool", "divisive", "grn"])
def test_implementation_reaches_the_function(kind):
    apply = jax.jit(in_linen(kind, implementation="native"))
    with pytest.raises(ValueError, match="implementation='native' cannot run"):
        apply.trace(start(kind), X).lower(lowering_platforms=("tpu",))


def test_cache_scale_reaches_the_function():
    def saved_arrays(cache_scale):
        layer = linen.LocalResponseNorm(cache_scale=cache_scale).bind({})
        pullback = jax.eval_shape(lambda x: jax.vjp(layer, x)[1], X)
        return sum(leaf.size == X.size for leaf in jax.tree.leaves(pullback))

    assert (saved_arrays(True), saved_arrays(False)) == (2, 1)


@pytest.mark.parametrize(("api", "depthwise"), [(linen, False), (lrnjax.nnx, True)])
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
    if api is linen:
        assert_close(step(apply, params, g=X)[1]["scale"], np.vdot(unit, X))


@both_apis
def test_every_setting_reaches_the_fused_lrn_pool(api):
    settings = lrnjax.conventions.torch(4, 2.0, 0.6, 1.5, axis=1)
    settings |= {"ceil_mode": True, "pool_first": True}
    settings |= {"window_shape": (2, 3), "strides": (2, 1), "padding": [(0, 0), (1, 0)]}
    params, apply = pure(api.LocalResponseNormPool(**settings))
    assert params == {}
    np.testing.assert_array_equal(apply(params, X), lrnjax.local_response_norm_pool(X, **settings))


@pytest.mark.parametrize(
    ("window_shape", "pooled"), [(3, (7, 3, 3)), ((3,), (7, 7, 3)), ([3, 3, 3], (3, 3, 3))]
)
@both_apis
def test_the_pool_has_a_stride_of_2_on_each_axis_of_its_window(api, window_shape, pooled):
    layer = api.LocalResponseNormPool(window_shape=window_shape)
    call = layer.bind({}) if api is linen else layer
    y = jax.eval_shape(lambda x: call(x), jax.ShapeDtypeStruct((7, 7, 7, 4), np.float32))
    assert y.shape == (*pooled, 4)


@pytest.mark.parametrize(("api", "axis"), [(linen, (1,)), (lrnjax.nnx, 1)])
def test_the_scale_lies_along_the_norms_axis(api, axis):
    channels = [4] if api is lrnjax.nnx else []
    ramp = nn.initializers.constant(np.arange(4.0))
    y = run(api.L2Normalize(*channels, axis=axis, use_scale=True, scale_init=ramp))
    assert_close(y, oracle.l2(X, axis=1) * np.arange(4)[:, None, None])


def test_a_scaled_float16_zero_has_a_finite_gradient():
    zeros = np.zeros(3, np.float16)
    variables = {"params": {"scale": np.ones(3, np.float32)}}
    *_, dx = step(linen.L2Normalize(use_scale=True).apply, variables, zeros, zeros + 1)
    np.testing.assert_array_equal(dx, 0)


def test_a_mask_leaves_positions_out_of_the_global_response():
    params = moved(start("grn"))
    x, mask = X.copy(), np.arange(4).reshape(4, 1, 1) < 3
    x[:, 3] = 1e6
    layer = make(lrnjax.nnx, "grn")
    nnx.update(layer, params)
    for y in (layer(x, mask=mask), make(linen, "grn").apply({"params": params}, x, mask=mask)):
        assert_close(np.asarray(y)[:, :3], expected("grn", params, X[:, :3]))


@both_apis
def test_convnext_v2_parameters_load_in_their_own_shape(api):
    params, apply = pure(make(api, "grn"))
    params = moved(params)
    loaded = {name: value.reshape(1, 1, 1, -1) for name, value in params.items()}
    assert_close(apply(loaded, X), expected("grn", params))
    gradient = jax.eval_shape(jax.grad(lambda params: apply(params, X).sum()), loaded)
    assert gradient["gamma"].shape == (1, 1, 1, 6)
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
def test_values_and_gradients(kind):
    x, g = X[:2].astype(np.float64), G[:2].astype(np.float64)
    params = moved(start(kind), np.float64)
    with jax.enable_x64():
        y, dparams, dx = step(in_linen(kind, param_dtype=jnp.float64), params, x, g)
    assert_close(y, expected(kind, params, x))
    assert_close(dx, oracle.slope(lambda x: np.vdot(expected(kind, params, x), g), x), 1e-6)
    assert dparams.keys() == params.keys() != set()
    for name, gradient in dparams.items():

        def loss(value, name=name):
            return np.vdot(expected(kind, params | {name: value}, x), g)

        assert_close(gradient, oracle.slope(loss, params[name]), 1e-6)


@every_layer
def test_linen_and_nnx_have_the_same_start_and_run_the_same_program(kind):
    (params, one), (other_params, other) = (pure(make(api, kind)) for api in (linen, lrnjax.nnx))
    jax.tree.map(np.testing.assert_array_equal, params, other_params)
    assert str(jax.make_jaxpr(one)(params, X)) == str(jax.make_jaxpr(other)(params, X))


def test_dtype_is_the_results_type_with_one_rounding():
    # L2Normalize converts by itself. The other layers share LocalResponseNorm's way.
    cases = [(kind, "bfloat16", "float16", "float16") for kind in LAYERS]
    for kind in ("lrn", "l2"):
        cases += [(kind, "bfloat16", None, "bfloat16"), (kind, "int32", None, "float32")]
        cases += [
            (kind, "float32", "bfloat16", "bfloat16"),
            (kind, "bfloat16", "float32", "float32"),
        ]
    # Sixteen-bit variables must be read in float32, or the float32 results would be off.
    inputs = [
        (moved(start(kind), jnp.bfloat16), (3 * X).astype(given)) for kind, given, _, _ in cases
    ]
    calls = [in_linen(kind, dtype=dtype) for kind, _, dtype, _ in cases]
    ys = jax.jit(lambda inputs: [f(*args) for f, args in zip(calls, inputs, strict=True)])(inputs)
    for (kind, *_, result), args, y in zip(cases, inputs, ys, strict=True):
        assert y.dtype == result
        assert_close(y, expected(kind, *args))


def test_float64_stays_float64_where_explicit_dtypes_are_allowed():
    x, usual = X[:1] / np.float64(3), jax.config.jax_explicit_x64_dtypes
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    try:
        layers = {kind: make(lrnjax.nnx, kind, param_dtype=jnp.float64) for kind in LAYERS}
        fixed = lrnjax.nnx.DivisiveNorm(WEIGHTS / 3, axis=(1, 2))
        call_each = jax.jit(lambda layers, x: ({k: f(x) for k, f in layers.items()}, fixed(x)))
        ys, y_fixed = call_each(layers, jnp.asarray(x, jnp.float64))
    finally:
        jax.config.update("jax_explicit_x64_dtypes", usual)
    assert {y.dtype for y in (*ys.values(), y_fixed)} == {np.dtype(np.float64)}
    assert_close(y_fixed, oracle.divisive(x, WEIGHTS / 3, axis=(1, 2)))
    assert_close(ys["lrn"], oracle.lrn(x, 4, **CONSTANTS))
    assert_close(ys["gdn"], x / np.sqrt(1 + x**2 / 2))
    for kind, layer in layers.items():
        assert_close(ys[kind], expected(kind, nnx.to_pure_dict(nnx.state(layer)), x))


@both_apis
def test_statistics_stay_float32(api):
    y, scale = run(api.LocalResponseNorm(3, **CONSTANTS, return_scale=True, dtype=jnp.float16))
    assert (y.dtype, scale.dtype) == (jnp.float16, jnp.float32)
    assert_close(scale, oracle.lrn_scale(X, 3, **CONSTANTS))
    y, norm = run(api.L2Normalize(return_norm=True, dtype=jnp.float16))
    assert (y.dtype, norm.dtype) == (jnp.float16, jnp.float32)
    assert_close(norm, oracle.l2_all(X, G)[1])


# Flax's combinators and transformations

# LRN, GRN and GDN each declare their variables in their own way, and the others as one of these.


def test_scan():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return make(linen, "lrn", name="norm")(x), None

    stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    params = moved(jax.jit(stack.init)(KEY, X, None)["params"])

    def scanned(params, x):
        return stack.apply({"params": params}, x, None)[0]

    def unrolled(params, x):
        for i in range(2):
            x = in_linen("lrn")({name: value[i] for name, value in params["norm"].items()}, x)
        return x

    assert_trees_close(step(scanned, params), step(unrolled, params))


@pytest.mark.parametrize("kind", ["grn", "gdn"])
def test_vmap_makes_an_ensemble(kind):
    name, settings = LAYERS[kind]
    mapped = nn.vmap(
        getattr(linen, name), variable_axes={"params": 0}, split_rngs={"params": True}
    )(**settings)
    xs = np.stack([X, G])
    variables = moved(jax.jit(mapped.init)(KEY, xs))
    for i, y in enumerate(np.asarray(jax.jit(mapped.apply)(variables, xs))):
        params = {name: p[i] for name, p in variables["params"].items()}
        assert_close(y, expected(kind, params, xs[i]))


@pytest.mark.parametrize("kind", ["lrn", "gdn"])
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
    [("explicit", "l2"), ("explicit", "gdn"), ("shard_map", "lrn")],
)
def test_a_sharded_batch_needs_only_the_gradients_reduction(kind, how):
    params, apply = pure(make(lrnjax.nnx if how == "explicit" else linen, kind))
    params = moved(params)
    wanted = step(apply, params)

    mesh = jax.make_mesh(
        (8,), ("batch",), axis_types=(AxisType.Explicit,), devices=jax.devices("cpu")
    )
    if how == "shard_map":
        apply = jax.shard_map(apply, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P("batch"))
    params = jax.device_put(params, NamedSharding(mesh, P()))
    x, g = jax.device_put((X, G), NamedSharding(mesh, P("batch")))
    with jax.set_mesh(mesh):
        program = jax.jit(lambda *args: step(apply, *args)).lower(params, x, g).compile()
    assert_trees_close(program(params, x, g), wanted)
    assert_close(wanted[0], expected(kind, params))
    names = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")
    assert [name for name in names if name in program.as_text()] == ["all-reduce"]
