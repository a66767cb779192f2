"""Asking which implementation `implementation=None` picks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax

from lrnjax._core import autodiff, checks, jax_compat, sharding
from lrnjax._core.checks import ArrayLike
from lrnjax._core.dispatch import Choice, LocalCall, choose, make_request
from lrnjax._core.op import Target
from lrnjax._ops.grn.api import global_response_norm
from lrnjax._ops.l2.api import l2_normalize
from lrnjax._ops.lrn.api import local_response_norm, local_response_norm_grad
from lrnjax._ops.lrn.divisive import divisive_norm
from lrnjax._ops.pool.api import local_response_norm_pool

# Those that have an `implementation` argument.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "local_response_norm": local_response_norm,
    "local_response_norm_grad": local_response_norm_grad,
    "local_response_norm_pool": local_response_norm_pool,
    "l2_normalize": l2_normalize,
    "divisive_norm": divisive_norm,
    "global_response_norm": global_response_norm,
}


def choose_implementation(
    x: ArrayLike | jax.ShapeDtypeStruct,
    *args: Any,
    function: str = "local_response_norm",
    platform: Literal["cpu", "cuda", "rocm", "tpu"] | None = None,
    **kwargs: Any,
) -> Choice:
    """The `name` of the implementation that `function(x, *args, **kwargs)` runs, and the `reason`.

    On a GPU, the answer includes the kernel's check on the device, which runs if it has not yet.

    >>> import jax.numpy as jnp, lrnjax
    >>> x = jnp.ones((32, 27, 27, 96))
    >>> lrnjax.choose_implementation(x, jnp.ones(3), function="divisive_norm", platform="tpu").name
    'xla'

    Args:
        x: An array, whose device and sharding count too. A tracer shows its mesh but not its
            device, so ask outside `jit`. A `jax.ShapeDtypeStruct` may stand for any array.
        *args: The function's own arguments.
        function: The name of the function to ask about: any that has an `implementation`.
        platform: `"cpu"`, `"cuda"`, `"rocm"` or `"tpu"`. The default is where `x` is.
        **kwargs: The function's own keyword arguments.
    """
    x = x if isinstance(x, jax.ShapeDtypeStruct) else checks.array("x", x)
    checks.one_of("platform", platform, (None, "cpu", "cuda", "rocm", "tpu"))
    public = FUNCTIONS[checks.one_of("function", function, FUNCTIONS)]
    implementation = kwargs.pop("implementation", None)

    dtype = checks.float_dtype("x", x.dtype)
    backends, op = autodiff.describe(public, jax.ShapeDtypeStruct(x.shape, dtype), kwargs, args)
    view = sharding.local_view(x, op.axes, _target(x, platform))
    call = LocalCall(op, jax.ShapeDtypeStruct(view.shape, dtype), view.target, view.split_axes)
    return choose(call, make_request(backends, implementation))


def _target(x: Any, platform: str | None) -> Target:
    """What the lowering would be told about a call on `x`."""
    placed = _devices_holding(x)
    target = jax_compat.device_target(placed[0] if placed else jax_compat.default_device())
    if platform is not None and platform != target.platform:
        others = jax_compat.devices_of(platform)
        target = jax_compat.device_target(others[0]) if others else Target(platform)
    return dataclasses.replace(target, devices=max(len(placed), sharding.devices_spanned(x)))


def _devices_holding(x: Any) -> list[Any]:
    """Empty if they are unknown."""
    placed = None if checks.is_traced(x) else x.sharding
    if placed is None or isinstance(getattr(placed, "mesh", None), jax.sharding.AbstractMesh):
        return []
    return list(placed.device_set)
