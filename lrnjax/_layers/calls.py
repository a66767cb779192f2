"""What each layer computes, from its settings and its variables' values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import lrnjax
from lrnjax._core import checks
from lrnjax._core.checks import ArrayLike
from lrnjax._core.numerics import along_axis, statistic_dtype
from lrnjax._layers import settings, stored
from lrnjax._layers.stored import Variables


def local_response_norm(layer: Any, x: ArrayLike, variables: Variables) -> Any:
    arguments = _arguments(layer, *settings.LRN, "cache_scale", "return_scale", "implementation")
    arguments |= stored.constants(layer, stored.LRN_CONSTANTS, variables)
    return _call(lrnjax.local_response_norm, x, layer.dtype, arguments)


def local_response_norm_pool(layer: Any, x: ArrayLike, variables: Variables) -> jax.Array:
    names = (*settings.LRN, *settings.POOLING, *settings.POOL_FLAGS, "implementation")
    arguments = _arguments(layer, *names) | {"bias": variables.get("bias")}
    arguments |= stored.constants(layer, stored.LRN_CONSTANTS, variables)
    return _call(lrnjax.local_response_norm_pool, x, layer.dtype, arguments)


def l2_normalize(layer: Any, x: ArrayLike, scale: jax.Array | None) -> Any:
    x = checks.array("x", x)
    arguments = _arguments(layer, "axis", "epsilon", "implementation")
    dtype = x.dtype if layer.dtype is None else layer.dtype
    if scale is None and dtype == x.dtype:
        return lrnjax.l2_normalize(x, return_norm=layer.return_norm, **arguments)

    y, norm = lrnjax.l2_normalize(_widened(x, dtype), return_norm=True, **arguments)
    if layer.epsilon * float(jnp.finfo(x.dtype).max) < 1:
        y = _without_gradient_at_zero(y, norm)  # there it is 1 / epsilon, which would overflow
    if scale is not None:
        scale = checks.array("scale", scale, shape=scale_shape(layer, x), scalar=True)
        if scale.ndim:
            scale = along_axis(scale, y, _channel_axis(x, *_scale_axis(layer)))
        y *= scale.astype(y.dtype)
    return (y.astype(dtype), norm) if layer.return_norm else y.astype(dtype)


@jax.jit
def _without_gradient_at_zero(y: jax.Array, norm: jax.Array) -> jax.Array:
    """Compiled, so that an eager call does not transfer the zeros to the device."""
    return jnp.where(norm == 0, 0.0, y)


def divisive_norm(layer: Any, x: ArrayLike, variables: Variables) -> jax.Array:
    arguments = _arguments(layer, "axis", "padding", "implementation")
    arguments |= stored.constants(layer, stored.DIVISIVE_CONSTANTS, variables)
    if isinstance(weights := arguments["weights"], tuple):
        # An explicit transfer, which `jax.transfer_guard("disallow")` permits.
        with jax.ensure_compile_time_eval():
            arguments["weights"] = jax.device_put(np.asarray(weights, float))
    return _call(lrnjax.divisive_norm, x, layer.dtype, arguments)


def global_response_norm(
    layer: Any, x: ArrayLike, gamma: jax.Array, beta: jax.Array, mask: ArrayLike | None
) -> jax.Array:
    arguments = _arguments(layer, "axis", "spatial_axes", "epsilon", "implementation")
    arguments |= {"gamma": gamma, "beta": beta, "mask": mask}
    return _call(lrnjax.global_response_norm, x, layer.dtype, arguments)


def generalized_divisive_norm(layer: Any, x: ArrayLike, variables: Variables) -> jax.Array:
    arguments = _arguments(layer, "inverse", "axis", "alpha", "epsilon", "padding")
    arguments |= stored.gdn_constants(layer, variables)
    return _call(lrnjax.generalized_divisive_norm, x, layer.dtype, arguments)


def channels(x: ArrayLike, name: str, axis: int) -> int:
    """How many `x` has along `axis`, which is the setting called `name`."""
    x = checks.array("x", x)
    return x.shape[_channel_axis(x, name, axis)]


def scale_shape(layer: Any, x: ArrayLike) -> tuple[int, ...]:
    """That of the variable of `L2Normalize`."""
    return () if layer.feature_axis == () else (channels(x, *_scale_axis(layer)),)


def _scale_axis(layer: Any) -> tuple[str, Any]:
    """The name and value of the setting that says where `L2Normalize` has its scale."""
    name = "axis" if layer.feature_axis is None else "feature_axis"
    return name, getattr(layer, name)


def _channel_axis(x: jax.Array, name: str, axis: int) -> int:
    return checks.axes(name, axis, x.ndim)[0]


def _arguments(layer: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in names}


def _call(function: Callable[..., Any], x: ArrayLike, dtype: Any, arguments: dict[str, Any]) -> Any:
    """Rounds `y` to `dtype` only at the end. A statistic that comes with it keeps its type."""
    x = checks.array("x", x)
    if dtype is None or dtype == x.dtype:
        return function(x, **arguments)
    result = function(_widened(x, dtype), **arguments)
    if isinstance(result, tuple):
        return result[0].astype(dtype), result[1]
    return result.astype(dtype)


def _widened(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return x.astype(np.promote_types(statistic_dtype(x.dtype), statistic_dtype(dtype)))
