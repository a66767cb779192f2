"""How the layers are built, checked, compared and copied."""

import dataclasses
import inspect
import pickle
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lrnjax
from lrnjax import linen
from tests import oracle
from tests.layers.cases import (
    LAYERS,
    WEIGHTS,
    G,
    X,
    both_apis,
    every_layer,
    expected,
    make,
    run,
    start,
)
from tests.oracle import assert_close
from tests.support import run_python


@pytest.mark.parametrize(
    "kind, function",
    [
        ("lrn", lrnjax.local_response_norm),
        ("l2", lrnjax.l2_normalize),
        ("divisive", lrnjax.divisive_norm),
        ("grn", lrnjax.global_response_norm),
        ("pool", lrnjax.local_response_norm_pool),
        ("gdn", lrnjax.generalized_divisive_norm),
    ],
)
@both_apis
def test_layers_have_their_functions_arguments_and_defaults(api, kind, function):
    fields = inspect.signature(type(make(api, kind)).__init__).parameters
    per_call = {"x", "bias", "mask"} | ({"gamma", "beta"} if kind in ("grn", "gdn") else set())
    for name, argument in inspect.signature(function).parameters.items():
        if name not in per_call:
            assert fields[name].default == argument.default
            assert fields[name].kind <= argument.kind  # positional, if it is in the function


@every_layer
@both_apis
def test_help_describes_every_field(api, kind):
    cls = type(make(api, kind))
    described = cls.__doc__.split("Attributes:" if api is linen else "Args:")[1]
    for name in inspect.signature(cls.__init__).parameters.keys() - {"self", "parent", "name"}:
        assert re.search(rf"\b{name}[,:]", described), name
        assert name in cls.__annotations__


@every_layer
@both_apis
def test_layers_compare_by_value(api, kind):
    layer = make(api, kind)
    assert layer == make(api, kind) == pickle.loads(pickle.dumps(layer))
    assert hash(layer) == hash(make(api, kind))
    assert layer != make(api, kind, axis=(1, 2) if kind == "divisive" else 2)
    assert layer != make(api, kind, dtype=jnp.float16)
    assert all(layer != make(api, other) for other in LAYERS if other != kind)


@both_apis
def test_spelling_does_not_affect_equality(api):
    one = api.DivisiveNorm(jnp.array([1.0, 2.0]), k=np.float32(2), learnable=["k", "weights"])
    other = api.DivisiveNorm([1, 2], k=2, learnable=("weights", "k"), param_dtype="float32")
    assert len({one, other}) == 1
    assert api.LocalResponseNorm(learnable="k") == api.LocalResponseNorm(learnable={"k"})


@both_apis
def test_layers_print_their_settings(api):
    text = repr(api.LocalResponseNorm(7, alpha=0.125, beta=0.5, k=3.0, axis=1)).replace(" ", "")
    for part in ("LocalResponseNorm", "size=7", "alpha=0.125", "beta=0.5", "k=3.0", "axis=1"):
        assert part in text


def test_nnx_layers_accept_rngs():
    assert make(lrnjax.nnx, "grn", rngs=nnx.Rngs(0)) == make(lrnjax.nnx, "grn")


