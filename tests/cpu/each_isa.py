"""Runs a function on each instruction set that this machine has."""

import os
from unittest import mock

import jax

from lrnjax import _cpu

# The kernels are compiled already, so XLA need not optimize the little code around them.
QUICKLY = {"xla_backend_optimization_level": 0}


def on_each_isa(function, *args):
    """Yields each set's name, and `function(*args)` in NumPy. It is traced only once."""
    traced = jax.jit(function).trace(*args)
    for isa in _cpu.instruction_sets():
        with mock.patch.dict(os.environ, LRNJAX_ISA=isa):
            jax.clear_caches()  # the variable is read when a call is lowered
            lowered = traced.lower()
        assert f'isa = "{isa}"' in lowered.as_text()
        yield isa, jax.device_get(lowered.compile(QUICKLY)(*args))
    jax.clear_caches()
