"""What bounds each step of a program: its bytes, or its instructions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks import contenders
from benchmarks.cases import BOTH, Case
from benchmarks.counts import absent_gpu, dumps, machine_code, traffic
from benchmarks.counts.gpus import GPU, GPUS

_REGISTERS = 2**16  # of a multiprocessor, which gives them to threads in eights


class KernelCount(NamedTuple):
    """One Pallas kernel."""

    instructions: float  # in all
    load: float  # the busiest unit's time over the time of the bytes: below 1 is bound by memory
    unit: str
    resident_blocks: int  # on a multiprocessor
    bytes_in_flight: float  # likewise


class ProgramCount(NamedTuple):
    """A forward and a backward pass."""

    arrays: float  # moved, of the size of x
    instructions: float  # for each element of x
    kernels: list[KernelCount]


def arrays_moved(case: Case, contender: str, gpu: str) -> float:
    """By a forward and a backward pass, in arrays of the size of x."""
    return _arrays(case, _compile(case, contender, gpu))


def count(case: Case, contender: str, gpu: str) -> ProgramCount:
    """A loop in one of XLA's kernels counts once, and a library's kernel only for its bytes."""
    program = _compile(case, contender, gpu, with_fusions=True)
    kernels = [count_kernel(kernel, GPUS[gpu]) for kernel in program.kernels]
    instructions = sum(v.instructions for v in kernels)
    for fusion in program.fusions:
        path = machine_code.executed(machine_code.disassemble(fusion.ptx), trips=1)
        instructions += fusion.threads * len(path)
    return ProgramCount(_arrays(case, program), instructions / math.prod(case.shape), kernels)


def _compile(case: Case, contender: str, gpu: str, **options: Any) -> absent_gpu.CompiledProgram:
    f = contenders.program(case, contender, BOTH)
    return absent_gpu.compile_for(gpu, f, *contenders.arguments(case), **options)


def _arrays(case: Case, program: absent_gpu.CompiledProgram) -> float:
    return sum(step.bytes for step in traffic.steps(program.hlo)) / case.bytes


def count_kernel(kernel: dumps.CompiledKernel, gpu: GPU) -> KernelCount:
    path = machine_code.executed(machine_code.disassemble(kernel.ptx), kernel.trips)
    threads, cycles = kernel.blocks * dumps.BLOCK, machine_code.cycles(path, gpu)
    unit = max(cycles, key=cycles.__getitem__)
    load = (
        threads * cycles[unit] * gpu.bytes_per_cycle / _bytes([*kernel.operands, *kernel.results])
    )

    registers = -(-kernel.registers // 8) * 8
    blocks = min(_REGISTERS // registers, gpu.resident_threads) // dumps.BLOCK
    # What several threads load comes from memory only once.
    own_share = _bytes(kernel.operands) / threads / kernel.trips
    in_flight = blocks * dumps.BLOCK * min(machine_code.bytes_in_flight(path), own_share)
    return KernelCount(threads * sum(n for _, n in path), load, unit, blocks, in_flight)


def _bytes(types: Sequence[Any]) -> int:
    return sum(v.size * v.dtype.itemsize for v in types)
