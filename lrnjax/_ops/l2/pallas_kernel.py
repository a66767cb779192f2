"""L2 normalization on Mosaic GPU: one kernel for both layouts, forward and backward.

A thread block loads every channel of some adjacent pixels straight into registers, sums over the
channels, and stores the results from there. Where the pixels do not divide into tiles, the last
thread block takes a second tile that ends at the last pixel. So no access needs a mask, and each
result belongs to one thread block.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lrnjax._gpu import kernel
from lrnjax._gpu.tiles import LANES
from lrnjax._ops.l2.op import L2
from lrnjax._ops.l2.pallas import L2Tile

_WARP = 32
_LIMIT = 2.0**40  # squares of values within this factor of 1 can be summed in float32


def call(
    op: L2, operands: Sequence[jax.Array], tile: L2Tile, *, save: bool, interpret: Any
) -> Sequence[jax.Array]:
    """Takes `[x]` and gives `[y]`, or with `save` `[y, norm]`. Takes `[x, g]` and gives `[dx]`."""
    x = operands[0]
    outer, channels, inner = x.shape
    last = inner == 1
    images, pixels, axis = (1, outer, 1) if last else (outer, inner, 0)
    shape = (images, pixels, channels) if last else x.shape
    layout = _layout(tile.threads if last else LANES // tile.threads, tile.vector)
    per_image = pixels // tile.pixels

    def body(block: Any, sources: Any, results: Any) -> None:
        image, index = lax.div(block, np.int32(per_image)), lax.rem(block, np.int32(per_image))

        def step(first: jax.Array) -> None:
            part = pl.ds(first, tile.pixels)
            at = (image, part) if last else (image, slice(None), part)
            values = [plgpu.load(ref.at[at], layout=layout, optimized=False) for ref in sources]
            result, norm = _normalize(op, values, axis, lambda v: plgpu.layout_cast(v, layout))
            kernel.store(results[0].at[at], result.astype(x.dtype), layout, interpret)
            if save:
                kernel.store(results[1].at[image, part], norm, layout.reduce(axis), interpret)

        if pixels % tile.pixels == 0:
            step(index * tile.pixels)
            return

        def ragged_step(i: jax.Array, _: None) -> None:
            pl.when(i > index)(plgpu.commit_smem)  # a barrier, as the two tiles overlap
            step(jnp.minimum(i * tile.pixels, pixels - tile.pixels))

        lax.fori_loop(
            index, index + 1 + (index == per_image - 1).astype(jnp.int32), ragged_step, None
        )

    types = [
        jax.ShapeDtypeStruct(shape, x.dtype),
        jax.ShapeDtypeStruct((images, pixels), "float32"),
    ]
    return kernel.call(
        body,
        [v.reshape(shape) for v in operands],
        types if save else types[:1],
        name=f"l2_{'forward' if len(operands) == 1 else 'backward'}",
        blocks=images * per_image,
        scratch={},
        flops=5 * len(operands) * x.size,
        transcendentals=images * pixels,
        reduction_bytes=4096,
        interpret=interpret,
    )


def _normalize(
    op: L2, values: Sequence[jax.Array], axis: int, cast: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """`y`, or with a cotangent `dx`, and the norm.

    A pixel whose squares could overflow or underflow is first multiplied by a power of two.
    """
    x, *cotangent = (v.astype(jnp.float32) for v in values)

    def for_each_channel(v: jax.Array) -> jax.Array:
        return cast(lax.broadcast_in_dim(v, x.shape, (1 - axis,)))

    factor: Any = np.float32(1)
    if values[0].dtype != jnp.float16:  # whose squares are always within range
        peak = jnp.max(jnp.abs(x), axis)
        factor = jnp.where(peak < 1 / _LIMIT, np.float32(_LIMIT**2), factor)
        factor = jnp.where(peak > _LIMIT, np.float32(_LIMIT**-2), factor)
        x *= for_each_channel(factor)
    # `abs` keeps LLVM from fusing a thread's own square into the sum across threads. Each would
    # then round that sum differently, and they would race to store their norms.
    norm = lax.sqrt(jnp.sum(jnp.abs(x * x), axis))
    least = np.float32(op.epsilon) * factor
    divisor = jnp.maximum(norm, least)
    inverse = 1 / jnp.where(divisor == 0, np.float32(1), divisor)
    y = x * for_each_channel(inverse)
    if not cotangent:
        return y, norm / factor
    (g,) = cotangent
    along = jnp.where(norm < least, np.float32(0), jnp.sum(g * y, axis))
    slope = jnp.where(norm == 0, np.float32(op.slope_at_zero), inverse * factor)
    return (g - y * for_each_channel(along)) * for_each_channel(slope), norm / factor


def _layout(columns: int, vector: int) -> Any:
    """Lays the threads over a matrix in rows of `columns`, each with `vector` elements."""
    in_warp = min(columns, _WARP)
    tiles = (LANES // columns, columns * vector), (_WARP // in_warp, in_warp * vector), (vector,)
    tiling = plgpu.Tiling(tiles).canonicalize()
    # The tiled shape ends with the vector. Before it come the axes of the warps, then the lanes'.
    sizes = tiling.tile_shape(tiles[0])
    axes = tuple(axis for axis in range(-len(sizes), -1) if sizes[axis] > 1)
    of_warps = 2 if columns == 2 * _WARP else 1
    return plgpu.Layout.TILED(tiling, axes[:of_warps], axes[of_warps:], -1)
