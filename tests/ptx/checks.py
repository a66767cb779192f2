"""Compares the Pallas back ends with the oracle, where there is no GPU to run them.

`run(f, *args)` calls a back end's function for `run.target`, in the emulator. The other arguments
are the public function's. The cotangent is random, times `gain`, and `close` compares `y`.
"""

import dataclasses
import functools

import jax
import numpy as np

import lrnjax
from benchmarks.counts.absent_gpu import as_if_present
from lrnjax._core import steps
from lrnjax._core.dispatch import Request
from lrnjax._ops.l2 import pallas as l2_pallas
from lrnjax._ops.lrn import pallas as lrn_pallas
from lrnjax._ops.pool import pallas as pool_pallas
from lrnjax._ops.pool.api import BACKENDS as POOL_BACKENDS
from tests import oracle
from tests.gpu.calls import describe

# Each is a kernel of its own. The scale is not saved, saved, read back, or computed again.
LRN_PASSES = ("forward", "saving", "cached", "recomputing")
STRONG = {"alpha": 2.0, "k": 1.5}  # so that the window's sum matters
# `scale**-beta` overflows float32, or underflows it, where `y` and `dx` do not.
POWERS_OUT_OF_RANGE = [
    ([4e-9, 0, -8e-9, 12e-9], {"alpha": 1e-4, "beta": 2.0, "k": 0.0, "gain": 1e-10}),
    ([3e6, 0, -6e6, 9e6], {"alpha": 1.0, "beta": 3.0, "k": 1.0, "gain": 1e10}),
    ([1e-5, 0, -2e-5, 3e-5], {"alpha": 5e29, "beta": -2.0, "k": 0.0, "gain": 1e-10}),
]


def cotangent(result, gain=1):
    return (oracle.random(result.shape, seed=1) * np.float32(gain)).astype(result.dtype)


def random_bias(channels):
    return oracle.random((channels,), seed=2)


def passes(run, backend, op, x):
    """`forward(save)` and `backward(residuals, g)`, which check their results' types."""
    with as_if_present(run.gpu):
        assert backend.refusal(op, x, run.target) is None

    def forward(save):
        y, residuals = run(functools.partial(backend.forward, op, save=save), x)
        types = [(v.shape, v.dtype) for v in op.result_types(x)]
        assert [(v.shape, v.dtype) for v in (y, *residuals)] == (types if save else types[:1])
        return y, residuals

    def backward(residuals, g):
        wrt = frozenset(op.parameters)
        f = functools.partial(backend.backward, op, wrt=wrt)
        gradients, dx = run(f, x, residuals, g)
        assert gradients.keys() == wrt
        assert dx.dtype == x.dtype
        return gradients, dx

    return forward, backward


def check_lrn(run, x, names=LRN_PASSES, *, gain=1, close=oracle.assert_close, **kwargs):
    kwargs = STRONG | kwargs
    op = describe(lrnjax.local_response_norm, x, **kwargs)
    forward, backward = passes(run, lrn_pallas, op, x)
    g = cotangent(x, gain)
    y, scale, dx = oracle.lrn_all(x, g, **kwargs)
    with np.errstate(over="ignore"):
        scale = scale.astype(np.float32)
    for name in names:
        match name:
            case "forward":
                close(forward(save=False)[0], y)
            case "saving":
                actual_y, (actual_scale,) = forward(save=True)
                close(actual_y, y)
                np.testing.assert_allclose(actual_scale, scale, rtol=1e-6)
            case _:
                residuals = {"cached": (scale,), "recomputing": ()}[name]
                oracle.assert_close(backward(residuals, g)[1], dx)


def run_l2(run, x, g, **kwargs):
    """y, the norm and dx."""
    op = describe(lrnjax.l2_normalize, x, **kwargs)
    forward, backward = passes(run, l2_pallas, op, x)
    y, residuals = forward(save=True)
    return np.asarray(y), np.asarray(residuals[0]), np.asarray(backward(residuals, g)[1])


def check_l2(run, x, **kwargs):
    g = cotangent(x)
    results = run_l2(run, x, g, **kwargs)
    for actual, expected in zip(results, oracle.l2_all(x, g, **kwargs), strict=True):
        oracle.assert_close(actual, expected)


def describe_pool(x, **kwargs):
    """The `Op`, with the bias's values."""
    op = describe(lrnjax.local_response_norm_pool, x, **kwargs)
    return dataclasses.replace(op, bias=kwargs.get("bias"))


def check_pool(run, x, *, save=True, gain=1, close=oracle.assert_close, **kwargs):
    """With `save` it checks the backward pass too, and that the residuals are those of `xla`."""
    kwargs = STRONG | kwargs
    op = describe_pool(x, **kwargs)
    forward, backward = passes(run, pool_pallas, op, x)
    y, residuals = forward(save)
    g = cotangent(y, gain)
    expected_y, expected = oracle.lrn_pool_step(x, g, **kwargs)
    close(y, expected_y)
    if not save:
        return
    for actual, residual in zip(residuals, xla_residuals(op, x, run.target), strict=True):
        np.testing.assert_array_equal(actual, residual)
    gradients, dx = backward(residuals, g)
    for name, gradient in (gradients | {"x": dx}).items():
        oracle.assert_close(gradient, expected[name])


def xla_residuals(op, x, target):
    """As a call gets them: through `steps.run`, which brings in the fallback for extreme values."""
    operands, tree = jax.tree.flatten((op, np.float32(x), ()))
    call = steps.Call("forward", Request(POOL_BACKENDS, "xla", required=True), wrt=(), tree=tree)
    return jax.jit(functools.partial(steps.run, call, POOL_BACKENDS["xla"], target))(*operands)[1:]
