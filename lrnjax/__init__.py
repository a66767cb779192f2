"""Response normalization for JAX. The layers are in `lrnjax.linen` and `lrnjax.nnx`."""

import importlib
from typing import TYPE_CHECKING

from lrnjax import _cpu as _cpu  # registers the kernels, which a stored executable needs
from lrnjax import conventions
from lrnjax._choice import choose_implementation
from lrnjax._core.dispatch import Choice, prefer_implementation
from lrnjax._core.op import Implementation
from lrnjax._gaussian import gaussian_weights
from lrnjax._ops.gdn.api import generalized_divisive_norm
from lrnjax._ops.grn.api import global_response_norm
from lrnjax._ops.l2.api import l2_normalize
from lrnjax._ops.lcn.api import local_contrast_norm
from lrnjax._ops.lrn.api import local_response_norm, local_response_norm_grad
from lrnjax._ops.lrn.divisive import divisive_norm
from lrnjax._ops.pool.api import local_response_norm_pool

__version__ = "0.2.0"

__all__ = [
    "Choice",
    "Implementation",
    "choose_implementation",
    "conventions",
    "divisive_norm",
    "gaussian_weights",
    "generalized_divisive_norm",
    "global_response_norm",
    "l2_normalize",
    "local_contrast_norm",
    "local_response_norm",
    "local_response_norm_grad",
    "local_response_norm_pool",
    "prefer_implementation",
]

# `lrnjax.linen` works after a plain `import lrnjax`, which must not import Flax itself. Type
# checkers must not see `__getattr__`, or they would accept any misspelt name.
if TYPE_CHECKING:
    from lrnjax import linen as linen
    from lrnjax import nnx as nnx
else:

    def __getattr__(name: str) -> object:
        if name in ("linen", "nnx"):
            return importlib.import_module(f"lrnjax.{name}")
        raise AttributeError(f"module 'lrnjax' has no attribute {name!r}")
