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
from tests.promises import must_run


@contextlib.contextmanager
def skip_if_refused(implementation, function, x, *args, **kwargs):
    """Skips the test if a kernel refuses `function(x, *args, **kwargs)`, and is allowed to."""
    try:
        yield
    except ValueError as error:
        if must_run(implementation, function, x, *args, **kwargs):
            raise
        pytest.skip(str(error))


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

    with skip_if_refused(implementation, lrnjax.local_response_norm, x, size, **kwargs):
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
    with skip_if_refused(implementation, lrnjax.l2_normalize, x, **kwargs):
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
