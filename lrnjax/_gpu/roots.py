"""Square roots in one instruction each.

Mosaic GPU's approximate roots spend three more instructions on subnormal arguments. These take a
subnormal argument as 0, and are otherwise the same.
"""

from __future__ import annotations

from typing import Any

import jax
from jax import lax
from jax.experimental.mosaic.gpu.utils import inline_ptx
from jax.experimental.pallas import mosaic_gpu as plgpu

from lrnjax._gpu.types import Root, Roots


def for_layout(layout: Any, interpret: Any) -> Roots:
    """For float32 values in `layout`. The interpreter cannot run PTX."""
    if interpret:
        return Roots(lax.rsqrt, lax.sqrt)
    return Roots(_instruction("rsqrt", layout), _instruction("sqrt", layout))


def _instruction(name: str, layout: Any) -> Root:
    def emit(value: Any, _index: Any) -> Any:
        return inline_ptx(f"{name}.approx.ftz.f32 $0, $1;", value, result_types=value.type)

    def root(v: jax.Array) -> jax.Array:
        result = plgpu.ShapeDtypeStruct(v.shape, v.dtype, layout=layout)
        inline = plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
        each = inline(lambda _context, values: values.foreach(emit, create_array=True))
        return each(plgpu.layout_cast(v, layout))  # a constant has no layout yet

    return root
