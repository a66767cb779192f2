"""The calls that every transformation is tested on, each with a plain formula to compare with."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from tests import oracle

KERNELS, ON_CPU = ("native", "pallas"), ("native",)
CHANNELS = 8
SMALL = (2, 3, 2, CHANNELS)

# These programs run once on tiny arrays, so optimizing their machine code only costs time.
QUICKLY = {"xla_backend_optimization_level": 0}


class Case(NamedTuple):
    """`call(x, p, implementation)` and `plain(x, p)` take NHWC arrays and the `parameters` p."""

    call: Callable
    plain: Callable
    parameters: dict
    axes: tuple  # those along which one element affects another
    kernels: tuple = ()


def taps(length, size):
    """For each tap of a window, the matrix that shifts an axis by it."""
    return np.stack([np.eye(length, k=i - (size - 1) // 2) for i in range(size)])


def plain_divisive(x, weights, axes, beta, k):
    """y and the scale, from a matrix of taps for each axis."""
    energy = x * x
    for axis, size in zip(axes, weights.shape, strict=True):
        energy = jnp.tensordot(energy, taps(x.shape[axis], size).astype(x.dtype), (axis, 2))
        energy = jnp.moveaxis(energy, -1, axis)
    scale = k + jnp.tensordot(energy, weights, weights.ndim)
    return x * scale**-beta, scale


def lrn(sizes, axes, kernels, *, traced=False, return_scale=False, **options):
    constants = {"alpha": 2.0, "beta": 0.75, "k": 1.5}
    options |= {"size": sizes, "axis": axes, "return_scale": return_scale}

    def call(x, p, implementation):
        return lrnjax.local_response_norm(
            x, **constants | p, **options, implementation=implementation
        )

    def plain(x, p):
        alpha, beta, k = (constants | p).values()
        weights = jnp.full(sizes, alpha / int(np.prod(sizes)), x.dtype)
        y, scale = plain_divisive(x, weights, axes, beta, k)
        return (y, scale) if return_scale else y

    parameters = {name: np.float32(c) for name, c in constants.items()} if traced else {}
    return Case(call, plain, parameters, axes, kernels)


def l2(axes, kernels, *, return_norm=False):
    def call(x, p, implementation):
        return lrnjax.l2_normalize(
            x, axis=axes, return_norm=return_norm, implementation=implementation
        )

    def plain(x, p):
        norm = jnp.sqrt((x * x).sum(axes, keepdims=True))
        return (x / norm, norm) if return_norm else x / norm

    return Case(call, plain, {}, axes, kernels)


def plain_grn(x, p):
    gamma, beta = (p[name].reshape(1, 1, 1, -1) for name in ("gamma", "beta"))
    response = jnp.sqrt((x * x).sum((1, 2), keepdims=True))
    return gamma * x * response / (response.mean(3, keepdims=True) + 1e-6) + beta + x


def preferring(function, **options):
    """The `call` of a function that has no `implementation` argument."""

    def call(x, p, implementation):
        with lrnjax.prefer_implementation(implementation):
            return function(x, **p, **options)

    return call


def plain_gdn(x, p):
    return x / jnp.sqrt(p["beta"].reshape(1, 1, 1, -1) + (x * x) @ p["gamma"])


def plain_spatial_gdn(x, p):
    rows, columns = (taps(x.shape[a], n).astype(x.dtype) for a, n in [(1, 3), (2, 2)])
    energy = jnp.einsum("rhH,cwW,nHWj,rcji->nhwi", rows, columns, abs(x) ** 2.5, p["gamma"])
    return x / (1.5 + energy) ** 0.6


def plain_lcn(x, p):
    def band(axis, size):
        inside = taps(x.shape[axis], size).sum(0, x.dtype)
        return inside / inside.sum(1, keepdims=True)

    mean, square = (jnp.einsum("hH,wW,nHWc->nhwc", band(1, 3), band(2, 2), v) for v in (x, x * x))
    return (x - mean) / (jnp.sqrt(square - mean**2) + p["k"])


def lrn_pool(kernels, *, pool_first=False, **traced):
    pooling = {"window_shape": (3, 2), "strides": (2, 1), "padding": ((1, 1), (0, 1))}
    constants = {"alpha": 2.0, "k": 1.5}

    def call(x, p, implementation):
        options = {"relu": True, "pool_first": pool_first, "implementation": implementation}
        return lrnjax.local_response_norm_pool(x, 4, **constants | p, **pooling, **options)

    def max_pool(v):
        _, height, width, _ = v.shape
        v = jnp.pad(v, ((0, 0), *pooling["padding"], (0, 0)), constant_values=-np.inf)
        taps = itertools.product(range(3), range(2))
        return jnp.stack([v[:, i : i + height : 2, j : j + width] for i, j in taps]).max(0)

    def plain(x, p):
        u = jnp.maximum(x + p["bias"].reshape(1, 1, 1, -1), 0)
        weights = jnp.full(4, (constants | p)["alpha"] / 4, x.dtype)
        y = plain_divisive(max_pool(u) if pool_first else u, weights, (3,), 0.75, 1.5)[0]
        return y if pool_first else max_pool(y)

    parameters = {"bias": oracle.random(CHANNELS, seed=1), **traced}
    return Case(call, plain, parameters, (1, 2, 3), kernels)


# Windows are even, so that a backward pass that forgets to mirror them is wrong.
CASES = {
    "across": lrn((4,), (3,), KERNELS),
    "recomputed": lrn((4,), (3,), KERNELS, cache_scale=False),
    "within": lrn((3, 2), (1, 2), ON_CPU, return_scale=True),
    "traced": lrn((2,), (3,), ON_CPU, traced=True, return_scale=True, cache_scale=False),
    "l2": l2((3,), KERNELS),
    "l2_and_norm": l2((1, 2), ON_CPU, return_norm=True),
    "divisive": Case(
        lambda x, p, implementation: lrnjax.divisive_norm(
            x, **p, axis=(3, 1), implementation=implementation
        ),
        lambda x, p: plain_divisive(x, axes=(3, 1), **p)[0],
        {"weights": abs(oracle.random((2, 3))), "beta": np.float32(0.6), "k": np.float32(1.5)},
        (1, 3),
        ON_CPU,
    ),
    "grn": Case(
        lambda x, p, implementation: lrnjax.global_response_norm(
            x, **p, implementation=implementation
        ),
        plain_grn,
        {"gamma": oracle.random(CHANNELS, seed=1), "beta": oracle.random(CHANNELS, seed=2)},
        (1, 2, 3),
        ON_CPU,
    ),
    "gdn": Case(
        preferring(lrnjax.generalized_divisive_norm),
        plain_gdn,
        {"gamma": abs(oracle.random((CHANNELS,) * 2)), "beta": 1 + abs(oracle.random(CHANNELS))},
        (3,),
    ),
    "pool": lrn_pool(KERNELS),
    "pool_first": lrn_pool(ON_CPU, pool_first=True, alpha=np.float32(2)),
    "spatial_gdn": Case(
        preferring(lrnjax.generalized_divisive_norm, beta=1.5, alpha=2.5, epsilon=0.6),
        plain_spatial_gdn,
        {"gamma": abs(oracle.random((3, 2, CHANNELS, CHANNELS))) / 9},
        (1, 2, 3),
    ),
    "lcn": Case(
        preferring(lrnjax.local_contrast_norm, size=(3, 2)),
        plain_lcn,
        {"k": np.float32(0.5)},
        (1, 2),
    ),
}


# The core is generic, so its suites run on three cases: plain, with parameters, and pooled.
CORE = ("across", "traced", "pool")
OPERATORS = (*CORE, "l2_and_norm", "divisive", "grn", "gdn", "lcn")


def each(*names):
    return pytest.mark.parametrize("name", names)


def function(name, implementation):
    return functools.partial(CASES[name].call, implementation=implementation)


def on_its_kernel(name):
    """`function`, on the default device's kernel if the case has one, and otherwise on xla."""
    kernel = "native" if jax.default_backend() == "cpu" else "pallas"
    return function(name, kernel if kernel in CASES[name].kernels else "xla")


