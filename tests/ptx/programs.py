"""Programs that several of these tests compile."""

import functools

import jax

import lrnjax
from benchmarks.counts.absent_gpu import compile_for

TUPLE_BYTES = 16  # XLA counts the two pointers to a pair of results as a temporary


def compile_lrn(name, shape, dtype, gpu="A100", **kwargs):
    """One of `LRN_PASSES`, through the public functions."""
    x, scale = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape, "float32")
    norm = functools.partial(lrnjax.local_response_norm, **kwargs)
    grad = functools.partial(lrnjax.local_response_norm_grad, **kwargs)
    f, args = {
        "forward": (norm, [x]),
        "saving": (functools.partial(norm, return_scale=True), [x]),
        "cached": (lambda x, g, scale: grad(x, g, scale=scale), [x, x, scale]),
        "recomputing": (grad, [x, x]),
    }[name]
    return compile_for(gpu, f, *args)


def value_and_pullback(f):
    def both(g, *args):
        y, pullback = jax.vjp(f, *args)
        return y, pullback(g)

    return both


def only_kernel(program):
    """Checks that the program is one kernel, with no temporary and no spill."""
    assert program.steps == ["mosaic_gpu"]
    assert program.temporary_bytes <= TUPLE_BYTES
    (kernel,) = program.kernels
    assert not kernel.spills
    return kernel
