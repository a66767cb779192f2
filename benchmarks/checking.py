"""A case's inputs, and the check that comes before any timing.

A batch is two random images in turn, so the oracle's answer for those two gives every result,
the parameters' gradients included.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders, nets
from benchmarks.cases import FORWARD, Case
from tests import oracle


class Sample(NamedTuple):
    """Inputs in float32 that the case's dtype holds exactly. `x` and `g` have two images."""

    x: np.ndarray
    g: np.ndarray
    parameters: list[np.ndarray]
    expected: Sequence[np.ndarray]  # y and dx of the two images, then the whole batch's gradients


@functools.lru_cache(16)
def sample(case: Case) -> Sample:
    rng, batch = np.random.default_rng(0), case.shape[0]

    def rounded(v: np.ndarray) -> np.ndarray:
        return v.astype(jnp.dtype(case.dtype)).astype(np.float64)

    def normal(shape: tuple[int, ...]) -> np.ndarray:
        return rounded(rng.standard_normal((2, *shape[1:]), np.float32))

    x = normal(case.shape)
    if case.operator in nets.NETS:
        return _net_sample(case, x.astype(np.float32))
    parameters = {name: rounded(v) for name, v in case.parameters.items()}
    kwargs = {name: v for name, v in case.kwargs.items() if name != "cache_scale"} | parameters
    if case.operator == "pool":
        margin = 1e-5 if case.dtype == "float32" else 2**-5
        clear = oracle.has_clear_winner(margin, x, **kwargs)
        g, step = normal(clear.shape) * clear, oracle.lrn_pool_step
    else:
        g, step = normal(case.shape), getattr(oracle, f"{case.operator}_step")
    # Gradients are linear in g, so an image that comes n times counts as one with n times its g.
    counts = np.expand_dims([(batch + 1) // 2, batch // 2], tuple(range(1, x.ndim)))
    y, gradients = step(x, g * counts, **kwargs)
    expected = [y, gradients["x"] / np.maximum(counts, 1), *map(gradients.get, parameters)]
    x, g, *values = (np.asarray(v, np.float32) for v in (x, g, *parameters.values()))
    return Sample(x, g, values, expected)


def _net_sample(case: Case, x: np.ndarray) -> Sample:
    """A net's outputs are held to those of the hand-written net in float32."""
    parameters = list(case.parameters.values())
    y = np.asarray(jax.jit(contenders.function(case, "hand-written"))(x, *parameters))
    return Sample(x, y, parameters, [y])


def inputs(case: Case, convert: Callable[[np.ndarray, str], Any] = np.asarray) -> list[Any]:
    """The whole batch's `x` and `g`, then the parameters. `convert` takes values and a dtype."""
    x, g, parameters, _ = sample(case)
    images = (convert(v, case.dtype)[np.arange(case.shape[0]) % 2] for v in (x, g))
    return [*images, *(convert(v, "float32") for v in parameters)]


def check(
    case: Case, passes: str, results: Sequence[Any], fetch: Callable[[Any], Any] = np.asarray
) -> None:
    """Raises if the first or last image's y or dx, or a parameter's gradient, is wrong."""
    # Loose enough for peers that compute in 16 bits. The tests hold lrnjax to its own bounds.
    tolerance = 1e-4 if case.dtype == "float32" else 5e-2
    if case.operator == "gdn" or case.operator in nets.NETS:  # a GPU multiplies matrices in TF32
        tolerance = max(tolerance, 5e-3)
    ends = slice(None, None, max(case.shape[0] - 1, 1))
    for i, wanted in enumerate(sample(case).expected[: 1 if passes == FORWARD else None]):
        actual = results[i]
        if i < 2:
            actual, wanted = actual[ends], wanted[np.arange(case.shape[0])[ends] % 2]
        actual = np.asarray(fetch(actual), np.float32)
        if actual.shape != wanted.shape:
            raise ArithmeticError(f"wrong result {i}: shape {actual.shape}, not {wanted.shape}")
        error = np.abs(actual - wanted).max() / np.abs(wanted).max()
        # A parameter's gradient is a sum of millions of terms that mostly cancel.
        if not error < (tolerance if i < 2 else max(tolerance, 2e-3)):
            raise ArithmeticError(f"wrong result {i}: off by {error:.1e} of the largest value")
