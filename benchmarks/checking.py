"""A case's inputs, and the check that comes before any timing.

A batch is two random images in turn, so the oracle's answer for those two gives every result,
the parameters' gradients included.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders, nets
from benchmarks.cases import FORWARD, Case
from tests import oracle

_ORACLES = {
    "lrn": oracle.lrn_step,
    "pool": oracle.lrn_pool_step,
    "divisive": oracle.divisive_step,
    "l2": oracle.l2_step,
    "grn": oracle.grn_step,
    "gdn": oracle.gdn_step,
    "lcn": oracle.lcn_step,
}

# Yardsticks, which do other work than the case describes.
UNCHECKED = ("copy", "no LRN")


class Sample(NamedTuple):
    """Inputs in float32 that the case's dtype holds exactly. `x` and `g` have two images."""

    x: np.ndarray
    g: np.ndarray
    parameters: list[np.ndarray]
    expected: Sequence[np.ndarray]  # y and dx of the two images, then the whole batch's gradients


def repeat(images: Any, batch: int) -> Any:
    return images[np.arange(batch) % 2]


def ends(v: Any) -> Any:
    """The first and last images of a batch."""
    return v[:: max(len(v) - 1, 1)]


def sample(case: Case, contender: str = "lrnjax") -> Sample:
    rng, batch = np.random.default_rng(0), case.shape[0]

    def rounded(v: np.ndarray) -> np.ndarray:
        return v.astype(jnp.dtype(case.dtype)).astype(np.float64)

    def normal(shape: tuple[int, ...]) -> np.ndarray:
        return rounded(rng.standard_normal((2, *shape[1:]), np.float32))

    x = normal(case.shape)
    if contender == "copy":
        return Sample(x.astype(np.float32), x.astype(np.float32), [], [x * 2])
    if case.operator in nets.NETS:
        return _net_sample(case, x.astype(np.float32), rng)
    parameters = {name: rounded(v) for name, v in case.parameters.items()}
    kwargs = case.kwargs | parameters
    if leans_back(case, contender):
        kwargs["before"] = kwargs["size"] // 2
    if case.operator == "pool":
        margin = 1e-5 if case.dtype == "float32" else 2**-5
        clear = oracle.has_clear_winner(margin, x, **kwargs)
        g = normal(clear.shape) * clear
    else:
        g = normal(case.shape)
    # Gradients are linear in g, so an image that comes n times counts as one with n times its g.
    counts = np.expand_dims([(batch + 1) // 2, batch // 2], tuple(range(1, x.ndim)))
    y, gradients = _ORACLES[case.operator](x, g * counts, **kwargs)
    expected = [y, gradients["x"] / np.maximum(counts, 1), *map(gradients.get, parameters)]
    x, g, *values = (np.asarray(v, np.float32) for v in (x, g, *parameters.values()))
    return Sample(x, g, values, expected)


def leans_back(case: Case, contender: str) -> bool:
    """PyTorch's even windows have more neighbours before than after."""
    return contender in ("PyTorch", "torch.compile") and case.kwargs.get("size", 1) % 2 == 0


def _net_sample(case: Case, x: np.ndarray, rng: np.random.Generator) -> Sample:
    """A net's outputs are held to those of the hand-written net, in float32 on the CPU."""
    parameters = nets.NETS[case.operator].parameters(rng)
    with jax.default_device(jax.devices("cpu")[0]):
        y = np.asarray(jax.jit(contenders.function(case, "hand-written"))(x, *parameters))
    return Sample(x, y, parameters, [y])


def error(case: Case, passes: str, sample: Sample, results: Sequence[Any]) -> float:
    """The largest error, over the largest value. Raises if that is not from rounding alone.

    `results` has the `ends` of y and dx, then the parameters' gradients.
    """
    # Loose enough for peers that compute in 16 bits. The tests hold lrnjax to its own bounds.
    tolerance = 1e-4 if case.dtype == "float32" else 5e-2
    if case.operator == "gdn" or case.operator in nets.NETS:  # a GPU multiplies matrices in TF32
        tolerance = max(tolerance, 5e-3)
    expected = sample.expected[: 1 if passes == FORWARD else None]
    images, errors = ends(np.arange(case.shape[0])) % 2, []
    for i, (actual, wanted) in enumerate(zip(results[: len(expected)], expected, strict=True)):
        actual, wanted = np.asarray(actual, np.float32), wanted[images] if i < 2 else wanted
        if actual.shape != wanted.shape:
            raise ArithmeticError(f"wrong result {i}: shape {actual.shape}, not {wanted.shape}")
        errors.append(float(np.abs(actual - wanted).max() / np.abs(wanted).max()))
        # A parameter's gradient is a sum of millions of terms that mostly cancel.
        if not errors[-1] < (tolerance if i < 2 else max(tolerance, 2e-3)):
            raise ArithmeticError(f"wrong result {i}: off by {errors[-1]:.1e} of the largest value")
    return max(errors)
