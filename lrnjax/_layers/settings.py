"""Checks a layer's settings when it is built, as far as that needs no input.

Each function returns the settings in a form that hashes and compares by value.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np

from lrnjax._core import checks
from lrnjax._core.op import Implementation
from lrnjax._core.padding import Padding
from lrnjax._layers import stored
from lrnjax._ops.gdn.api import check_exponent
from lrnjax._ops.lrn.api import make_lrn_op
from lrnjax._ops.pool.api import check_pooling

Settings: TypeAlias = dict[str, Any]

LRN = ("size", "alpha", "beta", "k", "axis", "reduction", "before")
POOLING = ("window_shape", "strides", "padding")
POOL_FLAGS = ("relu", "ceil_mode", "pool_first")

_LARGEST_RANK = 64


def local_response_norm(layer: Any) -> Settings:
    s = _read(layer, *LRN, "implementation", flags=("cache_scale", "return_scale"))
    s["learnable"] = _learnable(layer.learnable, stored.LRN_CONSTANTS, s)
    _check_lrn(s)
    return s


def local_response_norm_pool(layer: Any) -> Settings:
    s = _read(layer, *LRN, *POOLING, "implementation", flags=(*POOL_FLAGS, "use_bias"))
    checks.integer("axis", s["axis"])
    s["learnable"] = _learnable(layer.learnable, stored.LRN_CONSTANTS, s)
    _check_lrn(s)
    check_pooling(*(s[name] for name in POOLING))
    return s


def l2_normalize(layer: Any) -> Settings:
    names = ("axis", "epsilon", "feature_axis", "implementation")
    s = _read(layer, *names, flags=("return_norm", "use_scale"))
    axes = _axes("axis", s["axis"], allow_empty=True)
    checks.number("epsilon", s["epsilon"], minimum=0)
    if checks.is_traced(s["feature_axis"]) or s["feature_axis"] not in (None, ()):
        checks.integer("feature_axis", s["feature_axis"])
    if s["feature_axis"] is None and s["use_scale"] and len(axes) != 1:
        raise ValueError(
            f"feature_axis must say where the channels are, for a scale with axis={s['axis']}, "
            "or be () for one scale in all, got None"
        )
    return s


def divisive_norm(layer: Any) -> Settings:
    s = _read(layer, "weights", "beta", "k", "axis", "padding", "implementation")
    _check_weights(s["weights"], s["axis"])
    s["learnable"] = _learnable(layer.learnable, stored.DIVISIVE_CONSTANTS, s)
    checks.constant("beta", s["beta"], np.dtype(_float_for(s)))
    checks.constant("k", s["k"], np.dtype(_float_for(s)), minimum=0)
    checks.one_of("padding", s["padding"], get_args(Padding))
    return s


def global_response_norm(layer: Any) -> Settings:
    s = _read(layer, "axis", "spatial_axes", "epsilon", "implementation")
    axis = checks.integer("axis", s["axis"])
    if s["spatial_axes"] is not None and axis in _axes("spatial_axes", s["spatial_axes"]):
        raise ValueError(f"spatial_axes must not include axis={axis}, got {s['spatial_axes']}")
    checks.number("epsilon", s["epsilon"], minimum=0)
    return s


def generalized_divisive_norm(layer: Any) -> Settings:
    names = ("axis", "beta_min", "gamma_init", "alpha", "epsilon", "kernel_size", "padding")
    s = _read(layer, *names, flags=("inverse", "depthwise"))
    checks.integer("axis", s["axis"])
    checks.number("beta_min", s["beta_min"], minimum=0)
    checks.number("gamma_init", s["gamma_init"], minimum=0)
    for name in ("alpha", "epsilon"):
        check_exponent(name, s[name], np.dtype(_float_for(s)))
    checks.one_of("padding", s["padding"], get_args(Padding))
    sizes = s["kernel_size"] if checks.is_sequence(s["kernel_size"]) else [s["kernel_size"]]
    s["kernel_size"] = tuple(checks.integer("kernel_size", n, minimum=1) for n in sizes)
    if s["depthwise"] and not sizes:
        raise ValueError("kernel_size must give a window if depthwise=True, got ()")
    return s


def check_initializers(**initializers: object) -> None:
    for name, value in initializers.items():
        if not callable(value):
            raise TypeError(
                f"{name} must be an initializer, such as jax.nn.initializers.constant(...), "
                f"got {value!r}"
            )


def _read(layer: Any, *names: str, flags: Sequence[str] = ()) -> Settings:
    """The named settings, with those checked that need no rule of the layer's own."""
    for name in (*names, *flags):
        checks.check_not_masked(name, getattr(layer, name))
    s = {name: _frozen(getattr(layer, name)) for name in names}
    s |= {name: checks.flag(name, _frozen(getattr(layer, name))) for name in flags}
    checks.one_of("implementation", s.get("implementation"), (None, *get_args(Implementation)))
    s["dtype"] = None if layer.dtype is None else _float_dtype("dtype", layer.dtype)
    s["param_dtype"] = _float_dtype("param_dtype", layer.param_dtype)
    return s


