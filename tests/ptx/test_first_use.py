"""The check before a kernel's first use passes the real kernels, and fails a shifted window."""

import dataclasses
import functools

import jax
import pytest

import lrnjax
from lrnjax._core import autodiff, compare
from lrnjax._ops.lrn import pallas as lrn_pallas

CALLS = {
    "lrn": (lrnjax.local_response_norm, {}, "float32"),
    "lrn, channels first": (lrnjax.local_response_norm, {"axis": 1}, "bfloat16"),
    "l2": (lrnjax.l2_normalize, {}, "float16"),
    "l2, channels first": (lrnjax.l2_normalize, {"axis": 1}, "float32"),
    "pool": (lrnjax.local_response_norm_pool, {}, "bfloat16"),
    "pooling first": (
        lrnjax.local_response_norm_pool,
        {"pool_first": True},
        "float32",
    ),
}


def fault(run, monkeypatch, name):
    function, kwargs, dtype = CALLS[name]
    x = jax.ShapeDtypeStruct((32, 64, 27, 64), dtype)
    backends, op = autodiff.describe(function, x, kwargs)
    op, x = backends["pallas"].probe(op, x)
    example = compare.make_example(backends["xla"], op, x.shape, jax.devices("cpu")[0])

    def emulated(backend, device, cache):
        def both_passes(*args, target):
            return jax.device_get(compare._both_passes(backend, target, cache, *args))

        return functools.partial(run, both_passes)

    monkeypatch.setattr(compare, "_runner", emulated)
    return compare.fault(backends["pallas"], example, dtype)


@pytest.mark.parametrize("name", CALLS)
def test_each_kernel_passes(run, monkeypatch, name):
    assert fault(run, monkeypatch, name) is None


def test_a_shifted_window_fails(run, monkeypatch):
    right = lrn_pallas._formula
    monkeypatch.setattr(
        lrn_pallas, "_formula", lambda op: dataclasses.replace(right(op), before=2, after=1)
    )
    assert "y differs" in fault(run, monkeypatch, "lrn")
