"""Running a function on one piece of an array at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from lrnjax._core import sharding
from lrnjax._core.op import Target

T = TypeVar("T")


def map_shards(
    f: Callable[[T, jax.Array], jax.Array], call: T, x: jax.Array, axes: Sequence[int]
) -> jax.Array:
    """`f(call, x)` under any sharding, where `f` joins elements only along `axes`.

    If the type of `x` allows, each device runs `f` on its own shard. Otherwise the devices must
    exchange a flag wherever `f` branches.
    """
    placement, target = jax.typeof(x).sharding, Target("any", devices=sharding.devices_spanned(x))
    mesh, run = placement.mesh, functools.partial(sharding.run_ordinary, f)
    if mesh.manual_axes and sharding.is_split(x):
        # Inside a `shard_map`, JAX cannot differentiate `f` on a split array. So gather it.
        whole = jax.sharding.reshard(x, placement.update(spec=jax.P(*[None] * x.ndim)))
        return jax.sharding.reshard(run(call, whole), placement)
    independent = sharding.is_split(x) and sharding.local_view(x, axes, target).by_shard
    if not independent:
        return run(call, x)
    with jax.sharding.use_abstract_mesh(mesh):
        # The product moves parameters to the mesh. Under vmap, a reshard has no transpose.
        call = jax.tree.map(lambda v: v * jnp.ones(v.shape, v.dtype), sharding.replicate(call))
        specs = jax.P(), placement.spec
        return jax.shard_map(run, in_specs=specs, out_specs=placement.spec)(call, x)


def count_pieces(x: jax.Array, axis: int, wanted: int) -> int:
    """Into how many equal pieces, as near to `wanted` as possible, an axis of `x` can be cut."""
    # A loop along an axis that is split among devices would gather it.
    if sharding.devices_spanned(x) > 1 or any(map(jax.export.is_symbolic_dim, x.shape)):
        return 1
    wanted = max(wanted, 1)
    divisors = (n for n in range(1, 4 * wanted + 1) if x.shape[axis] % n == 0)
    return min(divisors, key=lambda n: max(n / wanted, wanted / n))


def map_pieces(f: Callable[..., T], count: int, axis: int, *arrays: Any) -> T:
    """`f(*arrays)`, where `f` treats each index along `axis` by itself. All may be pytrees."""
    if count == 1:
        return f(*arrays)

    def cut(v: jax.Array) -> jax.Array:
        a = axis % v.ndim
        return jnp.moveaxis(v.reshape(*v.shape[:a], count, -1, *v.shape[a + 1 :]), a, 0)

    def join(v: jax.Array) -> jax.Array:
        a = axis % (v.ndim - 1)
        return lax.collapse(jnp.moveaxis(v, 0, a), a, a + 2)

    return jax.tree.map(join, lax.map(lambda parts: f(*parts), jax.tree.map(cut, arrays)))
