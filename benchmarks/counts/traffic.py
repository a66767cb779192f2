"""The bytes that a compiled program moves.

A count adds up the operands and results of every step. It knows nothing of the cache, and takes a
step to read each operand once.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*?)\)(?:,|$)")
_MOVES_NOTHING = ("parameter", "bitcast", "tuple", "get-tuple-element", "constant")
_HIDES_STEPS = ("while", "conditional", "call")


class Step(NamedTuple):
    name: str
    kind: str  # "fusion", "copy", "mosaic_gpu"...
    bytes: int


def steps(hlo: str) -> list[Step]:
    """Each step of a compiled program, with the bytes of its operands and results."""
    sizes, found = {}, []
    for line in hlo.partition("\nENTRY")[2].splitlines()[1:]:
        if not (match := _INSTRUCTION.match(line)):
            continue
        name, result, opcode, operands = match.groups()
        redo = opcode == "while" and "known_trip_count" not in line  # ordinary input skips it
        if opcode in _HIDES_STEPS and not redo:
            raise ValueError(f"cannot count the steps inside a {opcode}: {name}")
        sizes[name] = _bytes(result)
        if opcode not in _MOVES_NOTHING and not redo:
            read = sum(sizes[operand] for operand in set(re.findall(r"%[\w.-]+", operands)))
            kind = "mosaic_gpu" if '_target="mosaic_gpu' in line else opcode
            found.append(Step(name[1:], kind, read + sizes[name]))
    return found


def _bytes(hlo_type: str) -> int:
    """The size of a type such as `(f32[8,96]{1,0}, pred[8])`."""
    return sum(
        max(int(bits or 8) // 8, 1) * math.prod(int(n) for n in dims.split(",") if n)
        for bits, dims in re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", hlo_type)
    )
