"""Which GPUs and arrays the kernels can run on. Importing this does not import Pallas."""

from __future__ import annotations

import re

import jax
import jax.numpy as jnp

from lrnjax._core.op import Target

_OLDEST_JAX = (0, 11, 2)
_HOPPER = 9
_MIN_ELEMENTS = 2**14

# The last drawback of a kernel that has yet to earn its place as the default.
NOT_TIMED = "it has not been timed on a GPU"

# The most shared memory that a thread block may have, by major compute capability. Older GPUs lack
# bulk copies, and compiling for one that Mosaic GPU does not support can abort the process.
_SHARED_BYTES = {_HOPPER: 227 * 1024, 10: 227 * 1024, 11: 227 * 1024, 12: 99 * 1024}

# A device that is absent, as when compiling ahead of time, gives only its name.
_NAMES = {
    _HOPPER: r"\b(H100|H200|GH200|H800|H20)",
    10: r"\bG?B[123]00\b",
    12: r"\b(RTX 50[5-9]0|RTX PRO .*Blackwell|GB10\b)",
}


def refusal(x: jax.ShapeDtypeStruct, target: Target) -> str | None:
    """Why no kernel can run on `x`, whatever the operator."""
    if target.platform != "cuda":
        return f"it needs an NVIDIA GPU, and this call is for {target.platform}"
    if jax.__version_info__ < _OLDEST_JAX:
        return f"it needs jax 0.11.2 or newer, and this is {jax.__version__}"
    if _architecture(target) not in _SHARED_BYTES:
        return f"it needs a Hopper or Blackwell GPU, and this is {target.device_kind}"
    if x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        return f"it needs float32, bfloat16 or float16, and x is {x.dtype}"
    if not all(isinstance(n, int) for n in x.shape):
        return f"it needs a static shape, and x has {x.shape}"
    return None


def shared_memory_refusal(buffer_bytes: int, target: Target) -> str | None:
    """Why a thread block's buffers do not fit. Compiling for an absent device does not check."""
    available = _SHARED_BYTES[_architecture(target)]
    needed = buffer_bytes + 8 * 1024  # Mosaic GPU aligns each buffer to 1 KB, and adds its own
    if needed <= available:
        return None
    return (
        f"it needs {-(-needed // 1024)} KB of shared memory, "
        f"and {target.device_kind or 'an H100'} has {available // 1024} KB"
    )


def drawback(x: jax.ShapeDtypeStruct, target: Target, *, channels: int, padded: int) -> str | None:
    """Why no kernel should be the default for `x`, whatever the operator.

    `padded` is the number that the kernel would pad its `channels` to. That copies every operand
    and result, which costs more than the kernel saves.
    """
    if target.device_kind is None:
        return "the GPU's architecture is not known here"
    if _architecture(target) != _HOPPER:
        return f"it is the default only on Hopper GPUs, and this is {target.device_kind}"
    if x.size < _MIN_ELEMENTS:
        return f"x has fewer than {_MIN_ELEMENTS} elements"
    if padded != channels:
        return f"it would pad {channels} channels to {padded}, in a copy"
    return None


def _architecture(target: Target) -> int:
    """The major compute capability, or 0 for a name that is not known."""
    if target.compute_capability is not None:
        return target.compute_capability[0]
    if target.device_kind is None:
        return _HOPPER  # as Mosaic GPU assumes
    return next((n for n, name in _NAMES.items() if re.search(name, target.device_kind)), 0)
