"""Checks a layer's settings when it is built.

The settings that a layer passes on are checked by its function, in a call on an abstract input.
Each function here returns all the settings, in a form that hashes and compares by value.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lrnjax._core import checks
from lrnjax._layers import calls, stored
from lrnjax._ops.gdn.api import generalized_divisive_norm
from lrnjax._ops.grn.api import global_response_norm
from lrnjax._ops.l2.api import l2_normalize
from lrnjax._ops.lrn.api import local_response_norm
from lrnjax._ops.lrn.divisive import divisive_norm
from lrnjax._ops.pool.api import local_response_norm_pool

# The abstract input has so many axes that no positive axis of a real input meets a negative one.
_INPUT = jax.ShapeDtypeStruct((1,) * 16, np.float64)

# The abstract calls that have passed. Linen builds its layers anew in every `apply`.
_accepted: set[str] = set()


def for_lrn(layer: Any) -> dict[str, Any]:
    passed_on = _read(layer, *calls.LRN)
    _try(local_response_norm, x=_INPUT, **passed_on)
    return passed_on | _learnable(layer, stored.LRN_CONSTANTS, passed_on) | _dtypes(layer)


def for_pool(layer: Any) -> dict[str, Any]:
    passed_on = _read(layer, *calls.POOL)
    sizes = [n for n in jax.tree.leaves(passed_on["window_shape"]) if isinstance(n, int)]
    holds_the_window = _INPUT.update(shape=(max([1, *sizes]),) * _INPUT.ndim)
    _try(local_response_norm_pool, x=holds_the_window, **passed_on)
    own = {"use_bias": checks.flag("use_bias", _frozen(layer.use_bias))}
    return passed_on | own | _learnable(layer, stored.LRN_CONSTANTS, passed_on) | _dtypes(layer)


def for_l2(layer: Any) -> dict[str, Any]:
    passed_on = _read(layer, *calls.L2)
    _try(l2_normalize, x=_INPUT, **passed_on)
    own = _read(layer, "use_scale", "feature_axis")
    use_scale, feature_axis = checks.flag("use_scale", own["use_scale"]), own["feature_axis"]
    if feature_axis is None:
        if use_scale and np.size(passed_on["axis"]) != 1:
            raise ValueError(
                "feature_axis must say where the channels are, for a scale with "
                f"axis={passed_on['axis']}, or be () for one scale in all, got None"
            )
    elif checks.is_traced(feature_axis) or feature_axis != ():
        checks.integer("feature_axis", feature_axis)
    return passed_on | own | _dtypes(layer)


def for_divisive(layer: Any) -> dict[str, Any]:
    passed_on = _read(layer, *calls.DIVISIVE)
    _try(divisive_norm, x=_INPUT, **passed_on)
    return passed_on | _learnable(layer, stored.DIVISIVE_CONSTANTS, passed_on) | _dtypes(layer)


def for_grn(layer: Any) -> dict[str, Any]:
    passed_on = _read(layer, *calls.GRN)
    _try(global_response_norm, x=_INPUT, gamma=0.0, beta=0.0, **passed_on)
    return passed_on | _dtypes(layer)


def for_gdn(layer: Any) -> dict[str, Any]:
    own = _read(layer, "beta_min", "gamma_init", "kernel_size", "depthwise")
    checks.number("beta_min", own["beta_min"], minimum=0)
    checks.number("gamma_init", own["gamma_init"], minimum=0)
    sizes = own["kernel_size"] if checks.is_sequence(own["kernel_size"]) else [own["kernel_size"]]
    own["kernel_size"] = tuple(checks.integer("kernel_size", n, minimum=1) for n in sizes)
    if checks.flag("depthwise", own["depthwise"]) and not sizes:
        raise ValueError("kernel_size must give a window if depthwise=True, got ()")

    passed_on = _read(layer, *calls.GDN)
    gamma = jax.ShapeDtypeStruct((*own["kernel_size"], 1, 1), np.float64)
    _try(generalized_divisive_norm, x=_INPUT, gamma=gamma, beta=1.0, **passed_on)
    return passed_on | own | _dtypes(layer)


def check_initializers(**initializers: object) -> None:
    for name, value in initializers.items():
        if not callable(value):
            raise TypeError(
                f"{name} must be an initializer, such as jax.nn.initializers.constant(...), "
                f"got {value!r}"
            )


def _try(function: Callable[..., Any], **arguments: Any) -> None:
    """Raises what `function` raises. It computes nothing, and starts no back end."""
    abstract = {
        name: jax.ShapeDtypeStruct(value.shape, value.dtype)
        for name, value in arguments.items()
        if checks.is_traced(value) or isinstance(value, jax.ShapeDtypeStruct)
    }
    # Text tells apart what `==` does not, such as 1, 1.0 and True.
    call = repr((function, arguments | abstract))
    if call not in _accepted:
        with jax.enable_x64(True):  # the real input may be float64, which admits the most
            jax.eval_shape(functools.partial(function, **arguments), **abstract)
        _accepted.add(call)


def _read(layer: Any, *names: str) -> dict[str, Any]:
    return {name: _frozen(getattr(layer, name)) for name in names}


def _frozen(value: Any) -> Any:
    """Nested tuples of Python scalars for lists and concrete arrays, or one array if traced."""
    value = checks.unwrap(value)
    if checks.is_traced(value) or np.ma.isMaskedArray(value):  # a masked one is about to be refused
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = jax.device_get(value).tolist()
    if not checks.is_sequence(value):
        return value
    entries = tuple(map(_frozen, value))
    return jnp.asarray(entries) if any(map(checks.is_traced, entries)) else entries


def _dtypes(layer: Any) -> dict[str, np.dtype | None]:
    return {
        "dtype": None if layer.dtype is None else _float_dtype("dtype", layer.dtype),
        "param_dtype": _float_dtype("param_dtype", layer.param_dtype),
    }


def _float_dtype(name: str, value: Any) -> np.dtype:
    for dtype in map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)):
        if value is not None and dtype == value:
            return dtype
    raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {value!r}")


def _learnable(layer: Any, allowed: tuple[str, ...], starts: dict[str, Any]) -> dict[str, Any]:
    names = (layer.learnable,) if isinstance(layer.learnable, str) else layer.learnable
    if not isinstance(names, Collection):
        raise TypeError(f"learnable must be a subset of {allowed}, got {names!r}")
    for name in names:
        checks.one_of("learnable", name, allowed)
        if not checks.is_traced(starts[name]):
            _check_start(name, starts[name])
    return {"learnable": tuple(name for name in allowed if name in names)}


def _check_start(name: str, start: Any) -> None:
    low, high = stored.RANGES[name]
    if not low < (largest := np.max(start)) < high:
        subject = "the largest of learnable weights" if name == "weights" else f"a learnable {name}"
        raise ValueError(f"{subject} must start between {low:g} and {high:g}, got {largest:g}")