@both_apis
def test_settings_made_inside_jit_may_be_traced(api):
    def layers(value):
        fixed = api.LocalResponseNorm(3, alpha=value)
        learned = api.DivisiveNorm(value * jnp.arange(3.0), learnable="weights")
        with pytest.raises(TypeError, match="epsilon must be a static number"):
            api.L2Normalize(epsilon=value)
        return run(learned, run(fixed))

    assert_close(jax.jit(layers)(2.0), oracle.divisive(oracle.lrn(X, 3, alpha=2), [0, 2, 4]))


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
        ("lrn", {"reduction": "avg"}, ValueError, "reduction must be one of .*'avg'"),
        ("lrn", {"before": 4}, ValueError, "before must be less than size"),
        ("lrn", {"size": (3, 3)}, ValueError, "size must be an int, or 1 of them"),
        ("lrn", {"axis": (1, 1)}, ValueError, "axis must not repeat"),
        ("lrn", {"axis": 10**12}, ValueError, "axis must be from"),
        ("lrn", {"return_scale": 1}, TypeError, "return_scale must be a static True or False"),
        ("lrn", {"implementation": "cuda"}, ValueError, "implementation must be one of"),
        ("l2", {"epsilon": -1}, ValueError, "epsilon must be at least 0"),
        ("l2", {"feature_axis": None}, ValueError, "feature_axis must say where the channels"),
        ("l2", {"axis": (), "feature_axis": None}, ValueError, "feature_axis must say where"),
        ("l2", {"feature_axis": (1, 2)}, TypeError, "feature_axis must be an integer"),
        ("l2", {"feature_axis": 1.5}, TypeError, "feature_axis must be an integer"),
        ("l2", {"scale_init": 20}, TypeError, "scale_init must be an initializer.* got 20"),
        ("pool", {"learnable": "bias"}, ValueError, "learnable must be one of 'alpha'"),
        ("pool", {"k": 0}, ValueError, "learnable k must start between .* got 0"),
        ("pool", {"size": 0}, ValueError, "size must be at least 1"),
        ("pool", {"strides": (0, 1)}, ValueError, "strides must be at least 1"),
        ("pool", {"strides": (1, 1, 1)}, ValueError, "strides must"),
        ("pool", {"window_shape": (2, 2, 2, 2)}, ValueError, "window_shape must"),
        ("pool", {"window_shape": (3, 2.0)}, TypeError, "window_shape must be an integer"),
        ("pool", {"window_shape": 2**40}, ValueError, "window_shape must hold fewer"),
        ("pool", {"axis": -2}, ValueError, "needs 2 axes after axis=-2"),
        ("pool", {"use_bias": "yes"}, TypeError, "use_bias must be a static True or False"),
        ("pool", {"padding": "FULL"}, ValueError, "padding must"),
        ("pool", {"axis": (1, 2)}, TypeError, "axis must be an integer"),
        ("pool", {"relu": nn.relu}, TypeError, "relu must be a static True or False"),
        ("pool", {"bias_init": None}, TypeError, "bias_init must be an initializer"),
        ("grn", {"axis": 1, "spatial_axes": (1, 2)}, ValueError, "must not include axis=1"),
        ("grn", {"epsilon": np.inf}, ValueError, "epsilon must be finite"),
        ("grn", {"gamma_init": 0.1}, TypeError, "gamma_init must be an initializer"),
        ("gdn", {"inverse": 192}, TypeError, "inverse must be a static True or False"),
        ("gdn", {"epsilon": 1e-6}, ValueError, "epsilon is an exponent.* beta that stabilizes"),
        ("gdn", {"alpha": (1, 2)}, TypeError, "alpha must be a real scalar"),
        ("gdn", {"kernel_size": (3, 0)}, ValueError, "kernel_size must be at least 1, got 0"),
        ("gdn", {"depthwise": True}, ValueError, "kernel_size must give a window if depthwise"),
        ("gdn", {"padding": "SAME"}, ValueError, "padding must be one of 'zeros'"),
        ("gdn", {"beta_min": -1}, ValueError, "beta_min must be at least 0"),
        ("gdn", {"gamma_init": nn.initializers.ones}, TypeError, "gamma_init must be a real"),
        ("divisive", {"padding": "SAME"}, ValueError, "padding must be one of"),
        ("divisive", {"k": -1, "learnable": ()}, ValueError, "k must be at least 0"),
        ("divisive", {"weights": "gaussian"}, TypeError, "weights must be an array, got str"),
        ("divisive", {"learnable": "alpha"}, ValueError, "learnable must be one of 'weights'"),
        ("divisive", {"weights": -WEIGHTS}, ValueError, "weights .*0"),
        ("divisive", {"weights": -WEIGHTS, "learnable": ()}, ValueError, "weights .*(0|negative)"),
        ("divisive", {"weights": 0 * WEIGHTS}, ValueError, "largest of learnable weights"),
        ("divisive", {"weights": [[1, 2], [3]]}, TypeError, "weights must be an array"),
        ("divisive", {"weights": [1, 2]}, ValueError, "weights .*axis"),
        ("divisive", {"weights": np.ma.masked_less(WEIGHTS, 1)}, TypeError, "not be a masked"),
    ],
)
def test_bad_settings_are_refused_when_the_layer_is_built(kind, changes, error, message):
    for api in (linen, lrnjax.nnx):
        with pytest.raises(error, match=message):
            make(api, kind, **changes)


def test_a_bad_setting_is_refused_after_an_equal_good_one():
    linen.LocalResponseNorm((3, 3), axis=(1, 2))
    with pytest.raises(TypeError, match="size must be an integer"):
        linen.LocalResponseNorm((3.0, 3), axis=(1, 2))


def test_settings_that_only_some_inputs_suit_are_accepted():
    assert linen.LocalResponseNorm((3, 3), axis=(4, -1), k=1e300).k == 1e300
    assert linen.LocalResponseNormPool(window_shape=(999, 999, 999), axis=0).axis == 0
    assert linen.LocalResponseNormPool(101, window_shape=9, implementation="plain").size == 101
    assert linen.GeneralizedDivisiveNorm(kernel_size=(3, 3), axis=3).axis == 3


