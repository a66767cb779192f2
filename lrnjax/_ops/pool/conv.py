"""The fused LRN-pool around LRN's definition, a depthwise convolution."""

import functools

from lrnjax._ops.lrn import conv as lrn_conv
from lrnjax._ops.pool import xla

refusal = xla.refusal
forward = functools.partial(xla.forward, lrn=lrn_conv)
backward = functools.partial(xla.backward, lrn=lrn_conv)
