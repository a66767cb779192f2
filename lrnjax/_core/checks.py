"""Argument checks. Every error names the argument, what was expected and what came."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from lrnjax._core.op import Constant


class _HoldsArray(Protocol):
    """An `nnx.Param`, or another object that JAX can turn into an array."""

    def __jax_array__(self) -> Any: ...


ArrayLike = jax.typing.ArrayLike | _HoldsArray
Ints = int | Sequence[int]

_FLOATS = tuple(np.dtype(t) for t in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64))


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list | range)


def unwrap(value: Any) -> Any:
    """The array inside an `nnx.Param` or the like. Anything else is returned as it is."""
    holds_array = hasattr(type(value), "__jax_array__") and not is_traced(value)
    return value.__jax_array__() if holds_array else value


def _describe(value: Any) -> str:
    if is_traced(value):
        return f"a traced {jax.typeof(value).str_short()}"
    if getattr(value, "shape", ()) != ():
        return f"an array of shape {value.shape}"
    return repr(value)


def _is_real_scalar(value: Any) -> bool:
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        kinds = (jnp.integer, jnp.floating)
        return value.shape == () and any(jnp.issubdtype(value.dtype, kind) for kind in kinds)
    return isinstance(value, int | float) and not isinstance(value, bool)


def _on_host(value: Any) -> Any:
    """An explicit transfer, which `jax.transfer_guard("disallow")` permits."""
    return jax.device_get(value) if isinstance(value, jax.Array) else value


def check_not_masked(name: str, value: Any) -> None:
    """Converting a masked array would drop its mask without a word."""
    if any(isinstance(leaf, np.ma.MaskedArray) for leaf in jax.tree.leaves(value)):
        raise TypeError(f"{name} must not be a masked array: fill it first, with .filled(0)")


def _check_minimum(name: str, value: float, minimum: float | None) -> None:
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")


def integer(name: str, value: Any, *, minimum: int | None = None) -> int:
    """A Python or NumPy integer, as an int."""
    if is_traced(value):
        raise TypeError(f"{name} must be a static integer, got {_describe(value)}")
    check_not_masked(name, value)
    value = _on_host(value)
    if not _is_real_scalar(value) or isinstance(np.asarray(value).item(), float):
        raise TypeError(f"{name} must be an integer, got {_describe(value)}")
    if abs(int(value)) >= 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
    _check_minimum(name, value, minimum)
    return operator.index(value)


def number(
    name: str, value: Any, *, minimum: float | None = None, dtype: np.dtype | None = None
) -> float:
    """A Python or NumPy scalar that is finite, in `dtype` too, as a float."""
    if is_traced(value := unwrap(value)):
        raise TypeError(f"{name} must be a static number, got {_describe(value)}")
    check_not_masked(name, value)
    if not _is_real_scalar(value):
        raise TypeError(f"{name} must be a real scalar, got {_describe(value)}")
    try:
        result = float(_on_host(value))
    except OverflowError:  # a Python int has no bound
        result = math.inf
    if not math.isfinite(result):
        raise ValueError(f"{name} must be finite, got {result}")
    if dtype is not None and abs(result) > float(jnp.finfo(dtype).max):
        raise ValueError(f"{name} must be finite in {dtype}, got {result}")
    _check_minimum(name, result, minimum)
    return result


def constant(name: str, value: Any, dtype: np.dtype, *, minimum: float | None = None) -> Constant:
    """A number that may be traced. JAX arrays stay arrays, so a new value compiles nothing."""
    if not is_traced(value := unwrap(value)):
        concrete = number(name, value, minimum=minimum, dtype=dtype)
        if not isinstance(value, jax.Array):
            return concrete
    elif not _is_real_scalar(value):
        raise TypeError(f"{name} must be a real scalar, got {_describe(value)}")
    return jnp.asarray(value, dtype)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a static True or False, got {_describe(value)}")
    return bool(value)


def one_of(name: str, value: Any, options: Collection[str | None]) -> Any:
    if not isinstance(value, str | None) or value not in options:
        expected = ", ".join(map(repr, options))
        raise ValueError(f"{name} must be one of {expected}, got {_describe(value)}")
    return value


def axes(name: str, value: Any, ndim: int, *, allow_empty: bool = False) -> tuple[int, ...]:
    """One axis or several distinct ones, as negative indices in the order given."""
    given = [integer(name, a) for a in (value if is_sequence(value) else [value])]
    if not given and not allow_empty:
        raise ValueError(f"{name} must name at least one axis, got {value!r}")
    if not all(-ndim <= a < ndim for a in given):
        raise ValueError(
            f"{name} must be from {-ndim} to {ndim - 1} for an input of rank {ndim}, got {value}"
        )
    negative = tuple(a % ndim - ndim for a in given)
    if len(set(negative)) < len(negative):
        raise ValueError(f"{name} must not repeat an axis, got {value}")
    return negative


def window_axes(window: str, count: int, axis: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The `count` negative axes before the channel `axis` if it is last, or else those after it."""
    channel = axis % len(shape) - len(shape)
    first = channel - count if channel == -1 else channel + 1
    if first < -len(shape) or first + count > 0:
        side = "before" if channel == -1 else "after"
        raise ValueError(f"{window} needs {count} axes {side} axis={axis}, got x of shape {shape}")
    return tuple(range(first, first + count))


