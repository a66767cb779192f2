"""Running a function on arrays whose types say how they are sharded."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from lrnjax import _compat

T = TypeVar("T")


def _spec(x: Any) -> jax.P:
    return jax.typeof(x).sharding.spec


def _mesh(x: Any) -> Any:
    """An array that was never placed is whole on each device of the current mesh."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh


def varying_alike(tree: T) -> T:
    """Inside `shard_map`, makes every array vary over the mesh axes that any of them does.

    The transpose of this is the sum over devices that a shared parameter's gradient needs.
    """
    every = frozenset().union(*map(_compat.varying_axes, jax.tree.leaves(tree)))

    def vary(v: jax.Array) -> jax.Array:
        missing = tuple(sorted(every - _compat.varying_axes(v), key=str))
        return jax.lax.pcast(v, missing, to="varying") if missing else v

    return jax.tree.map(vary, tree)


def is_split(x: Any) -> bool:
    """Whether the type of `x` names a mesh axis, even one with a single device."""
    return any(entry is not None for entry in _spec(x))


def _parts(x: Any, axis: int) -> int:
    """Into how many parts the type of `x` says that `axis` is split."""
    return math.prod(_mesh(x).shape[name] for name in jax.tree.leaves(_spec(x)[axis]))


def shard_shape(x: Any) -> tuple[int, ...]:
    return tuple(n // _parts(x, axis) for axis, n in enumerate(x.shape))


def _resharded(v: jax.Array, spec: jax.P, like: jax.Array) -> jax.Array:
    if _spec(v) == spec:
        return v
    mesh = _mesh(v) if _mesh(like).empty else _mesh(like)
    return jax.sharding.reshard(v, jax.NamedSharding(mesh, spec))


def whole(tree: T) -> T:
    """Gives every device all of each array: parameters may be stored split among them."""
    return jax.tree.map(lambda v: _resharded(v, jax.P(*[None] * v.ndim), v), tree)


def sharded_alike(tree: T) -> T:
    """Splits arrays of one shape as the first that is split at all."""
    arrays = jax.tree.leaves(tree)
    first = next(filter(is_split, arrays), arrays[0])
    return jax.tree.map(lambda v: _resharded(v, _spec(first), first), tree)


def along(v: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    """Splits a vector as `x` is split along `axis`. One of length 1 stays whole."""
    return _resharded(v, jax.P(None if v.size == 1 else _spec(x)[axis]), x)


def spans_devices(x: Any) -> bool:
    """Whether the mesh of `x` has several devices that `shard_map` has not told apart."""
    mesh = _mesh(x)
    return any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())


def shards_are_independent(x: Any, axes: Sequence[int]) -> bool:
    """Whether the type of `x` tells all of its sharding, and none of `axes` is split."""
    mesh = _mesh(x)
    explicit = bool(mesh.explicit_axes) and all(mesh.shape[name] == 1 for name in mesh.auto_axes)
    return explicit and all(_parts(x, axis) == 1 for axis in axes)


def on_each_shard(f: Callable[..., Any], operands: Sequence[jax.Array], results: Any) -> Any:
    """Runs `f` on each device's part of `operands`. `results` has the types of its results."""
    mesh = _mesh(operands[-1])
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            f,
            in_specs=tuple(map(_spec, operands)),
            out_specs=[result.sharding.spec for result in results],
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )(*operands)


def partitioned_by_xla(f: Callable[..., T], results: Any) -> Callable[..., T]:
    """`f`, with XLA left to partition it. `results` has the types of its results.

    JAX's explicit sharding has no rule for a window that crosses shards, while XLA exchanges
    just the edges with each neighbour.
    """

    def partitioned(*operands: Any) -> T:
        mesh = _mesh(operands[-1])
        if not mesh.explicit_axes:
            return f(*operands)
        specs = jax.tree.map(lambda result: result.sharding.spec, results)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=specs)(*operands)

    return partitioned
