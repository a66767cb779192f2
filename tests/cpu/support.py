"""What the tests of the CPU kernels do alike."""

import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from lrnjax import _cpu
from tests import oracle

# The kernels are compiled already, so XLA need not optimize the little code around them.
QUICKLY = {"xla_backend_optimization_level": 0}


def on_each_isa(function, *calls):
    """Yields each instruction set of this machine, and a list of the results of `calls` on it.

    A call is a tuple of arguments. They all go through one program.
    """
    traced_once = jax.jit(function)
    for isa in _cpu.instruction_sets():
        # The variable is read when a call is lowered, so each set needs a function of its own.
        with mock.patch.dict(os.environ, LRNJAX_ISA=isa):
            lowered = jax.jit(lambda *args: traced_once(*args)).lower(*calls[0])
        assert f'isa = "{isa}"' in lowered.as_text()
        program = lowered.compile(QUICKLY)
        yield isa, [jax.device_get(program(*args)) for args in calls]


def gradients(function, inputs, g, names):
    """Those of `function(**inputs)` for the inputs with these names."""
    wanted = {name: inputs[name] for name in names}
    return jax.vjp(lambda wanted: function(**inputs | wanted), wanted)[1](g)[0]


def statistic_of(dtype):
    return np.float64 if dtype == "float64" else np.float32


def with_extremes(shape, dtype):
    """Mostly zeros and ordinary numbers, and a few whose squares overflow or underflow float32."""
    rng = np.random.default_rng(0)
    x = oracle.random(shape) * (rng.random(shape) < 0.3)
    if dtype != "float16":
        x.flat[rng.integers(x.size, size=12)] = [1e25, -1e-25, 3e-22] * 4
    return x.astype(jnp.dtype(dtype))