def float_dtype(name: str, dtype: np.dtype) -> np.dtype:
    """The float type that an input of `dtype` is taken as."""
    if jnp.issubdtype(dtype, jnp.integer) or dtype == jnp.bool_:
        return jnp.result_type(float)
    if dtype not in _FLOATS:
        expected = "float16, bfloat16, float32, float64, an integer type or bool"
        raise TypeError(f"{name} must have dtype {expected}, got {dtype}")
    return jnp.result_type(dtype)  # float64 follows `jax_explicit_x64_dtypes`


def as_array(name: str, value: Any) -> jax.Array | np.ndarray:
    """An array of any dtype."""
    value = unwrap(value)
    check_not_masked(name, value)
    if isinstance(value, jax.Ref):
        raise TypeError(f"{name} must be an array, got a mutable ref: read it with {name}[...]")
    if isinstance(value, jax.Array | np.ndarray):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0]
        raise TypeError(
            f"{name} must be an array, got {type(value).__name__}, which does not convert: {cause}"
        ) from error


def array(
    name: str, value: Any, *, shape: tuple[int, ...] | None = None, scalar: bool = False
) -> jax.Array:
    """A float array, of rank 1 or more unless it may be a `scalar`."""
    value = as_array(name, value)
    if isinstance(value, np.ndarray) and value.dtype == np.float64:
        dtype = jnp.result_type(float)  # as in jax.numpy, it is not a request for float64
    else:
        dtype = float_dtype(name, value.dtype)
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {value.shape}")
    if value.ndim == 0 and not scalar:
        raise ValueError(f"{name} must have at least one axis, got a scalar")
    if isinstance(value, jax.Array) and value.dtype == dtype and not value.weak_type:
        return value
    return jnp.asarray(value, dtype)


def not_negative(name: str, value: Any, *, scalar: bool = False) -> jax.Array:
    """An `array` that is finite and at least 0. The values of a traced one cannot be checked."""
    result = array(name, value, scalar=scalar)  # under jit it is traced even if `value` is not
    if not any(map(is_traced, jax.tree.leaves(value))):
        with np.errstate(over="ignore"):
            check_not_negative(name, np.asarray(jax.device_get(unwrap(value)), result.dtype))
    return result


def check_not_negative(name: str, value: Any) -> None:
    """For values on the host. It starts no back end."""
    values = np.asarray(value, np.float64)
    if (bad := values[~np.isfinite(values) | (values < 0)]).size:
        raise ValueError(f"{name} must be finite and at least 0, got {bad[0]}")
