"""Running a function on arrays whose types say how they are sharded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from lrnjax import _compat

T = TypeVar("T")


def _spec(x: Any) -> jax.P:
    return jax.typeof(x).sharding.spec


def varying_alike(tree: T) -> T:
    """Inside `shard_map`, makes every array vary over the mesh axes that any of them does.

    The transpose of this is the sum over devices that a shared parameter's gradient needs.
    """
    every = frozenset().union(*map(_compat.varying_axes, jax.tree.leaves(tree)))

    def vary(v: jax.Array) -> jax.Array:
        missing = tuple(sorted(every - _compat.varying_axes(v), key=str))
        return jax.lax.pcast(v, missing, to="varying") if missing else v

    return jax.tree.map(vary, tree)


def sharded_like(v: jax.Array, x: jax.Array) -> jax.Array:
    return v if _spec(v) == _spec(x) else jax.sharding.reshard(v, jax.typeof(x).sharding)


def shards_are_independent(x: Any, axes: Sequence[int]) -> bool:
    """Whether the type of `x` tells all of its sharding, and none of `axes` is split."""
    mesh = jax.typeof(x).sharding.mesh
    explicit = bool(mesh.explicit_axes) and all(mesh.shape[name] == 1 for name in mesh.auto_axes)
    return explicit and all(_spec(x)[axis] is None for axis in axes)


def on_each_shard(f: Callable[..., Any], operands: Sequence[jax.Array], results: Any) -> Any:
    """Runs `f` on each device's part of `operands`. `results` has the types of its results."""
    mesh = jax.typeof(operands[-1]).sharding.mesh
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
        mesh = jax.typeof(operands[-1]).sharding.mesh
        if not mesh.explicit_axes:
            return f(*operands)
        specs = jax.tree.map(lambda result: result.sharding.spec, results)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=specs)(*operands)

    return partitioned
