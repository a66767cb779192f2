"""Running a function on arrays whose types say how they are sharded."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from lrnjax._core import jax_compat
from lrnjax._core.op import Target

T = TypeVar("T")


def _spec(x: Any) -> jax.P:
    return jax.typeof(x).sharding.spec


def _mesh(x: Any) -> Any:
    """The mesh of `x`, or the current one if `x` was never placed."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh


def varying_alike(tree: T) -> T:
    """Inside `shard_map`, makes every array vary over the mesh axes that any of them does.

    The transpose of this is the sum over devices that a shared parameter's gradient needs.
    """
    every = frozenset().union(*map(jax_compat.varying_axes, jax.tree.leaves(tree)))

    def vary(v: jax.Array) -> jax.Array:
        missing = tuple(sorted(every - jax_compat.varying_axes(v), key=str))
        return jax.lax.pcast(v, missing, to="varying") if missing else v

    return jax.tree.map(vary, tree)


def is_split(x: Any) -> bool:
    """Whether the type of `x` names a mesh axis, even one with a single device."""
    return any(entry is not None for entry in _spec(x))


def _parts(x: Any, axis: int) -> int:
    """Into how many parts the type of `x` says that `axis` is split."""
    return math.prod(_mesh(x).shape[name] for name in jax.tree.leaves(_spec(x)[axis]))


def _resharded(v: jax.Array, spec: jax.P, like: jax.Array) -> jax.Array:
    if _spec(v) == spec:
        return v
    mesh = _mesh(v) if _mesh(like).empty else _mesh(like)
    return jax.sharding.reshard(v, jax.NamedSharding(mesh, spec))


def replicate(tree: T) -> T:
    """Gives every device all of each parameter, which may be stored split. Masks stay split."""
    return jax.tree.map(
        lambda v: v if v.dtype == bool else _resharded(v, jax.P(*[None] * v.ndim), v), tree
    )


def sharded_alike(tree: T) -> T:
    """Splits arrays of one shape as the first that is split at all."""
    arrays = jax.tree.leaves(tree)
    first = next(filter(is_split, arrays), arrays[0])
    return jax.tree.map(lambda v: _resharded(v, _spec(first), first), tree)


def split_like(v: jax.Array, x: jax.Array) -> jax.Array:
    """Splits `v`, which has the rank of `x` and broadcasts against it, as `x` is split."""
    spec = (None if n == 1 else entry for n, entry in zip(v.shape, _spec(x), strict=True))
    return _resharded(v, jax.P(*spec), x)


def devices_spanned(x: Any) -> int:
    """How many devices the mesh of `x` has along its non-manual axes."""
    mesh = _mesh(x)
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


class LocalView(NamedTuple):
    """How a back end sees a call."""

    by_shard: bool  # it runs on each device's part of x, and otherwise on all of x
    shape: tuple[int, ...]
    target: Target
    split_axes: bool  # the type of x says that one of the normalized axes is split


def local_view(x: Any, axes: Sequence[int], target: Target) -> LocalView:
    """A call runs by shard if the type of `x` gives all of its sharding, and `axes` are whole."""
    mesh = _mesh(x)
    explicit = bool(mesh.explicit_axes) and all(mesh.shape[name] == 1 for name in mesh.auto_axes)
    split_axes = any(_parts(x, axis) > 1 for axis in axes)
    # Pallas refuses an array whose type is sharded, even if that is over a single device.
    sharded = target.partitioned or is_split(x)
    if sharded and explicit and not split_axes:
        shape = tuple(n // _parts(x, axis) for axis, n in enumerate(x.shape))
        return LocalView(True, shape, dataclasses.replace(target, devices=1), False)
    return LocalView(False, x.shape, target, split_axes)


def on_each_shard(
    f: Callable[..., Sequence[jax.Array]],
    x: jax.Array,
    operands: Sequence[jax.Array],
    result_types: Sequence[Any],
    partial_sums: Sequence[int],
) -> Sequence[jax.Array]:
    """Runs `f` on each device's part of `operands`, on the mesh of `x`.

    The results at the indices `partial_sums` are then added up over the parts of `x`.
    """
    mesh, specs = _mesh(x), [t.sharding.spec for t in result_types]

    def summed(*operands: jax.Array) -> list[jax.Array]:
        results = list(f(*map(_without_varying_axes, operands)))
        for i in partial_sums:
            kept = _mesh_axes(specs[i])
            results[i] = jax.lax.psum(
                results[i], tuple(name for name in _mesh_axes(_spec(x)) if name not in kept)
            )
        return results

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            summed,
            in_specs=tuple(map(_spec, operands)),
            out_specs=specs,
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )(*operands)


def _without_varying_axes(v: jax.Array) -> jax.Array:
    """With `check_vma` off, only an operand's type keeps the axes of an enclosing `shard_map`.

    `jax.vjp` would refuse its cotangent, which has none. Any operation drops them.
    """
    return v[None][0] if jax_compat.varying_axes(v) else v


def _mesh_axes(spec: jax.P) -> list[Any]:
    return jax.tree.leaves(tuple(spec))


def partitioned_by_xla(f: Callable[..., T], x: jax.Array, result_types: Any) -> Callable[..., T]:
    """`f`, with XLA left to partition it over the mesh of `x`.

    JAX's explicit sharding has no rule for a window that crosses shards, while XLA exchanges
    just the edges with each neighbour.
    """
    mesh = _mesh(x)
    if not mesh.explicit_axes:
        return f
    if mesh.manual_axes and not is_split(x):  # JAX cannot differentiate `auto_axes` here
        return f
    specs = jax.tree.map(lambda t: t.sharding.spec, result_types)

    def partitioned(*operands: Any) -> T:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=specs)(*operands)

    return partitioned


def run_ordinary(f: Callable[[T, jax.Array], jax.Array], call: T, x: jax.Array) -> jax.Array:
    """`f(call, x)` under any sharding. `f` is ordinary JAX code, whose result is like `x`."""
    call, x = varying_alike((replicate(call), x))
    if _mesh(x).explicit_axes:
        # Under vmap, JAX cannot transpose a reshard of an array that was made outside the mesh.
        # A product moves it to the mesh too, and has a transpose.
        with jax.sharding.use_abstract_mesh(_mesh(x)):
            call = jax.tree.map(lambda v: v * jnp.ones(v.shape, v.dtype), call)
    with jax_compat.keeping_float64(x):
        return partitioned_by_xla(f, x, jax.typeof(x))(call, x)