def with_gradients(f):
    """`(x, p, g)` to the results of `f`, `dx` and `dp`."""

    def step(x, p, g):
        results, pullback = jax.vjp(f, x, p)
        return results, *pullback(g)

    return step


def arguments(name, shape):
    """`x`, the parameters, and a random cotangent for each result.

    That of `y` leans towards `x`, or upwards if it is pooled, or a parameter's gradient would
    be a sum that cancels.
    """
    x, p = oracle.random(shape), CASES[name].parameters
    results, tree = jax.tree.flatten(_result_types(name, shape))
    g, *others = (oracle.random(r.shape, seed=i + 1) for i, r in enumerate(results))
    return x, p, tree.unflatten([g + (x if g.shape == shape else 2), *others])


@functools.cache
def _result_types(name, shape):
    x = jax.ShapeDtypeStruct(shape, "float32")
    return jax.eval_shape(CASES[name].plain, x, CASES[name].parameters)


def direction(name, shape):
    """One for `(x, p)` to move in."""
    point = np.empty(shape), CASES[name].parameters
    return jax.tree.map(lambda v: oracle.random(v.shape, seed=7 + v.size), point)


def run(f, *args):
    return jax.jit(f, compiler_options=QUICKLY)(*args)


def _float64(tree):
    return jax.tree.map(lambda v: np.asarray(v, np.float64), tree)


