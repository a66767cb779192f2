"""Asking which implementation `implementation=None` picks."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal

import jax

import lrnjax
from lrnjax._core import autodiff, checks, jax_compat, sharding
from lrnjax._core.checks import ArrayLike, Ints
from lrnjax._core.dispatch import Choice, choose, make_request
from lrnjax._core.op import Target
from lrnjax._ops.lrn.api import Reduction


def choose_implementation(
    x: ArrayLike | jax.ShapeDtypeStruct,
    size: Ints = 5,
    *,
    alpha: ArrayLike = 1e-4,
    beta: ArrayLike = 0.75,
    k: ArrayLike = 1.0,
    axis: Ints = -1,
    reduction: Reduction = "mean",
    before: Ints | None = None,
    function: str = "local_response_norm",
    platform: Literal["cpu", "cuda", "rocm", "tpu"] | None = None,
    **arguments: Any,
) -> Choice:
    """The `name` of the implementation that `implementation=None` picks, and the `reason`.

    >>> import jax.numpy as jnp, lrnjax
    >>> lrnjax.choose_implementation(jnp.ones((32, 27, 27, 96)), platform="tpu").name
    'xla'

    Args:
        x: An array or a `jax.ShapeDtypeStruct`, whose device and sharding count too. A tracer
            shows its mesh but not its device, so ask outside `jit`.
        function: The name of the function to ask about: any that has an `implementation`. Of
            `size` to `before`, it ignores those that it lacks.
        platform: `"cpu"`, `"cuda"`, `"rocm"` or `"tpu"`. The default is where `x` is.
        **arguments: The function's other arguments, such as `weights` or `window_shape`.
    """
    x = x if isinstance(x, jax.ShapeDtypeStruct) else checks.array("x", x)
    dtype = checks.float_dtype("x", x.dtype)
    checks.one_of("platform", platform, (None, "cpu", "cuda", "rocm", "tpu"))
    functions = _functions_with_implementations()
    public = functions[checks.one_of("function", function, functions)]
    request = make_request(arguments.pop("implementation", None))

    common: dict[str, Any] = {"size": size, "alpha": alpha, "beta": beta, "k": k, "axis": axis}
    common |= {"reduction": reduction, "before": before}
    accepted = inspect.signature(public).parameters
    arguments |= {name: value for name, value in common.items() if name in accepted}
    op = autodiff.describe(public, jax.ShapeDtypeStruct(x.shape, dtype), arguments)

    placed = _devices(x)
    shape, devices = x.shape, max(len(placed), sharding.devices_spanned(x))
    if sharding.shards_are_independent(x, op.axes):
        shape, devices = sharding.shard_shape(x), 1
    target = jax_compat.device_target((placed or jax.devices())[0])
    if platform is not None and platform != target.platform:
        target = Target(platform)
    target = dataclasses.replace(
        target, devices=devices, split_axes=sharding.splits_any(x, op.axes)
    )
    return choose(op, jax.ShapeDtypeStruct(shape, dtype), target, request)


def _functions_with_implementations() -> dict[str, Callable[..., Any]]:
    exported = inspect.getmembers(lrnjax, inspect.isfunction)
    return {name: f for name, f in exported if "implementation" in inspect.signature(f).parameters}


def _devices(x: Any) -> list[Any]:
    """The devices holding `x`; empty if unknown."""
    placed = None if checks.is_traced(x) else x.sharding
    if placed is None or isinstance(getattr(placed, "mesh", None), jax.sharding.AbstractMesh):
        return []
    return list(placed.device_set)
