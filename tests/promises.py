"""Which calls each kernel must run, judged from a call's arguments alone, as the manual has it.

A kernel may refuse any other call. Nothing here asks lrnjax, so a new refusal fails a test.
"""

import math

import jax
import numpy as np

import lrnjax


def _axes(x, axis):
    return [int(a) % x.ndim for a in np.atleast_1d(axis)]


def _has_array_constants(options):
    return any(isinstance(options.get(name), jax.Array) for name in ("alpha", "beta", "k"))


def _lrn(kernel, x, size=5, axis=-1, **options):
    axes = _axes(x, axis)
    sizes = np.broadcast_to(size, len(axes))
    if kernel == "native":
        return sum(n > 1 and x.shape[a] > 1 for a, n in zip(axes, sizes, strict=True)) <= 2
    reach = min(sizes[0], 2 * x.shape[axes[0]] - 1)
    return len(axes) == 1 and reach <= 32 and not _has_array_constants(options)


def _divisive(kernel, x, weights, axis=-1, **options):
    return kernel == "native" and sum(n > 1 for n in np.shape(weights)) <= 2


def _l2(kernel, x, axis=-1, **options):
    axes = _axes(x, axis)
    adjacent = bool(axes) and max(axes) - min(axes) < len(axes)
    return adjacent and (kernel == "native" or math.prod(x.shape[a] for a in axes) <= 8192)


def _lrn_pool(kernel, x, size=5, axis=-1, window_shape=(3, 3), strides=(2, 2), **options):
    axes_after_channels = x.ndim - 1 - axis % x.ndim
    if kernel == "native":
        return len(window_shape) <= 2 and axes_after_channels in (0, len(window_shape))
    return (
        axes_after_channels == 0
        and len(window_shape) == 2
        and max(*window_shape, *np.atleast_1d(strides or 1)) <= 4
        and size <= 16
        and not _has_array_constants(options)
    )


_RULES = {
    lrnjax.local_response_norm: _lrn,
    lrnjax.divisive_norm: _divisive,
    lrnjax.l2_normalize: _l2,
    lrnjax.local_response_norm_pool: _lrn_pool,
}


def must_run(implementation, function, x, *args, **kwargs):
    """Whether `implementation` has to run `function(x, *args, **kwargs)`, for a small x."""
    if implementation not in ("native", "pallas"):
        return True
    if implementation == "pallas" and jax.dtypes.canonicalize_dtype(x.dtype) == np.float64:
        return False
    return _RULES[function](implementation, x, *args, **kwargs)
