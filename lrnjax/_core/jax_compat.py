"""Everything that lrnjax takes from JAX's half-public interfaces, to be mended in one place."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.backend import get_default_device as default_device
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from lrnjax._core.op import Tangents, Target

__all__ = ["Primitive", "default_device"]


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


def keeping_float64(arrays: Any) -> AbstractContextManager[Any]:
    """Turns on 64-bit types if one of `arrays`, a pytree of arrays or their types, is float64.

    JAX may run a rule after the caller's `enable_x64` block has ended. And with
    `jax_explicit_x64_dtypes="allow"` alone, it would round NumPy's constants to float32.
    """
    wide = any(getattr(v, "dtype", None) == np.float64 for v in jax.tree.leaves(arrays))
    return jax.enable_x64(True) if wide else nullcontext()


def varying_axes(x: jax.Array) -> frozenset[Any]:
    """The `shard_map` axes over which `x` varies."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def retyped(aval: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """`aval` with another dtype and shape. A resized axis stays sharded if it divides evenly."""
    mesh = aval.sharding.mesh

    def entry(names: Any, old: int, new: int) -> Any:
        parts = math.prod(mesh.shape[name] for name in jax.tree.leaves(names))
        return names if names is None or new == old or (new > 1 and new % parts == 0) else None

    spec = jax.P(*map(entry, aval.sharding.spec, aval.shape, shape))
    return aval.update(shape=shape, dtype=dtype, sharding=aval.sharding.update(spec=spec))


def zeros(aval: Any) -> jax.Array:
    """Zeros of exactly this type, sharding and varying axes included."""
    return ad.zeros_like_aval(aval)


def stored(v: jax.Array, axis: int) -> jax.Array:
    """`v`, which XLA will store. It would otherwise compute it again for each tap that reads it.

    On a CPU, jax 0.10 fuses across a barrier but not across padding, which goes along `axis`.
    """
    if jax.__version_info__ >= (0, 12):
        return lax.optimization_barrier(v)
    widths = [(0, int(a == axis % v.ndim), 0) for a in range(v.ndim)]
    padded = lax.optimization_barrier(lax.pad(v, np.zeros((), v.dtype), widths))
    return lax.slice_in_dim(padded, 0, v.shape[axis], axis=axis)


def is_zero_tangent(tangent: Any) -> bool:
    """Whether a tangent or cotangent is known to be zero, as that of an integer array is."""
    return isinstance(tangent, SymbolicZero | ad.Zero) or tangent.dtype == jax.dtypes.float0


def varying_tangents(**tangents: Any) -> Tangents:
    """Leaves out those that are known to be zero, and those of static fields."""
    return {
        name: tangent
        for name, tangent in tangents.items()
        if not isinstance(tangent, float | None) and not is_zero_tangent(tangent)
    }


def register_cpu_target(name: str, capsule: Any) -> None:
    """Registers an FFI handler at once, so that a jaxlib that refuses it raises here.

    `jax.ffi.register_ffi_target` waits for the back end, whose start a refusal would then break.
    """
    from jaxlib import _jax  # private, so a jaxlib without it must not break `import lrnjax`

    _jax.register_custom_call_target(name, capsule, "cpu", 1)
    jax.ffi.register_ffi_target_as_batch_partitionable(name)


def batch_partitioning(
    operands: Sequence[Any], results: Sequence[Any], axes: int
) -> AbstractContextManager[Any]:
    """Lets XLA split an FFI call that is made in this context along its first `axes` axes.

    The partitioner reads `num_batch_dims`, and sharding propagation reads a Shardy rule. In that
    rule, all arrays share a factor for each batch axis, and any other axis has one of its own.
    """
    names = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{n}" for n in itertools.count(1)))
    sizes: dict[str, int] = {}

    def new_factors(shape: Sequence[int]) -> list[str]:
        factors = list(itertools.islice(names, len(shape)))
        sizes.update(zip(factors, shape, strict=True))
        return factors

    shared = new_factors(operands[0].shape[:axes])
    left, right = (
        ", ".join(f"[{', '.join(shared + new_factors(v.shape[axes:]))}]" for v in arrays)
        for arrays in (operands, results)
    )
    factors = ", ".join(f"{name}={size}" for name, size in sizes.items())
    rule = f"#sdy.op_sharding_rule<({left})->({right}) {{{factors}}}, custom>"
    return set_xla_metadata(num_batch_dims=axes, **{"xla.sdy.sharding_rule": rule})


def devices_of(platform: str) -> list[Any]:
    """The devices of every process in the job. Empty if this process lacks the platform."""
    try:
        return jax.devices(platform)
    except RuntimeError:
        return []


def device_target(device: Any) -> Target:
    """The target of a call that runs on `device`."""
    platform = device.platform
    if platform == "gpu":
        platform = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    capability = _compute_capability(device) if platform == "cuda" else None
    return Target(platform, device.device_kind, compute_capability=capability)


def _compute_capability(device: Any) -> tuple[int, int] | None:
    """A device that is present gives it as "9.0". An abstract one does not give it."""
    match = re.match(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    return match and (int(match[1]), int(match[2]))


def _lowering_target(ctx: Any, platform: str) -> Target:
    module = ctx.module_context
    if hasattr(module.axis_context, "manual_axes"):  # inside shard_map or pmap
        sizes, manual = module.axis_context.mesh.shape, module.axis_context.manual_axes
        count = math.prod(size for name, size in sizes.items() if name not in manual)
    else:
        count = getattr(module.axis_context, "num_devices", 1)
    # Compiling ahead of time for an absent device names it in a mesh, and nowhere else.
    meshes = [*(aval.sharding.mesh for aval in ctx.avals_in), jax.sharding.get_abstract_mesh()]
    devices = [mesh.abstract_device for mesh in meshes if mesh.abstract_device is not None]
    devices += module.backend.devices()[:1] if module.backend is not None else []
    kinds = (device.device_kind for device in devices)
    kind = next((k for k in kinds if (k == "cpu") == (platform == "cpu")), None)
    capabilities = (_compute_capability(d) for d in devices if d.device_kind == kind)
    capability = next(filter(None, capabilities), None) if platform == "cuda" else None
    return Target(platform, kind, count, module.lowering_parameters.for_export, capability)


def define_lowering(primitive: Primitive, rule: Callable[..., Sequence[jax.Array]]) -> None:
    """Lowers `primitive` to the JAX function `rule(target, *operands, **params)`."""

    def register(platform: str | None) -> None:
        def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
            target = _lowering_target(ctx, platform or ctx.module_context.platforms[0])
            with keeping_float64(ctx.avals_in):
                return mlir.lower_fun(lambda *xs: rule(target, *xs, **params))(ctx, *operands)

        mlir.register_lowering(primitive, lower, platform=platform)

    # One rule for each platform, so that a multi-platform export gets the form that suits each.
    for platform in ("cpu", "cuda", "rocm", "tpu", None):
        register(platform)


def define_jvp(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(operands, tangents, **params)` gets None for a tangent that is known to be zero."""

    def jvp(operands: Any, tangents: Any, **params: Any) -> Any:
        results, tangents = rule(operands, _none_for_zero(tangents), **params)
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if is_zero_tangent(t) else t
            for result, t in zip(results, tangents, strict=True)
        ]

    ad.primitive_jvps[primitive] = jvp


