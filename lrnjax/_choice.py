"""Asking which implementation `implementation=None` picks."""

from __future__ import annotations

from typing import Any

import jax

from lrnjax import _checks, _compat, _sharding
from lrnjax._checks import Ints
from lrnjax._dispatch import Choice, choose
from lrnjax._lrn import Reduction, describe
from lrnjax._operations import L2, Operation, Target


def choose_implementation(
    x: Any,
    size: Ints = 5,
    *,
    alpha: Any = 1e-4,
    beta: Any = 0.75,
    k: Any = 1.0,
    axis: Ints = -1,
    reduction: Reduction = "mean",
    before: Ints | None = None,
    function: str = "local_response_norm",
    platform: str | None = None,
) -> Choice:
    """The `name` of the implementation that `implementation=None` picks, and the `reason`.

    >>> import jax.numpy as jnp, lrnjax
    >>> lrnjax.choose_implementation(jnp.ones((32, 27, 27, 96)), platform="tpu").name
    'xla'

    Args:
        x: An array or a `jax.ShapeDtypeStruct`, whose device and sharding count too. A tracer
            shows its mesh but not its device, so ask outside `jit`.
        function: `"local_response_norm"`, whose other arguments these are, or `"l2_normalize"`,
            for which only `axis` counts.
        platform: `"cpu"`, `"cuda"`, `"rocm"` or `"tpu"`. The default is where `x` is.
    """
    x = x if isinstance(x, jax.ShapeDtypeStruct) else _checks.array("x", x)
    dtype = _checks.float_dtype("x", x.dtype)
    _checks.one_of("function", function, ("local_response_norm", "l2_normalize"))
    _checks.one_of("platform", platform, (None, "cpu", "cuda", "rocm", "tpu"))
    op: Operation
    if function == "l2_normalize":
        op = L2(tuple(sorted(_checks.axes("axis", axis, x.ndim))), 0.0)
    else:
        op = describe(x.shape, dtype, size, alpha, beta, k, axis, reduction, before)

    devices = _devices(x)
    shape, partitioned = x.shape, len(devices) > 1 or _sharding.spans_devices(x)
    if _sharding.shards_are_independent(x, op.axes):
        shape, partitioned = _sharding.shard_shape(x), False
    target = _compat.device_target((devices or jax.devices())[0], partitioned=partitioned)
    if platform is not None and platform != target.platform:
        target = Target(platform, partitioned=partitioned)
    return choose(op, jax.ShapeDtypeStruct(shape, dtype), target, None)


def _devices(x: Any) -> list[Any]:
    """Those that hold `x`, if it tells."""
    sharding = None if _checks.is_traced(x) else x.sharding
    if sharding is None or isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return []
    return list(sharding.device_set)
