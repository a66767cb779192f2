"""Each operator in float64 NumPy, written from its definition and sharing nothing with lrnjax.

`lrn(x, ...)` takes the public function's arguments and gives y. `lrn_step(x, g, ...)` takes a
cotangent too, and gives y and a dict of every gradient, by its argument's name. The other operators
follow the same pattern. The tests and the benchmarks both check against these.
"""

from tests.oracle.compare import assert_close, assert_each_close, dx_terms, slope
from tests.oracle.divisive import divisive, divisive_step
from tests.oracle.gdn import gdn, gdn_step
from tests.oracle.grn import grn, grn_step
from tests.oracle.inputs import mixed_magnitudes, random
from tests.oracle.l2 import l2, l2_all, l2_step
from tests.oracle.lcn import lcn, lcn_step
from tests.oracle.lrn import lrn, lrn_all, lrn_grad, lrn_scale, lrn_step
from tests.oracle.pool import (
    has_clear_winner,
    lrn_pool,
    lrn_pool_all,
    lrn_pool_dx_terms,
    lrn_pool_step,
    max_pool,
)

__all__ = [
    "assert_close",
    "assert_each_close",
    "divisive",
    "divisive_step",
    "dx_terms",
    "gdn",
    "gdn_step",
    "grn",
    "grn_step",
    "has_clear_winner",
    "l2",
    "l2_all",
    "l2_step",
    "lcn",
    "lcn_step",
    "lrn",
    "lrn_all",
    "lrn_grad",
    "lrn_pool",
    "lrn_pool_all",
    "lrn_pool_dx_terms",
    "lrn_pool_step",
    "lrn_scale",
    "lrn_step",
    "max_pool",
    "mixed_magnitudes",
    "random",
    "slope",
]
