"""What several test files do alike."""

import contextlib
import functools
import os
import subprocess
import sys

import jax
import pytest

import lrnjax
from tests import oracle

# What each kernel leaves to `xla`. Any other refusal fails the test.
EXPECTED_REFUSALS = {
    "native": ["at most 2 axes", "axes must be adjacent", "1 or 2 axes", "the last axes of x"],
    "pallas": [
        "along one axis",
        "size of at most 32",
        "needs float32, bfloat16 or float16",
        "not JAX arrays",
        "weighted windows",
        "adjacent axes",
        "at most 8192",
        "channels on the last axis",
        "pools over 2 axes",
        "window_shape and strides of at most",
    ],
}


@contextlib.contextmanager
def skip_if_refused(implementation):
    try:
        yield
    except ValueError as error:
        if any(reason in str(error) for reason in EXPECTED_REFUSALS.get(implementation, [])):
            pytest.skip(str(error))
        raise


def check_lrn(implementation, x, size, **kwargs):
    """Checks y, the scale, and dx both cached and recomputed, against the oracle. Returns y, dx."""
    g = oracle.random(x.shape, x.dtype, seed=99)
    f = functools.partial(
        lrnjax.local_response_norm, size=size, implementation=implementation, **kwargs
    )

    @jax.jit
    def run(x, g):
        dx = [jax.vjp(functools.partial(f, cache_scale=c), x)[1](g)[0] for c in (True, False)]
        return f(x), f(x, return_scale=True)[1], *dx

    with skip_if_refused(implementation):
        y, scale, cached, recomputed = run(x, g)
    assert y.dtype == cached.dtype == recomputed.dtype == x.dtype
    assert scale.dtype == ("float64" if x.dtype == "float64" else "float32")
    expected = oracle.lrn_all(x, g, size, **kwargs)
    for actual, index in [(y, 0), (scale, 1), (cached, 2), (recomputed, 2)]:
        oracle.assert_close(actual, expected[index])
    return y, cached


def check_l2(implementation, x, **kwargs):
    """Checks y, the norm and dx against the oracle. Returns y, dx."""
    g = oracle.random(x.shape, x.dtype, seed=99)
    f = functools.partial(lrnjax.l2_normalize, implementation=implementation, **kwargs)
    run = jax.jit(lambda x, g: (f(x), f(x, return_norm=True)[1], *jax.vjp(f, x)[1](g)))
    with skip_if_refused(implementation):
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