@pytest.mark.parametrize("kind", ["lrn", "pool", "grn", "gdn"])
@both_apis
def test_an_axis_that_the_input_lacks_is_refused_in_the_call(api, kind):
    layer = make(api, kind, axis=4)
    with pytest.raises(ValueError, match="axis must be from -4 to 3"):
        run(layer)


@pytest.mark.slow
def test_import_loads_no_framework_and_building_a_linen_layer_starts_no_back_end():
    """So a model may be defined before `jax.distributed.initialize`."""
    code = "import sys, lrnjax\n"
    code += "assert not {'flax', *lrnjax.conventions.__all__} & set(sys.modules)\n"
    for name, settings in LAYERS.values():
        settings = settings | {"weights": [[1.0]]} if "weights" in settings else settings
        code += f"lrnjax.linen.{name}(**{settings})\n"
    assert run_python(code + "print('built')", JAX_PLATFORMS="absent") == "built\n"


@every_layer
@both_apis
def test_complex_input_is_not_cast_to_dtype(api, kind):
    with pytest.raises(TypeError, match=r"x must .*complex64"):
        run(make(api, kind, dtype=jnp.float32), X.astype(np.complex64))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [(kind, {}) for kind in LAYERS] + [("divisive", {"learnable": ()})],
    ids=str,
)
def test_an_eager_call_needs_no_implicit_transfer(kind, changes):
    layer, x = make(lrnjax.nnx, kind, dtype=jnp.float32, **changes), jnp.asarray(X, jnp.float16)
    with jax.transfer_guard("disallow"):
        y = layer(x)
    assert_close(y, expected(kind, start(kind), x))


def test_wrong_num_features():
    with pytest.raises(ValueError, match=r"gamma must have shape \(6,\).* got \(5,\)"):
        lrnjax.nnx.GlobalResponseNorm(5)(X)
    with pytest.raises(TypeError, match="num_features must be an integer"):
        lrnjax.nnx.GlobalResponseNorm(2.5)
    for kind, name in [("pool", "bias"), ("l2", "scale"), ("gdn", "gamma")]:
        with pytest.raises(ValueError, match=rf"{name} must .*\(6,.*\(5,"):
            make(lrnjax.nnx, kind, num_features=5)(X)
        with pytest.raises(TypeError, match="num_features must be .* got None"):
            make(lrnjax.nnx, kind, num_features=None)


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


def test_an_abstract_nnx_layer_differs_from_a_real_one():
    def make():
        return lrnjax.nnx.LocalResponseNorm(learnable="k")

    assert nnx.eval_shape(make) != make()


@pytest.mark.parametrize("learnable", ["k", "weights"])
def test_a_layer_built_under_nnx_vmap_keeps_no_tracer(learnable):
    @nnx.vmap
    def build(v):
        return lrnjax.nnx.DivisiveNorm([v, 1.0, 2 * v], k=v, learnable=learnable)

    stack = build(jnp.array([0.5, 3.0]))
    loaded = pickle.loads(pickle.dumps(stack))  # a tracer does not pickle
    assert loaded == stack and hash(loaded) == hash(stack)
    ys = nnx.jit(nnx.vmap(lambda layer: layer(X)))(loaded)
    assert_close(ys, np.stack([oracle.divisive(X, [v, 1, 2 * v], k=v) for v in (0.5, 3)]))


def test_a_setting_may_be_an_nnx_param():
    alpha = nnx.Param(jnp.float32(2))
    shared = lrnjax.nnx.LocalResponseNorm(alpha=alpha)
    learned = lrnjax.nnx.LocalResponseNorm(alpha=alpha, learnable="alpha")
    in_linen = linen.LocalResponseNorm(alpha=alpha)
    assert (list(nnx.state(shared)), list(nnx.state(learned))) == (["alpha"], ["log_alpha"])

    alpha[...] += 1
    assert_close(shared(nnx.Param(jnp.asarray(X))), oracle.lrn(X, alpha=3))
    slope = nnx.jit(nnx.grad(lambda layer: jnp.vdot(layer(X), G)))(shared)["alpha"].get_value()
    assert_close(slope, oracle.slope(lambda a: np.vdot(oracle.lrn(X, alpha=a), G), 3), 3e-5)
    for layer in (learned, in_linen):  # these took its value
        assert_close(run(layer), oracle.lrn(X, alpha=2))
