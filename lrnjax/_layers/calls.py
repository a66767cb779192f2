"""What each layer computes, from its settings and its variables' values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lrnjax._core import checks
from lrnjax._core.checks import ArrayLike
from lrnjax._core.dtypes import statistic_dtype
from lrnjax._layers import stored
from lrnjax._layers.stored import Variables
from lrnjax._math.elementwise import along_axis
from lrnjax._ops.gdn.api import generalized_divisive_norm
from lrnjax._ops.grn.api import global_response_norm
from lrnjax._ops.l2.api import l2_normalize
from lrnjax._ops.lrn.api import local_response_norm
from lrnjax._ops.lrn.divisive import divisive_norm
from lrnjax._ops.pool.api import local_response_norm_pool

# The settings that each layer passes on to its function.
_IN_BOTH_LRNS = ("size", "alpha", "beta", "k", "axis", "reduction", "before", "implementation")
LRN = (*_IN_BOTH_LRNS, "cache_scale", "return_scale")
POOL = (*_IN_BOTH_LRNS, "relu", "window_shape", "strides", "padding", "ceil_mode", "pool_first")
L2 = ("axis", "epsilon", "return_norm", "implementation")
DIVISIVE = ("weights", "beta", "k", "axis", "padding", "implementation")
GRN = ("axis", "spatial_axes", "epsilon", "implementation")
GDN = ("inverse", "axis", "alpha", "epsilon", "padding")


def lrn(layer: Any, x: ArrayLike, variables: Variables) -> Any:
    return _call(local_response_norm, x, layer.dtype, stored.current(layer, LRN, variables))


def pool(layer: Any, x: ArrayLike, variables: Variables) -> jax.Array:
    arguments = stored.current(layer, POOL, variables)
    arguments["bias"] = variables["bias"] if layer.use_bias else None
    return _call(local_response_norm_pool, x, layer.dtype, arguments)


def l2(layer: Any, x: ArrayLike, variables: Variables) -> Any:
    x = checks.array("x", x)
    arguments = stored.current(layer, L2, variables)
    dtype = x.dtype if layer.dtype is None else layer.dtype
    if not layer.use_scale and dtype == x.dtype:
        return l2_normalize(x, **arguments)

    arguments["return_norm"] = True
    y, norm = l2_normalize(x.astype(_compute_dtype(x, dtype)), **arguments)
    if layer.epsilon * float(jnp.finfo(x.dtype).max) < 1:
        y = _without_gradient_at_zero(y, norm)  # there it is 1 / epsilon, which would overflow
    if layer.use_scale:
        scale = checks.array("scale", variables["scale"], shape=scale_shape(layer, x), scalar=True)
        if scale.ndim:
            scale = along_axis(scale, y, _channel_axis(x, *_scale_axis(layer)))
        y *= scale.astype(y.dtype)
    return (y.astype(dtype), norm) if layer.return_norm else y.astype(dtype)


@jax.jit
def _without_gradient_at_zero(y: jax.Array, norm: jax.Array) -> jax.Array:
    """Compiled, so that an eager call does not transfer the zeros to the device."""
    return jnp.where(norm == 0, 0.0, y)


def divisive(layer: Any, x: ArrayLike, variables: Variables) -> jax.Array:
    arguments = stored.current(layer, DIVISIVE, variables)
    if isinstance(weights := arguments["weights"], tuple):
        dtype = _compute_dtype(checks.array("x", x), layer.dtype)
        # An explicit transfer, which `jax.transfer_guard("disallow")` permits.
        with jax.ensure_compile_time_eval(), jax.enable_x64(dtype == np.float64):
            arguments["weights"] = jax.device_put(np.asarray(weights, dtype))
    return _call(divisive_norm, x, layer.dtype, arguments)


def grn(layer: Any, x: ArrayLike, variables: Variables, mask: ArrayLike | None) -> jax.Array:
    arguments = stored.current(layer, GRN, variables)
    arguments |= {"gamma": variables["gamma"], "beta": variables["beta"], "mask": mask}
    return _call(global_response_norm, x, layer.dtype, arguments)


def gdn(layer: Any, x: ArrayLike, variables: Variables) -> jax.Array:
    arguments = stored.current(layer, GDN, variables) | stored.gdn_constants(layer, variables)
    return _call(generalized_divisive_norm, x, layer.dtype, arguments)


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


def _call(function: Callable[..., Any], x: ArrayLike, dtype: Any, arguments: dict[str, Any]) -> Any:
    """Rounds `y` to `dtype` only at the end. A statistic that comes with it keeps its type."""
    x = checks.array("x", x)
    if dtype is None or dtype == x.dtype:
        return function(x, **arguments)
    result = function(x.astype(_compute_dtype(x, dtype)), **arguments)
    if isinstance(result, tuple):
        return result[0].astype(dtype), result[1]
    return result.astype(dtype)


def _compute_dtype(x: jax.Array, dtype: np.dtype | None) -> np.dtype:
    """At least float32, and wide enough for both the input and the result."""
    own = statistic_dtype(x.dtype)
    return own if dtype is None else np.promote_types(own, statistic_dtype(dtype))
