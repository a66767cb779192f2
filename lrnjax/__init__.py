"""Response normalization for JAX.

The layers are in `lrnjax.linen` and `lrnjax.nnx`, and whole nets in `lrnjax.models`.
"""

import importlib
from typing import TYPE_CHECKING

from lrnjax import _cpu as _cpu  # registers the kernels, which a stored executable needs
from lrnjax import conventions as conventions
from lrnjax._core.dispatch import Choice as Choice
from lrnjax._core.dispatch import prefer_implementation as prefer_implementation
from lrnjax._core.op import Implementation as Implementation
from lrnjax._math.gaussian import gaussian_weights as gaussian_weights
from lrnjax._ops.choice import choose_implementation as choose_implementation
from lrnjax._ops.gdn.api import generalized_divisive_norm as generalized_divisive_norm
from lrnjax._ops.grn.api import global_response_norm as global_response_norm
from lrnjax._ops.l2.api import l2_normalize as l2_normalize
from lrnjax._ops.lcn.api import local_contrast_norm as local_contrast_norm
from lrnjax._ops.lrn.api import local_response_norm as local_response_norm
from lrnjax._ops.lrn.api import local_response_norm_grad as local_response_norm_grad
from lrnjax._ops.lrn.divisive import divisive_norm as divisive_norm
from lrnjax._ops.pool.api import local_response_norm_pool as local_response_norm_pool

__version__ = "0.3.0"

# `lrnjax.linen` works after a plain `import lrnjax`, which must not import Flax itself. Type
# checkers must not see `__getattr__`, or they would accept any misspelt name.
if TYPE_CHECKING:
    from lrnjax import linen as linen
    from lrnjax import models as models
    from lrnjax import nnx as nnx
else:
    __all__ = [
        n for n in dir() if not n.startswith("_") and n not in ("importlib", "TYPE_CHECKING")
    ]

    def __getattr__(name: str) -> object:
        if name in ("linen", "models", "nnx"):
            return importlib.import_module(f"lrnjax.{name}")
        raise AttributeError(f"module 'lrnjax' has no attribute {name!r}")
