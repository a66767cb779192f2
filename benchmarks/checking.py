"""Inputs on which a wrong window shows, and the check that comes before any timing."""

from __future__ import annotations

import runpy
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

# By its path, since some packages install a `tests` of their own.
oracle = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "tests/oracle.py")))

AMPLITUDE = 100.0  # so that the scale is far from k even at alpha = 1e-4


def inputs(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """`x` and a cotangent."""
    rng = np.random.default_rng(0)
    return rng.standard_normal(shape, np.float32) * AMPLITUDE, rng.standard_normal(shape, "float32")


def ends(v: Any) -> np.ndarray:
    """The first and last images of a batch: enough to check, and quick."""
    return np.asarray(v)[:: max(len(v) - 1, 1)]


def error(results: Sequence[Any], expected: Sequence[np.ndarray], dtype: Any = "float32") -> float:
    """The largest error, over the largest value. Raises if that is not from rounding alone."""
    errors = [
        np.abs(np.asarray(actual, np.float64) - wanted).max() / np.abs(wanted).max()
        for actual, wanted in zip(results, expected, strict=False)  # forward alone has no dx
    ]
    largest = float(np.max(errors))
    # Loose enough for peers that compute in 16 bits. The tests hold lrnjax to its own bounds.
    if not largest < (1e-4 if dtype == "float32" else 5e-2):
        raise ArithmeticError(f"wrong result: off by {largest:.1e} of the largest value")
    return largest
