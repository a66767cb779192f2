"""The definition: a depthwise convolution of the squared input.

    scale = k + a * (weights ⋆ x²)
    y     = x * scale**-beta

LRN's weights are all 1. `divisive_norm` runs the same code with its own.
"""

import functools

from lrnjax._math.window_sum import Convolution
from lrnjax._ops.lrn import xla

forward = functools.partial(xla.forward, sum_type=Convolution)
backward = functools.partial(xla.backward, sum_type=Convolution)
range_guard = functools.partial(xla.range_guard, sum_type=Convolution)
