"""What several test files do alike."""

import functools
import os
import subprocess
import sys

import jax
import pytest

import lrnjax
from tests import oracle

# These programs run on tiny arrays, so optimizing their machine code only costs time.
jit_quickly = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def with_gradients(function):
    """`(arguments, g)` to `function(**arguments)` and a dict of its gradients, compiled."""

    @jit_quickly
    def step(arguments, g):
        y, pullback = jax.vjp(lambda arguments: function(**arguments), arguments)
        return y, *pullback(g)

    return step


def on(*implementations):
    """Runs a test for each of these implementations that the default device has."""
    return pytest.mark.parametrize("implementation", implementations, indirect=True)


def each(names, **cases):
    """Runs a test for each implementation's own cases. Kernels compile quickly, so they get most.

    A kernel that refuses one of its cases fails the test.
    """
    for kernel in ("native", "pallas"):
        cases[kernel] = [*cases.get("kernels", ()), *cases.get(kernel, ())]
    cases.pop("kernels", None)
    rows = [(implementation, *case) for implementation, own in cases.items() for case in own]
    names = ("implementation", *names.split())
    return pytest.mark.parametrize(names, rows, indirect=["implementation"], ids=str)


def check_lrn(implementation, x, size, **kwargs):
    """Checks y, the scale and dx against the oracle. Returns y, dx.

    A kernel has separate code for y alone and for a recomputed scale, so that is checked too.
    """
    g = oracle.random(x.shape, x.dtype, seed=99)
    kwargs_of_call = kwargs | {"size": size, "implementation": implementation}
    f = functools.partial(lrnjax.local_response_norm, **kwargs_of_call)
    grad = functools.partial(lrnjax.local_response_norm_grad, **kwargs_of_call)

    @jit_quickly
    def run(x, g):
        y, scale = f(x, return_scale=True)
        if implementation not in ("native", "pallas"):
            return [y], scale, [grad(x, g, scale=scale)]
        dx = [jax.vjp(functools.partial(f, cache_scale=c), x)[1](g)[0] for c in (True, False)]
        return [f(x), y], scale, dx

    ys, scale, dxs = run(x, g)
    assert all(v.dtype == x.dtype for v in ys + dxs)
    assert scale.dtype == ("float64" if x.dtype == "float64" else "float32")
    expected = oracle.lrn_all(x, g, size, **kwargs)
    for results, wanted in zip((ys, [scale], dxs), expected, strict=True):
        for actual in results:
            oracle.assert_close(actual, wanted)
    return ys[0], dxs[0]


def check_l2(implementation, x, **kwargs):
    """Checks y, the norm and dx against the oracle. Returns y, dx."""
    g = oracle.random(x.shape, x.dtype, seed=99)
    f = functools.partial(lrnjax.l2_normalize, implementation=implementation, **kwargs)
    run = jit_quickly(lambda x, g: (f(x), f(x, return_norm=True)[1], *jax.vjp(f, x)[1](g)))
    y, norm, dx = run(x, g)
    assert y.dtype == dx.dtype == x.dtype
    for actual, expected in zip((y, norm, dx), oracle.l2_all(x, g, **kwargs), strict=True):
        oracle.assert_close(actual, expected)
    return y, dx


def run_python(code, *args, **environment):
    """Runs `code` in a new process, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
