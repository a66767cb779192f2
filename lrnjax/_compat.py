"""Everything that lrnjax takes from JAX's half-public interfaces, to be mended in one place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from lrnjax._operations import Target

__all__ = ["Primitive", "SymbolicZero"]


def like(
    x: jax.Array, shape: Sequence[int] | None = None, dtype: Any = None
) -> jax.ShapeDtypeStruct:
    """The type of a kernel's result: inside `shard_map` it varies over the axes that `x` does."""
    aval = jax.typeof(x)
    return jax.ShapeDtypeStruct(
        aval.shape if shape is None else tuple(shape),
        aval.dtype if dtype is None else dtype,
        sharding=aval.sharding.update(spec=jax.P()) if aval.sharding.mesh.manual_axes else None,
        manual_axis_type=aval.manual_axis_type,
    )


def varying_axes(x: jax.Array) -> frozenset[Any]:
    """The `shard_map` axes over which `x` varies."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def retyped(aval: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """`aval` with another dtype, and some axes reduced to 1, which are then not sharded."""
    spec = [s if n == m else None for s, n, m in zip(aval.sharding.spec, shape, aval.shape)]  # noqa: B905
    return aval.update(shape=shape, dtype=dtype, sharding=aval.sharding.update(spec=jax.P(*spec)))


def device_target(device: Any, *, partitioned: bool) -> Target:
    """The target of a call that runs on `device`."""
    platform = device.platform
    if platform == "gpu":
        platform = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    return Target(platform, device.device_kind, partitioned)


def _lowering_target(ctx: Any, platform: str) -> Target:
    module, mesh = ctx.module_context, ctx.avals_in[-1].sharding.mesh
    if hasattr(module.axis_context, "manual_axes"):  # inside shard_map or pmap
        sizes, manual = module.axis_context.mesh.shape, module.axis_context.manual_axes
        partitioned = any(size > 1 and name not in manual for name, size in sizes.items())
    else:
        partitioned = getattr(module.axis_context, "num_devices", 1) > 1
    # Compiling ahead of time for an absent device names it in the mesh, and nowhere else.
    devices = [m.abstract_device for m in (mesh, jax.sharding.get_abstract_mesh())]
    kinds = [device.device_kind for device in devices if device is not None]
    if module.backend is not None:
        first = module.backend.devices()[0]
        kinds.append(first.device_kind)
    kind = next((k for k in kinds if (k == "cpu") == (platform == "cpu")), None)
    return Target(platform, kind, partitioned, module.lowering_parameters.for_export)


def define_lowering(primitive: Primitive, rule: Callable[..., Sequence[jax.Array]]) -> None:
    """Lowers `primitive` to the JAX function `rule(target, *operands, **params)`."""

    def register(platform: str | None) -> None:
        def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
            target = _lowering_target(ctx, platform or ctx.module_context.platforms[0])
            return mlir.lower_fun(lambda *xs: rule(target, *xs, **params))(ctx, *operands)

        mlir.register_lowering(primitive, lower, platform=platform)

    # One rule for each platform, so that a multi-platform export gets the form that suits each.
    for platform in ("cpu", "cuda", "rocm", "tpu", None):
        register(platform)


def define_jvp(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(operands, tangents, **params)` gets None for a tangent that is known to be zero."""

    def jvp(operands: Any, tangents: Any, **params: Any) -> Any:
        return rule(operands, [None if type(t) is ad.Zero else t for t in tangents], **params)

    ad.primitive_jvps[primitive] = jvp


def define_transpose(primitive: Primitive, rule: Callable[..., jax.Array]) -> None:
    """For one result, linear in the last operand: `rule(cotangent, *other_operands, **params)`."""

    def transpose(cotangents: Any, *operands: Any, **params: Any) -> Any:
        (cotangent,), others = cotangents, operands[:-1]
        if any(map(ad.is_undefined_primal, others)):
            raise NotImplementedError("normalization is not linear in x, so it has no transpose")
        last = None if type(cotangent) is ad.Zero else rule(cotangent, *others, **params)
        return [None] * len(others) + [last]

    ad.primitive_transposes[primitive] = transpose


def define_batching(primitive: Primitive, may_share: Callable[..., Sequence[bool]]) -> None:
    """Batches `primitive` by one call, with the new axis in front.

    `may_share(operands, **params)` says which operands can do without it if they are unmapped.
    """

    def batch(axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
        mapped = [dim is not None for dim in dims]
        if any(mapped):
            operands = [
                v
                if shared and dim is None
                else batching.bdim_at_front(v, dim, axis.size, axis.explicit_mesh_axis)
                for v, dim, shared in zip(
                    operands, dims, may_share(operands, **params), strict=True
                )
            ]
        results = primitive.bind(*operands, **params)
        return results, [0 if any(mapped) else None] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch
