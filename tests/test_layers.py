import dataclasses
import inspect
import itertools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import assert_close

import lrnjax
from lrnjax import linen

KEY = jax.random.key(0)
X, G = oracle.random((8, 4, 3, 6)), oracle.random((8, 4, 3, 6), seed=1)
CONSTANTS = {"alpha": 2.0, "beta": 0.6, "k": 1.5}
WEIGHTS = np.array([[0.5, 2.0], [1.0, 0.25], [3.0, 0.125]])

# Class name and settings. Each but L2Normalize has variables.
LAYERS = {
    "lrn": ("LocalResponseNorm", {"size": 4, **CONSTANTS, "learnable": ("alpha", "beta", "k")}),
    "l2": ("L2Normalize", {"axis": (1, 3)}),
    "divisive": (
        "DivisiveNorm",
        {"weights": WEIGHTS, "axis": (3, 1), "learnable": ("weights", "beta", "k")},
    ),
    "grn": ("GlobalResponseNorm", {"epsilon": 0.5}),
}
every_layer = pytest.mark.parametrize("kind", LAYERS)
with_variables = pytest.mark.parametrize("kind", ["lrn", "divisive", "grn"])


@pytest.fixture(params=["linen", "nnx"])
def api(request):
    return getattr(lrnjax, request.param)


def make(api, kind, **changes):
    name, settings = LAYERS[kind]
    channels = [X.shape[-1]] if api is lrnjax.nnx and kind == "grn" else []
    return getattr(api, name)(*channels, **settings | changes)


def pure(layer, x=X):
    """A layer of either API as its parameters and a function of `(params, x)`."""
    if isinstance(layer, nn.Module):
        params = layer.init(KEY, x).get("params", {})
        return params, lambda params, x: layer.apply({"params": params}, x)

    def apply(params, x):
        copy = nnx.clone(layer)
        nnx.update(copy, params)
        return copy(x)

    return nnx.to_pure_dict(nnx.state(layer)), apply


def run(layer, x=X):
    params, apply = pure(layer, x)
    return apply(params, x)


def moved(params):
    """As after some training: a new GlobalResponseNorm is the identity, which tests little."""
    rng = np.random.default_rng(2)
    return jax.tree.map(lambda p: p + rng.normal(0, 0.3, p.shape).astype(p.dtype), params)


def expected(kind, params, x=X):
    params = {name: np.asarray(value, np.float64) for name, value in params.items()}
    if kind == "grn":
        return oracle.grn(x, **params, epsilon=0.5)
    if kind == "l2":
        return oracle.l2(x, axis=(1, 3))
    values = {name.removeprefix("log_"): np.exp(value) for name, value in params.items()}
    if kind == "lrn":
        return oracle.lrn(x, 4, **values)
    return oracle.divisive(x, **values, axis=(3, 1))


def gradients(apply, params, x=X, g=G):
    return jax.vjp(apply, params, x)[1](g)


def assert_trees_close(actual, wanted):
    # A parameter's gradient is a float32 sum of hundreds of terms that mostly cancel.
    jax.tree.map(lambda a, b: assert_close(a, b, 3e-5), actual, wanted)


# Settings


@pytest.mark.parametrize(
    "kind, function",
    [
        ("lrn", lrnjax.local_response_norm),
        ("l2", lrnjax.l2_normalize),
        ("divisive", lrnjax.divisive_norm),
        ("grn", lrnjax.global_response_norm),
    ],
)
def test_layers_have_their_functions_arguments_and_defaults(api, kind, function):
    fields = inspect.signature(type(make(api, kind)).__init__).parameters
    arguments = list(inspect.signature(function).parameters.values())[3 if kind == "grn" else 1 :]
    for argument in arguments:
        field = fields[argument.name]
        assert (field.default, field.kind) == (argument.default, argument.kind)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 4, "before": 3, "axis": 1, "reduction": "sum"},
        {"size": [3, 2], "axis": [1, 2]},
        lrnjax.conventions.torch(4),
    ],
)
def test_fixed_lrn_has_no_variables(api, settings):
    settings = settings | CONSTANTS
    params, apply = pure(api.LocalResponseNorm(**settings))
    assert params == {}
    assert_close(apply(params, X), oracle.lrn(X, **settings))


def test_fixed_divisive_norm_has_no_variables(api):
    params, apply = pure(api.DivisiveNorm(WEIGHTS, beta=0.7, k=2, axis=(1, 2)))
    assert params == {}
    assert_close(apply(params, X), oracle.divisive(X, WEIGHTS, beta=0.7, k=2, axis=(1, 2)))


