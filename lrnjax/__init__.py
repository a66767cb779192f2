"""Response normalization for JAX. The layers are in `lrnjax.linen` and `lrnjax.nnx`."""

from lrnjax import conventions
from lrnjax._choice import choose_implementation
from lrnjax._dispatch import Choice
from lrnjax._divisive import divisive_norm
from lrnjax._grn import global_response_norm
from lrnjax._l2 import l2_normalize
from lrnjax._lrn import local_response_norm, local_response_norm_grad

__version__ = "0.1.0"

__all__ = [
    "Choice",
    "choose_implementation",
    "conventions",
    "divisive_norm",
    "global_response_norm",
    "l2_normalize",
    "local_response_norm",
    "local_response_norm_grad",
]


def __getattr__(name: str) -> object:
    # `lrnjax.linen` works after a plain `import lrnjax`, which must not import Flax itself.
    if name in ("linen", "nnx"):
        import importlib

        return importlib.import_module(f"lrnjax.{name}")
    raise AttributeError(f"module 'lrnjax' has no attribute {name!r}")
