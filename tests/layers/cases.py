"""The layers that these tests share, with float64 references."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import lrnjax
from tests import oracle
from tests.oracle import assert_close

KEY = jax.random.key(0)
X, G = oracle.random((8, 4, 3, 6)), oracle.random((8, 4, 3, 6), seed=1)
CONSTANTS = {"alpha": 2.0, "beta": 0.6, "k": 1.5}
WEIGHTS = np.array([[0.5, 2.0], [1.0, 0.25], [3.0, 0.125]])

# Class name and settings. Each has variables, and keeps the shape of X.
LAYERS = {
    "lrn": ("LocalResponseNorm", {"size": 4, **CONSTANTS, "learnable": ("alpha", "beta", "k")}),
    "l2": ("L2Normalize", {"axis": (1, 3), "use_scale": True, "feature_axis": -1}),
    "pool": (
        "LocalResponseNormPool",
        {"size": 3, **CONSTANTS, "use_bias": True, "relu": True, "learnable": ("alpha", "k")}
        | {"window_shape": (2, 1), "strides": (1, 1), "padding": "SAME"},
    ),
    "divisive": (
        "DivisiveNorm",
        {"weights": WEIGHTS, "axis": (3, 1), "learnable": ("weights", "beta", "k")},
    ),
    "grn": ("GlobalResponseNorm", {"epsilon": 0.5}),
    "gdn": ("GeneralizedDivisiveNorm", {"gamma_init": 0.5}),
}
every_layer = pytest.mark.parametrize("kind", LAYERS)
both_apis = pytest.mark.parametrize("api", [lrnjax.linen, lrnjax.nnx], ids=["linen", "nnx"])


def make(api, kind, **changes):
    name, settings = LAYERS[kind]
    if api is lrnjax.nnx and kind not in ("lrn", "divisive"):
        settings = settings | {"num_features": X.shape[-1]}
    return getattr(api, name)(**settings | changes)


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


def start(kind, **changes):
    """The variables of a new layer, which compiles nothing."""
    return nnx.to_pure_dict(nnx.state(make(lrnjax.nnx, kind, **changes)))


def in_linen(kind, **changes):
    """A function of `(params, x)`."""
    return lambda params, x: make(lrnjax.linen, kind, **changes).apply({"params": params}, x)


def moved(params, dtype=None):
    """As after some training: a new GlobalResponseNorm is the identity, which tests little."""
    rng = np.random.default_rng(2)

    def move(p):
        return np.asarray(np.float64(p) + rng.uniform(0.05, 0.5, p.shape), dtype or p.dtype)

    return jax.tree.map(move, params)


def expected(kind, params, x=X):
    x = np.asarray(x, np.float64)
    params = {name: np.asarray(value, np.float64) for name, value in params.items()}
    if kind == "grn":
        return oracle.grn(x, **params, epsilon=0.5)
    if kind == "l2":
        return params["scale"] * oracle.l2(x, axis=(1, 3))
    if kind == "pool":
        learned = {name: np.exp(params[f"log_{name}"]) for name in ("alpha", "k")}
        y = oracle.lrn(np.maximum(x + params["bias"], 0), 3, **CONSTANTS | learned)
        return np.maximum(y, np.concatenate([y[:, 1:], y[:, -1:]], 1))
    if kind == "gdn":
        gamma, beta = (params[name] ** 2 - 2.0**-36 for name in ("gamma", "beta"))
        return x / np.sqrt(beta + x**2 @ gamma)
    values = {name.removeprefix("log_"): np.exp(value) for name, value in params.items()}
    if kind == "lrn":
        return oracle.lrn(x, 4, **values)
    return oracle.divisive(x, **values, axis=(3, 1))


def step(apply, params, x=X, g=G):
    """y, and the gradients of `params` and `x`, from one compiled program."""

    @jax.jit
    def both(params, x, g):
        y, pullback = jax.vjp(apply, params, x)
        return y, *pullback(g)

    return both(params, x, g)


def assert_trees_close(actual, wanted):
    # A parameter's gradient is a float32 sum of hundreds of terms that mostly cancel.
    jax.tree.map(lambda a, b: assert_close(a, b, 3e-5), actual, wanted)