def define_transpose(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(cotangents, operands, **params)` gives a cotangent, or None, for each operand.

    It gets None for a cotangent that is known to be zero, and for an operand being transposed.
    """

    def transpose(cotangents: Any, *operands: Any, **params: Any) -> Any:
        known = [None if ad.is_undefined_primal(v) else v for v in operands]
        results = rule(_none_for_zero(cotangents), known, **params)
        return [c if v is None else None for c, v in zip(results, known, strict=True)]

    ad.primitive_transposes[primitive] = transpose


def define_batching(primitive: Primitive, rule: Callable[..., Sequence[jax.Array]]) -> None:
    """`rule(operands, mapped, batched, **params)` gives results with the new axis in front.

    `mapped[i]` says whether operand `i` has that axis, and `batched(i)` is it with one in front.
    """

    def batch(axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
        def batched(i: int) -> jax.Array:
            v = operands[i]
            if axis.explicit_mesh_axis and jax.typeof(v).sharding.mesh.empty:
                # It was made outside the mesh, so JAX would leave its new axis whole.
                mesh = jax.typeof(operands[mapped.index(True)]).sharding.mesh
                v = jax.sharding.reshard(v, jax.NamedSharding(mesh, jax.P()))
            return batching.bdim_at_front(v, dims[i], axis.size, axis.explicit_mesh_axis)

        mapped = [dim is not None for dim in dims]
        if not any(mapped):
            results = primitive.bind(*operands, **params)
            return results, [None] * len(results)
        results = rule(operands, mapped, batched, **params)
        return results, [0] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch


def define_dce(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(used, **params)` gives the results to keep, at least those used, and new parameters."""

    def dce(used: list[bool], *others: Any) -> Any:
        equation = others[-1]  # jax 0.12 passes one more argument before it
        if not any(used):
            return [False] * len(equation.invars), None
        kept, params = rule(used, **equation.params)
        results = list(itertools.compress(equation.outvars, kept))
        return [True] * len(equation.invars), equation.replace(outvars=results, params=params)

    partial_eval.dce_rules[primitive] = dce


def _none_for_zero(tangents: Sequence[Any]) -> list[jax.Array | None]:
    return [None if is_zero_tangent(t) else t for t in tangents]
