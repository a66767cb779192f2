"""Counts the bytes that a program moves through an H100's memory, with no GPU present.

A count adds up the operands and results of every step of the compiled program. It is no timing:
it knows nothing of the cache, and takes a step to read each operand once.

Needs `jax[cuda13]`:  JAX_PLATFORMS=cpu python -m benchmarks.traffic
"""

from __future__ import annotations

import functools
import math
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks import cases, checking, operators
from benchmarks.cases import Case
from benchmarks.layers import GRN_LAYERS, LAYERS, POOL_LAYERS, Layer, PoolLayer

H100 = pathlib.Path(__file__).parents[1] / "tests" / "h100" / "h100.txtpb"
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*?)\)(?:,|$)")
_MOVES_NOTHING = ("parameter", "bitcast", "tuple", "get-tuple-element", "constant")
_HIDES_STEPS = ("while", "conditional", "call")

_BATCH = 256
_LRN = cases.lrn(LAYERS[0], _BATCH, True)
_PADDED = PoolLayer(LAYERS[0]._replace(channels=112))  # the kernels pad these to 128
_WITH_KERNELS = {
    "LRN": _LRN,
    "Fused LRN-pool": cases.lrn_pool(POOL_LAYERS[0], _BATCH, True),
    "Fused LRN-pool, pooling first": cases.lrn_pool(POOL_LAYERS[2], _BATCH, True),
    "Fused LRN-pool, 112 channels": cases.lrn_pool(_PADDED, _BATCH, True),
    "L2": cases.over_channels("l2", LAYERS[0], _BATCH, True),
    "L2, channels first": cases.over_channels("l2", LAYERS[0], _BATCH, False),
}
CASES = _WITH_KERNELS | {
    "LRN, learning its constants": cases.learned_constants(_LRN),
    "LRN, 3×3 within each channel": cases.lrn(LAYERS[-2], _BATCH, True),
    "`divisive_norm`, 5 weights": cases.learned_weights(LAYERS[0], _BATCH, True, within=False),
    "GRN": cases.over_channels("grn", GRN_LAYERS[1], _BATCH, True),
    "GDN": cases.over_channels("gdn", Layer("GDN", 192, 32, 32), _BATCH, True),
}


class Step(NamedTuple):
    name: str
    bytes: int


@functools.cache
def _mesh() -> jax.sharding.Mesh:
    config = H100.read_text()
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return jax.sharding.Mesh(np.array(topology.devices), ("device",))


def compile_for_h100(f: Callable[..., Any], *args: Any) -> str:
    """The optimized HLO of `f`."""
    sharding = jax.NamedSharding(_mesh(), jax.P())
    placed = [jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding) for v in args]
    with jax.sharding.use_abstract_mesh(_mesh().abstract_mesh):
        return jax.jit(f).lower(*placed).compile({"xla_gpu_autotune_level": 0}).as_text()


def steps(hlo: str) -> list[Step]:
    """Each step of a compiled program, with the bytes of its operands and results."""
    sizes, found = {}, []
    for line in hlo.partition("\nENTRY")[2].splitlines()[1:]:
        if not (match := _INSTRUCTION.match(line)):
            continue
        name, result, opcode, operands = match.groups()
        if opcode in _HIDES_STEPS:
            raise ValueError(f"cannot count the steps inside a {opcode}: {name}")
        sizes[name] = _bytes(result)
        if opcode not in _MOVES_NOTHING:
            read = sum(sizes[operand] for operand in set(re.findall(r"%[\w.-]+", operands)))
            found.append(Step(name[1:], read + sizes[name]))
    return found


def _bytes(hlo_type: str) -> int:
    """The size of a type such as `(f32[8,96]{1,0}, pred[8])`."""
    return sum(
        max(int(bits or 8) // 8, 1) * math.prod(int(n) for n in dims.split(",") if n)
        for bits, dims in re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", hlo_type)
    )


def arrays_moved(case: Case, contender: str, passes: str) -> float:
    """What the passes move, in arrays of the size of `x`."""
    sample = checking.sample(case)
    x, g = (jax.ShapeDtypeStruct((case.shape[0], *v.shape[1:]), case.dtype) for v in sample[:2])
    hlo = compile_for_h100(operators.program(case, contender, passes), x, g, *sample.parameters)
    return sum(step.bytes for step in steps(hlo)) / case.bytes


def table() -> Iterator[str]:
    """Forward, then forward + backward, for each operator and contender."""
    yield "| | `pallas` | `xla` | By hand |\n|---|---|---|---|"
    for name, case in CASES.items():
        cells = [
            ", ".join(f"{arrays_moved(case, contender, p):.1f}" for p in case.passes)
            if contender != "pallas" or name in _WITH_KERNELS
            else ""
            for contender in ("pallas", "xla", "hand-written")
        ]
        yield f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    for line in table():
        print(line, flush=True)
