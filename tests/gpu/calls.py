"""What the Pallas back ends are given: a target, and the `Op` of a public function's call."""

import jax
import pytest

from lrnjax._core import autodiff
from lrnjax._core.op import Target

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")

H100 = Target("cuda", "NVIDIA H100 80GB HBM3")
B200 = Target("cuda", "NVIDIA B200")
RTX_5090 = Target("cuda", "NVIDIA GeForce RTX 5090", compute_capability=(12, 0))


def describe(function, x, **kwargs):
    """The `Op` that `function` makes of these arguments, with types in place of its parameters."""
    return autodiff.describe(function, jax.ShapeDtypeStruct(x.shape, x.dtype), kwargs)