def test_global_response_norm_starts_as_the_identity_on_any_axis(api):
    channels = [4] if api is lrnjax.nnx else []
    params, apply = pure(api.GlobalResponseNorm(*channels, axis=1, spatial_axes=(3,)))
    np.testing.assert_array_equal(apply(params, X), X)
    params = moved(params)
    assert_close(apply(params, X), oracle.grn(X, **params, axis=1, spatial_axes=(3,)))


def test_implementation_reaches_the_function(api):
    for name in ("conv", "xla"):
        params, apply = pure(api.LocalResponseNorm(implementation=name))
        assert ("convolution" in jax.jit(apply).lower(params, X).as_text()) == (name == "conv")


@every_layer
def test_layers_compare_by_value(api, kind):
    layer = make(api, kind)
    assert layer == make(api, kind) == pickle.loads(pickle.dumps(layer))
    assert hash(layer) == hash(make(api, kind))
    assert layer != make(api, kind, axis=2)
    assert layer != make(api, kind, dtype=jnp.float16)
    assert all(layer != make(api, other) for other in LAYERS if other != kind)


def test_spelling_does_not_affect_equality(api):
    one = api.DivisiveNorm(jnp.array([1.0, 2.0]), k=np.float32(2), learnable=["k", "weights"])
    other = api.DivisiveNorm([1, 2], k=2, learnable=("weights", "k"), param_dtype="float32")
    assert len({one, other}) == 1
    assert api.LocalResponseNorm(learnable="k") == api.LocalResponseNorm(learnable={"k"})


def test_layers_print_their_settings(api):
    text = repr(api.LocalResponseNorm(7, alpha=0.125, beta=0.5, k=3.0, axis=1)).replace(" ", "")
    for part in ("LocalResponseNorm", "size=7", "alpha=0.125", "beta=0.5", "k=3.0", "axis=1"):
        assert part in text


def test_nnx_layers_accept_rngs():
    assert make(lrnjax.nnx, "grn", rngs=nnx.Rngs(0)) == make(lrnjax.nnx, "grn")


# Values and types


@every_layer
def test_values_and_gradients(api, kind, x64):
    x, g = X.astype(np.float64), G.astype(np.float64)
    params, apply = pure(make(api, kind, param_dtype=jnp.float64), x)
    params = moved(params)
    assert_close(apply(params, x), expected(kind, params))
    for name, gradient in gradients(apply, params, x, g)[0].items():

        def loss(value, name=name):
            return np.vdot(expected(kind, params | {name: value}), g)

        assert_close(gradient, oracle.slope(loss, params[name]), 1e-6)


@every_layer
def test_linen_and_nnx_agree_exactly(kind):
    results = []
    for api in (linen, lrnjax.nnx):
        params, apply = pure(make(api, kind))
        results.append((params, apply(moved(params), X), gradients(apply, moved(params))))
    jax.tree.map(np.testing.assert_array_equal, *results)


@every_layer
@pytest.mark.parametrize(
    "given, dtype, result",
    [
        (jnp.bfloat16, None, jnp.bfloat16),
        (jnp.int32, None, jnp.float32),
        (jnp.float32, jnp.bfloat16, jnp.bfloat16),
        (jnp.bfloat16, jnp.float32, jnp.float32),
        (jnp.bfloat16, jnp.float16, jnp.float16),
    ],
)
def test_dtype_is_the_results_type_with_one_rounding(kind, given, dtype, result):
    x = (3 * X).astype(given)
    params, apply = pure(make(linen, kind, dtype=dtype), x)
    y = apply(moved(params), x)
    assert y.dtype == result
    assert_close(y, expected(kind, moved(params), x))


@with_variables
def test_sixteen_bit_variables_are_read_in_float32(api, kind):
    params, apply = pure(make(api, kind, param_dtype=jnp.bfloat16))
    assert_close(apply(moved(params), X), expected(kind, moved(params)))


def test_statistics_stay_float32(api):
    y, scale = run(api.LocalResponseNorm(3, **CONSTANTS, return_scale=True, dtype=jnp.float16))
    assert (y.dtype, scale.dtype) == (jnp.float16, jnp.float32)
    assert_close(scale, oracle.lrn_scale(X, 3, **CONSTANTS))
    y, norm = run(api.L2Normalize(return_norm=True, dtype=jnp.float16))
    assert (y.dtype, norm.dtype) == (jnp.float16, jnp.float32)
    assert_close(norm, oracle.l2_all(X, G)[1])


# Learnable constants


