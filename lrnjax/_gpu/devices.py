"""Which GPUs and arrays the kernels can run on, whatever the operator."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from lrnjax._core.jax_compat import default_device
from lrnjax._core.op import Target

_OLDEST_JAX = (0, 11, 2)
_OLDEST_GPU, _HOPPER = (8, 0), (9, 0)
_NAMES_FROM_HOPPER_ON = r"\b(G?[HB]\d+0|RTX 50[5-9]0|Blackwell)\b"  # for an abstract device
_FEWEST_ELEMENTS = 2**14  # with fewer, the launch takes most of the time, and XLA can avoid it
_MOST_ELEMENTS = 2**31 - 2**16  # indices have 32 bits, and spare threads count past the end

STATIC_CONSTANTS = "it needs Python or NumPy numbers for alpha, beta and k, not JAX arrays"
EXTREME_CONSTANTS = "with such extreme values of alpha, beta and k it would compute in float64"


def refusal(x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    """Why no kernel can run on `x`."""
    if target.platform != "cuda":
        return f"it needs an NVIDIA GPU, and this call is for {target.platform}"
    if jax.__version_info__ < _OLDEST_JAX:
        return f"it needs jax 0.11.2 or newer, and this is {jax.__version__}"
    if reason := _architecture_refusal(target):
        return reason
    if x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return f"it needs float32, bfloat16 or float16, and x is {x.dtype}"
    if not all(isinstance(n, int) for n in x.shape):
        return f"it needs a static shape, and x has {x.shape}"
    return size_refusal(x.size, x)


def _architecture_refusal(target: Target) -> str | None:
    kind, capability = target.device_kind, target.compute_capability
    if capability is None:
        if kind is None or re.search(_NAMES_FROM_HOPPER_ON, kind):
            return None
        return f"the compute capability of {kind} is not known here"
    if capability < _OLDEST_GPU:
        return f"it needs compute capability 8.0, and {kind} has {capability[0]}.{capability[1]}"
    # Mosaic GPU assumes that any GPU but the default one is a Hopper, and LLVM then aborts.
    if capability < _HOPPER and kind != default_device().device_kind:
        return f"Mosaic GPU can compile for {kind} only where that is the default device"
    return None


def size_refusal(indices: int, x: jax.ShapeDtypeStruct) -> str | None:
    """Refuses more elements or threads than a 32-bit index can count."""
    if indices > _MOST_ELEMENTS:
        return f"it indexes in 32 bits, and x has {x.size} elements"
    return None


def drawback(x: jax.ShapeDtypeStruct) -> str | None:
    """Why no kernel should be the default for `x`."""
    if x.size < _FEWEST_ELEMENTS:
        return f"x has fewer than {_FEWEST_ELEMENTS} elements"
    return None


def probe_input(x: jax.ShapeDtypeStruct, channels_last: bool) -> jax.ShapeDtypeStruct:
    """For a kernel's first check: several thread blocks, the last of which has spare threads."""
    return jax.ShapeDtypeStruct((301, 96) if channels_last else (3, 96, 169), x.dtype)


def view(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, int, int]:
    """`shape` as `(outer, channels, inner)`, where the channels are the adjacent `axes`."""
    first, end = axes[0] % len(shape), axes[-1] % len(shape) + 1
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])
