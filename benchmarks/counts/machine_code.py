"""Counts from a kernel's machine code (SASS), for one thread on ordinary input."""

from __future__ import annotations

import collections
import functools
import importlib.metadata
import pathlib
import re
import subprocess
import tempfile
from typing import NamedTuple

from benchmarks.counts.gpus import GPU

_LINE = re.compile(r"^(\.L\w+):|/\*\w+\*/\s+(@\S+ )?([A-Z][\w.]*) ?(.*?) ?;", re.MULTILINE)
_FLOAT64 = re.compile(r"D(MUL|FMA|ADD|SETP)|\S*F64")
# A multiprocessor's units, and the instructions of each. All others go to the integer unit.
_UNITS = {
    "float": r"FFMA|FMUL|FADD|IMAD|HFMA2|HADD2|HMUL2",
    "special": r"MUFU|F2F\.|I2F\b|F2I\b|FRND",
    "memory": r"LD[GS]|ST[GS]|SHFL|ATOM|RED\.",
    "control": r"BRA|EXIT|BAR|BSSY|BSYNC|WARPSYNC|CALL|NOP|S2U?R|LDC|U[A-Z]",
}


class Instruction(NamedTuple):
    labels: list[str]
    guarded: bool
    opcode: str
    operands: str


def disassemble(ptx: str) -> list[Instruction]:
    with tempfile.TemporaryDirectory() as folder:
        source, binary = (pathlib.Path(folder, name) for name in ("kernel.ptx", "kernel.cubin"))
        source.write_text(ptx)
        architecture = re.search(r"\.target (\w+)", ptx)[1]
        subprocess.run(
            [_tool("nvcc", "ptxas"), "-arch", architecture, source, "-o", binary], check=True
        )
        text = subprocess.check_output([_tool("nvdisasm", "nvdisasm"), "-c", binary], text=True)
    found, labels = [], []
    for label, guard, opcode, operands in _LINE.findall(text):
        if label:
            labels.append(label)
        else:
            found.append(Instruction(labels, bool(guard), opcode, operands))
            labels = []
    return found


@functools.cache
def _tool(package: str, name: str) -> pathlib.Path:
    files = importlib.metadata.files(f"nvidia-cuda-{package}")
    return next(file.locate() for file in files if file.name == name)


def executed(code: list[Instruction], trips: int) -> list[tuple[Instruction, int]]:
    """Each instruction with the times that it runs, if the kernel's loop makes so many `trips`.

    It leaves out subroutines, and the branches that compute in float64. It counts both sides of
    any other branch.
    """
    end = next(i for i, v in enumerate(code) if v.opcode == "EXIT" and not v.guarded)
    times = [1] * (end + 1)
    for i, v in enumerate(code[:end]):
        if not (target := v.opcode.startswith("BRA") and re.search(r"`\((.*)\)", v.operands)):
            continue
        j = next(j for j, other in enumerate(code) if target[1] in other.labels)
        if j <= i:
            times[j : i + 1] = [n * trips for n in times[j : i + 1]]
        elif j <= end and _is_float64_branch(code[i + 1 : j]):
            times[i + 1 : j] = [0] * (j - i - 1)
    return [(v, n) for v, n in zip(code, times, strict=False) if n]


def _is_float64_branch(skipped: list[Instruction]) -> bool:
    votes = any(v.opcode.startswith("VOTE") for v in skipped)
    return not votes and any(_FLOAT64.match(v.opcode) for v in skipped)


def cycles(path: list[tuple[Instruction, int]], gpu: GPU) -> dict[str, float]:
    """What one thread takes of each unit's time, at the rates in CUDA's programming guide."""
    counts: collections.Counter[str] = collections.Counter()
    for v, times in path:
        counts[next((u for u, p in _UNITS.items() if re.match(p, v.opcode)), "integer")] += times
    lanes = {"float": gpu.float_lanes, "integer": 64, "special": 16, "memory": 32}
    return {"issue": counts.total() / 128} | {unit: counts[unit] / n for unit, n in lanes.items()}


def bytes_in_flight(path: list[tuple[Instruction, int]]) -> int:
    """The most that a thread has asked of memory, in its loop, before it waits for any of it."""
    most, pending, size = 0, set(), 0
    busiest = max(times for _, times in path)
    for v in (v for v, times in path if times == busiest):
        registers = [int(n) for n in re.findall(r"\bR(\d+)", v.operands)]
        if pending & set(registers if v.opcode.startswith("ST") else registers[1:]):
            pending, size = set(), 0
        if v.opcode.startswith("LDG"):
            bits = int(next(iter(re.findall(r"\.[US]?(\d+)", v.opcode)), 32))
            pending |= set(range(registers[0], registers[0] + max(bits // 32, 1)))
            size += bits // 8
            most = max(most, size)
    return most
