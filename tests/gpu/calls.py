"""What the Pallas back ends are given: a target, and the `Op` of a public function's call."""

import jax

from lrnjax._core import autodiff
from lrnjax._core.op import Target

A100 = Target("cuda", "NVIDIA A100-SXM4-80GB", compute_capability=(8, 0))
H100 = Target("cuda", "NVIDIA H100 80GB HBM3", compute_capability=(9, 0))


def describe(function, x, **kwargs):
    """The `Op` that `function` makes of these arguments, with types in place of its parameters."""
    return autodiff.describe(function, jax.ShapeDtypeStruct(x.shape, x.dtype), kwargs)[1]