@pytest.mark.parametrize(
    "names", [names for n in (1, 2, 3) for names in itertools.combinations(CONSTANTS, n)]
)
def test_any_subset_is_learnable_and_starts_at_the_given_values(api, names):
    params, apply = pure(api.LocalResponseNorm(3, **CONSTANTS, learnable=names))
    assert set(params) == {f"log_{name}" for name in names}
    assert_close(apply(params, X), oracle.lrn(X, 3, **CONSTANTS))


def test_constants_reports_learned_and_fixed_values():
    wanted = pytest.approx({"alpha": 3.0, "beta": 0.75, "k": 1.0})
    params = {"log_alpha": jnp.log(3.0)}
    layer = linen.LocalResponseNorm(learnable="alpha")
    assert layer.apply({"params": params}, method="constants") == wanted
    layer = lrnjax.nnx.LocalResponseNorm(learnable="alpha")
    nnx.update(layer, params)
    assert layer.constants() == wanted


@pytest.mark.parametrize("kind", ["lrn", "divisive"])
@pytest.mark.parametrize("step", [20.0, 3e38, np.inf])
def test_no_step_makes_the_output_or_gradients_invalid(kind, step):
    x = np.maximum(X, 0)
    x[0] = 0  # windows in which the scale is k alone
    params, apply = pure(make(linen, kind))
    both = jax.jit(lambda params: (apply(params, x), gradients(apply, params, x)))
    for signs in itertools.product((-1, 0, 1), repeat=3):
        stepped = {
            name: value + (sign and sign * step)
            for (name, value), sign in zip(params.items(), signs, strict=True)
        }
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(both(stepped))), signs


def test_a_tiny_alpha_learns_at_a_relative_rate():
    x = 30 * X
    target = oracle.lrn(x, alpha=1e-2).astype(np.float32)
    layer = lrnjax.nnx.LocalResponseNorm(alpha=1e-4, learnable="alpha")

    @nnx.jit
    def step(layer):
        grads = nnx.grad(lambda layer: jnp.mean((layer(x) - target) ** 2))(layer)
        layer.log_alpha[...] -= 0.02 * grads["log_alpha"][...]

    for _ in range(100):
        step(layer)
    assert layer.constants()["alpha"] == pytest.approx(1e-2, rel=1e-3)


def test_a_zero_weight_stays_zero(api):
    params, apply = pure(api.DivisiveNorm([1.0, 0.0, 2.0], learnable="weights"))
    assert_close(apply(params, X), oracle.divisive(X, [1, 0, 2]))
    gradient = np.asarray(gradients(apply, params)[0]["log_weights"])
    assert (gradient != 0).tolist() == [True, False, True]


def test_settings_made_inside_jit_may_be_traced(api):
    def layers(value):
        fixed = api.LocalResponseNorm(3, alpha=value)
        learned = api.DivisiveNorm(value * jnp.arange(3.0), learnable="weights")
        return run(learned, run(fixed))

    assert_close(jax.jit(layers)(2.0), oracle.divisive(oracle.lrn(X, 3, alpha=2), [0, 2, 4]))


def test_gaussian_weights():
    weights = linen.gaussian_weights((4, 3), sigma=(1, 2))
    rows, columns = np.array([[-1], [0], [1], [2]]), np.array([-1, 0, 1])
    assert_close(weights / weights[1, 1], np.exp(-(rows**2) / 2 - columns**2 / 8))
    assert weights.sum() == pytest.approx(1)
    assert lrnjax.nnx.gaussian_weights(3, 1e-3).tolist() == [0, 1, 0]


# Flax's combinators and transformations


def test_sequential():
    first, second = {"size": 3, **CONSTANTS}, {"axis": 1}
    wanted = oracle.l2(np.maximum(oracle.lrn(X, **first), 0), **second)
    for api, sequential in [(linen, nn.Sequential), (lrnjax.nnx, lambda s: nnx.Sequential(*s))]:
        stack = sequential([api.LocalResponseNorm(**first), nn.relu, api.L2Normalize(**second)])
        assert_close(run(stack), wanted)


@every_layer
def test_remat(kind):
    name, settings = LAYERS[kind]
    params, plain = pure(make(linen, kind))
    _, rematerialized = pure(nn.remat(getattr(linen, name))(**settings))
    params = moved(params)
    assert_trees_close(gradients(rematerialized, params), gradients(plain, params))


@every_layer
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


@with_variables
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


@with_variables
def test_nnx_vmap_and_scan(kind):
    stack = nnx.vmap(lambda: make(lrnjax.nnx, kind), in_axes=(), axis_size=2)()
    params = moved(nnx.to_pure_dict(nnx.state(stack)))
    nnx.update(stack, params)
    y = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(X, stack)
    first, second = ({name: p[i] for name, p in params.items()} for i in range(2))
    assert_close(y, expected(kind, second, expected(kind, first)))