@functools.cache
def _compiled_formula(name):
    return jax.jit(with_gradients(CASES[name].plain), compiler_options=QUICKLY)


def formula_step(name, x, p, g):
    """The formula's results, `dx` and `dp` in float64. Every expected value comes from this."""
    with jax.enable_x64():
        return jax.device_get(_compiled_formula(name)(*_float64((x, p, g))))


def expected_step(name, shape):
    return formula_step(name, *arguments(name, shape))


def expected_slopes(name, shape, v, order=1):
    """The first or second derivative of `expected_step` as `(x, p)` moves along `v`."""
    x, p, g = arguments(name, shape)
    h, weights = (1e-6, (-0.5, 0, 0.5)) if order == 1 else (3e-5, (1, -2, 1))

    def step_at(t):
        moved = jax.tree.map(lambda z, v: z + t * v, _float64((x, p)), _float64(v))
        return formula_step(name, *moved, g)

    def difference(*values):
        return np.tensordot(weights, values, 1) / h**order

    return jax.tree.map(difference, step_at(-h), step_at(0), step_at(h))


def stacked(trees, axis=0):
    return jax.tree.map(lambda *v: np.stack(v, axis), *trees)


def summed(trees):
    return jax.tree.map(lambda *v: sum(v), *trees)


def multiples(tree, count):
    return [jax.tree.map(lambda v, c=c: v * c, tree) for c in np.linspace(1, 1.5, count, dtype="f")]


def assert_all_close(actual, expected):
    jax.tree.map(oracle.assert_close, actual, expected)


def kernel_calls(program):
    """For each call of a kernel in a lowered or compiled program, the shapes of its results."""
    text = program.as_text("hlo") if isinstance(program, jax.stages.Lowered) else program.as_text()
    calls = re.findall(r'= (.*) custom-call\(.*custom_call_target="(?:lrnjax|mosaic_gpu)', text)
    return [shapes(results) for results in calls]


def shapes(hlo):
    found = re.findall(r"\b(?:b?f|s|u)\d+\[([\d,]*)\]", hlo)
    return [tuple(int(n) for n in shape.split(",") if n) for shape in found]
