"""What the tests of the CPU kernels do alike."""

import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from lrnjax import _cpu
from lrnjax._cpu import loader
from tests import oracle

# The kernels are compiled already, so XLA need not optimize the little code around them.
QUICKLY = {"xla_backend_optimization_level": 0}


def on_each_isa(function, *calls):
    """Yields each instruction set of this machine, and a list of the results of `calls` on it.

    A call is a tuple of arguments. All calls and all sets go through one program, so that XLA
    compiles the code around the kernels once.
    """
    traced_once, exports = jax.jit(function), {}
    allowed = [jax.export.DisabledSafetyCheck.custom_call(loader.TARGET)]
    for isa in _cpu.instruction_sets():
        # The variable is read when a call is lowered, so each set needs a function of its own.
        export = jax.export.export(
            jax.jit(lambda *args: traced_once(*args)), platforms=["cpu"], disabled_checks=allowed
        )
        with mock.patch.dict(os.environ, LRNJAX_ISA=isa):
            exports[isa] = export(*calls[0])

    lowered = jax.jit(lambda *args: {isa: e.call(*args) for isa, e in exports.items()}).lower(
        *calls[0]
    )
    assert set(re.findall(r'isa = "(\w+)"', lowered.as_text())) == set(exports)
    program = lowered.compile(QUICKLY)
    results = [jax.device_get(program(*args)) for args in calls]
    for isa in exports:
        yield isa, [result[isa] for result in results]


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