@with_variables
@pytest.mark.parametrize("how", ["explicit", "automatic", "shard_map"])
def test_a_sharded_batch_needs_only_the_gradients_reduction(api, kind, how):
    params, apply = pure(make(api, kind))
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


# Errors


@pytest.mark.parametrize(
    "kind, changes, error, message",
    [
        ("lrn", {"learnable": ("size",)}, ValueError, "learnable must be one of .*'size'"),
        ("lrn", {"learnable": True}, TypeError, "learnable must be a subset .* got True"),
        ("lrn", {"alpha": 0}, ValueError, "learnable alpha must start between .* got 0"),
        ("lrn", {"k": 0.0}, ValueError, "learnable k must start between .* got 0"),
        ("lrn", {"beta": -1}, ValueError, "learnable beta must start between .* got -1"),
        ("lrn", {"beta": 3}, ValueError, "learnable beta must start between 0.001 and 3"),
        ("lrn", {"alpha": np.nan}, ValueError, "alpha must be finite"),
        ("lrn", {"k": -1, "learnable": "alpha"}, ValueError, "k must be at least 0"),
        ("lrn", {"size": 0}, ValueError, "size must be at least 1"),
        ("lrn", {"dtype": jnp.int32}, TypeError, "dtype must be float16"),
        ("lrn", {"dtype": "nonsense"}, TypeError, "dtype must be float16"),
        ("grn", {"param_dtype": None}, TypeError, "param_dtype must be float16"),
        ("grn", {"axis": 4}, ValueError, "axis must be from -4 to 3"),
        ("divisive", {"learnable": "alpha"}, ValueError, "learnable must be one of 'weights'"),
        ("divisive", {"weights": -WEIGHTS}, ValueError, "weights .*0"),
        ("divisive", {"weights": -WEIGHTS, "learnable": ()}, ValueError, "weights .*(0|negative)"),
        ("divisive", {"weights": 0 * WEIGHTS}, ValueError, "largest of learnable weights"),
        ("divisive", {"weights": [[1, 2], [3]]}, TypeError, "weights must be an array"),
        ("divisive", {"weights": [1, 2]}, ValueError, "weights .*axis"),
    ],
)
def test_bad_settings(api, kind, changes, error, message):
    with pytest.raises(error, match=message):
        run(make(api, kind, **changes))


@every_layer
def test_complex_input_is_not_cast_to_dtype(api, kind):
    with pytest.raises(TypeError, match=r"x must .*complex64"):
        run(make(api, kind, dtype=jnp.float32), X.astype(np.complex64))


def test_wrong_num_features():
    with pytest.raises(ValueError, match=r"gamma must have shape \(6,\).* got \(5,\)"):
        lrnjax.nnx.GlobalResponseNorm(5)(X)
    with pytest.raises(TypeError, match="num_features must be an integer"):
        lrnjax.nnx.GlobalResponseNorm(2.5)


@pytest.mark.parametrize(
    "size, sigma, message",
    [(0, 1, "size must be at least 1"), (3, 0, "sigma must be greater"), (3, (1, 2), "sigma must")],
)
def test_bad_gaussian_weights(size, sigma, message):
    with pytest.raises(ValueError, match=message):
        linen.gaussian_weights(size, sigma)


def test_a_subclass_may_add_settings():
    class InLinen(linen.LocalResponseNorm):
        gain: np.ndarray = None

        def __call__(self, x):
            return super().__call__(x) * self.gain.reshape(1, 1, 1, -1)

    @dataclasses.dataclass(eq=False)
    class InNnx(lrnjax.nnx.LocalResponseNorm):
        gain: float = 1.0

        def __call__(self, x):
            return super().__call__(x) * self.gain

    expected = 2 * oracle.lrn(X, alpha=3.0)
    assert_close(InLinen(alpha=3.0, gain=np.full(6, 2, np.float32)).apply({}, X), expected)
    assert_close(InNnx(alpha=3.0, gain=2.0)(X), expected)
    assert InNnx(gain=2.0) != InNnx(gain=3.0)


@pytest.mark.parametrize("stored", [0.5, np.float64(0.5)])
def test_a_variable_may_be_a_plain_number(stored):
    y = linen.LocalResponseNorm(learnable="alpha").apply({"params": {"log_alpha": stored}}, X)
    assert_close(y, oracle.lrn(X, alpha=np.exp(0.5)))


def test_an_abstract_nnx_layer_differs_from_a_real_one():
    def make():
        return lrnjax.nnx.LocalResponseNorm(learnable="k")

    assert nnx.eval_shape(make) != make()
