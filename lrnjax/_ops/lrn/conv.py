"""The definition: a depthwise convolution of the squared input.

    scale = k + a * (weights ⋆ x²)
    y     = x * scale**-beta

LRN's weights are all 1. `divisive_norm` runs the same code with its own.
"""

import functools

from lrnjax._math.convolution import convolve
from lrnjax._ops.lrn import xla

refusal = xla.refusal
forward = functools.partial(xla.forward, sum_over=convolve)
backward = functools.partial(xla.backward, sum_over=convolve)