def _frozen(value: Any) -> Any:
    """Nested tuples of Python scalars for lists and concrete arrays, or one array if traced."""
    value = checks.unwrap(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not checks.is_traced(value):
        value = jax.device_get(value).tolist()
    if not checks.is_sequence(value):
        return value
    entries = tuple(map(_frozen, value))
    return jnp.asarray(entries) if any(map(checks.is_traced, entries)) else entries


def _float_dtype(name: str, value: Any) -> np.dtype:
    for dtype in map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)):
        if value is not None and dtype == value:
            return dtype
    raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {value!r}")


def _float_for(s: Settings) -> Any:
    """The widest type that an input may have. JAX warns of a traced float64 that is disabled."""
    return jnp.result_type(float) if any(map(checks.is_traced, s.values())) else np.float64


def _axes(name: str, value: Any, *, allow_empty: bool = False) -> list[int]:
    """As given: whether a negative axis repeats a positive one depends on the input."""
    axes = [checks.integer(name, a) for a in (value if checks.is_sequence(value) else [value])]
    checks.axes(name, value, _rank(axes), allow_empty=allow_empty)
    return axes


def _rank(axes: Sequence[int]) -> int:
    """One at which the axes all exist, and the negative ones all follow the others."""
    return min(max([*axes, 0]) + 1 - min([*axes, 0]), _LARGEST_RANK)


def _check_lrn(s: Settings) -> None:
    """The function's own checks, with an input that suits any valid settings."""
    x = jax.ShapeDtypeStruct((1,) * _rank(_axes("axis", s["axis"])), _float_for(s))
    make_lrn_op(x, **{name: s[name] for name in LRN})


def _check_weights(weights: Any, axis: Any) -> None:
    if not checks.is_traced(weights):
        try:
            entries = np.asarray(weights)
        except ValueError as error:
            raise TypeError(f"weights must be an array, got {weights!r}") from error
        if entries.dtype.kind not in "biuf":
            raise TypeError(f"weights must be an array of real numbers, got {weights!r}")
        checks.check_not_negative("weights", entries)
    shape = np.shape(weights)
    if len(shape) != len(_axes("axis", axis)) or 0 in shape:
        raise ValueError(
            f"weights must have one non-empty axis for each in axis={axis}, got shape {shape}"
        )


def _learnable(given: Any, allowed: tuple[str, ...], s: Settings) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, Collection):
        raise TypeError(f"learnable must be a subset of {allowed}, got {names!r}")
    for name in names:
        checks.one_of("learnable", name, allowed)
        if not checks.is_traced(s[name]):
            _check_start(name, s[name])
    return tuple(name for name in allowed if name in names)


def _check_start(name: str, start: Any) -> None:
    low, high = stored.RANGES[name]
    if name == "weights":
        if not low < (largest := np.max(start)) < high:
            raise ValueError(
                f"the largest of learnable weights must start between 0 and {high:g}, "
                f"got {largest:g}"
            )
    elif not low < checks.number(name, start) < high:
        raise ValueError(
            f"a learnable {name} must start between {low:g} and {high:g}, got {start!r}"
        )
