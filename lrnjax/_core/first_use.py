"""The check that a GPU kernel must pass before `implementation=None` takes it.

Whether a kernel compiles and is right depends on the device, its driver and the CUDA tools that
are found, so it is tried once in each process, for each kind of device. Nothing is timed.
"""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from lrnjax._core import compare, jax_compat
from lrnjax._core.op import Backend, CheckedKernel, Missing, Op, Target


def refusal(target: Target) -> str | None:
    """Why a kernel that is compiled for one kind of device is unsafe here, even if it is named.

    A lowering learns at most the kind of a mesh's first device, and JAX reuses the lowered program
    on the platform's other devices. So all of them must be of one kind.
    """
    kinds = sorted({device.device_kind for device in jax_compat.devices_of(target.platform)})
    if len(kinds) > 1:
        return (
            f"JAX does not say which of {' and '.join(kinds)} will run it "
            "(set CUDA_VISIBLE_DEVICES to GPUs of one kind)"
        )
    return None


def failure(
    kernel: CheckedKernel, xla: Backend, op: Op, x: jax.ShapeDtypeStruct, target: Target
) -> str | None:
    """Why `kernel` is not known to be right for this kind of call, on this kind of device."""
    for device in jax_compat.devices_of(target.platform):
        # In a job of several processes, each checks a device of its own.
        local = device.process_index == device.client.process_index()
        if local and device.device_kind == target.device_kind:
            return _checked(kernel, xla, *kernel.probe(op, x), device)
    return f"it must first be checked on the device, and {target.device_kind or 'that'} is absent"


@functools.cache
def _checked(
    kernel: CheckedKernel, xla: Backend, op: Op, x: jax.ShapeDtypeStruct, device: Any
) -> Missing | None:
    def check() -> str | None:
        return compare.fault(kernel, compare.make_example(xla, op, x.shape, device), x.dtype)

    # Run it in a new thread, outside the caller's traces and meshes.
    with ThreadPoolExecutor(1) as thread:
        cause = thread.submit(check).result()
    return Missing(f"it failed its check on {device.device_kind}: {cause}") if cause else None
