"""A decoded kernel, and its launch.

Each module of instructions maps patterns of opcodes to decoders. A decoder takes the kernel's
`Operands` as `bind`, the instruction's operands and the pattern's groups. It returns the function
`action(threads, mask)`.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.ptx.emulator import arithmetic, collectives, movement, syntax
from tests.ptx.emulator.faults import NotModelled
from tests.ptx.emulator.registers import Operands
from tests.ptx.emulator.thread_block import ThreadBlock

_DECODERS = arithmetic.DECODERS | movement.DECODERS | collectives.DECODERS


class DecodedInstruction(NamedTuple):
    """A decoded instruction. One with neither an action nor a target ends its threads."""

    guard: Callable | None
    action: Callable | None
    target: int | None
    text: str


class DecodedKernel:
    def __init__(self, ptx):
        """Raises `NotModelled` for any instruction that is not known, even if none reaches it."""
        source = syntax.parse(ptx)
        self.operands = Operands(source)
        self.steps = [self._decode(instruction) for instruction in source.instructions]

    def run(self, device, blocks, shared_bytes, schedule):
        """Runs the thread blocks with these indices on a `DeviceMemory`, one after another."""
        assert len(device.parameters) == len(self.operands.parameters)
        with np.errstate(all="ignore"):
            for index in blocks:
                ThreadBlock(self, index, device, shared_bytes, schedule).run()

    def _decode(self, instruction):
        guard = instruction.guard and self.operands.reader(instruction.guard, "pred")
        if instruction.target is not None or instruction.opcode in ("ret", "exit"):
            return DecodedInstruction(guard, None, instruction.target, instruction.text)
        decoder, groups = _find_decoder(instruction.opcode)
        action = decoder(self.operands, instruction.operands, *groups)
        return DecodedInstruction(guard, action, None, instruction.text)


@functools.cache
def _find_decoder(opcode):
    for pattern, decoder in _DECODERS.items():
        if match := re.fullmatch(pattern, opcode):
            return decoder, match.groups()
    raise NotModelled(f"the instruction {opcode}")
