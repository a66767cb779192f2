"""How the CPU kernels are called: instruction sets, threads and memory."""

import concurrent.futures
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lrnjax
from lrnjax import _cpu as native
from tests import oracle

pytestmark = pytest.mark.usefixtures("on_cpu")
lrn = functools.partial(lrnjax.local_response_norm, implementation="native")


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("LRNJAX_ISA", "mmx")
    with pytest.raises(ValueError, match="LRNJAX_ISA must be one of .*'baseline', got 'mmx'"):
        lrn(jnp.ones(77))


def test_every_instruction_set_of_the_processor_is_offered():
    offered, info = native.instruction_sets(), Path("/proc/cpuinfo")
    assert offered[-1] == "baseline"
    if info.exists():  # only Linux lists the processor's features
        flags = set(info.read_text().split())
        needs = {"avx512": {"avx512f", "avx512dq", "avx512bw", "avx512vl"}, "avx2": {"avx2", "fma"}}
        assert offered[:-1] == [name for name, needed in needs.items() if needed <= flags]


def test_many_calls_at_once_finish():
    """More calls than XLA's pool has threads: from Python threads, devices and one program."""
    x = oracle.random((4, 300, 128))
    f = functools.partial(lrn, axis=1)
    program = jax.jit(lambda x: [f(x, alpha=alpha) for alpha in range(1, 9)])
    copies = [jax.device_put(x, device) for device in jax.devices("cpu")]
    expected = np.asarray(program(x)[-1])
    oracle.assert_close(expected, oracle.lrn(x, axis=1, alpha=8))
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        for y in pool.map(lambda x: np.asarray(program(x)[-1]), copies * 6, timeout=600):
            assert np.array_equal(y, expected)


@pytest.mark.parametrize(
    ("axis", "dtype"), [(1, "float32"), (3, "bfloat16"), ((2, 3), "bfloat16")], ids=str
)
def test_no_temporary(axis, dtype):
    x, scale = (jax.ShapeDtypeStruct((8, 32, 32, 32), d) for d in (dtype, "float32"))
    grad = functools.partial(lrnjax.local_response_norm_grad, axis=axis, implementation="native")
    l2 = functools.partial(lrnjax.l2_normalize, axis=axis, implementation="native")
    for f, args in [
        (functools.partial(lrn, axis=axis), [x]),
        (functools.partial(lrn, axis=axis, return_scale=True), [x]),
        (grad, [x, x]),
        (lambda x, g, scale: grad(x, g, scale=scale), [x, x, scale]),
        (
            lambda x, g: jax.vjp(functools.partial(lrn, axis=axis, cache_scale=False), x)[1](g),
            [x, x],
        ),
        (l2, [x]),
    ]:
        assert jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes < 1024
