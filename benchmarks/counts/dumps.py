"""What Mosaic GPU and XLA dump as they compile: the PTX, ptxas's report and the launch."""

from __future__ import annotations

import dataclasses
import math
import pathlib
import re
from typing import NamedTuple

import jax

BLOCK = 128  # threads in a Pallas kernel's thread block


@dataclasses.dataclass(frozen=True)
class TracedKernel:
    operands: list[jax.ShapeDtypeStruct]
    results: list[jax.ShapeDtypeStruct]
    trips: int  # through its loop


@dataclasses.dataclass(frozen=True)
class CompiledKernel(TracedKernel):
    ptx: str
    ptxas: str
    blocks: int
    shared_bytes: int
    order: list[int]  # for each parameter of the PTX, its place among the operands and results

    @property
    def registers(self) -> int:
        return int(re.search(r"Used (\d+) registers", self.ptxas)[1])

    @property
    def spills(self) -> bool:
        return " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" not in self.ptxas


class Fusion(NamedTuple):
    ptx: str
    threads: int


def read_kernel(path: pathlib.Path, traced: TracedKernel) -> CompiledKernel:
    """The kernel whose PTX is at `path`."""
    host = _HostCode(path.with_suffix(".mlir-passes.log").read_text())
    blocks, *other_axes = host.constants(r"blocks in \((.*?)\)")
    assert other_axes == [1, 1]
    assert host.constants(r"threads in \((.*?)\)") == [BLOCK, 1, 1]
    return CompiledKernel(
        **vars(traced),
        ptx=path.read_text(),
        ptxas=path.with_suffix(".ptxas").read_text(),
        blocks=blocks,
        shared_bytes=sum(host.constants(r"dynamic_shared_memory_size (\S+)")),
        order=[host.buffer(value) for value in host.values(r"args\((.*?)\)")],
    )


def read_fusions(folder: pathlib.Path) -> list[Fusion]:
    texts = [path.read_text() for path in folder.glob("module_*.ptx")]
    ptx = {name: text for text in texts for name in re.findall(r"\.entry (\w+)", text)}
    (launches,) = folder.glob("*.thunk_sequence.txt")
    pattern = r"kernel=(\w+), .*?blocks: (.*?), cluster_dim"
    return [
        Fusion(ptx[kernel], math.prod(map(int, re.findall(r"\d+", sizes))))
        for kernel, sizes in re.findall(pattern, launches.read_text())
    ]


class _HostCode:
    """The MLIR that launches a kernel, after the last pass that leaves it as `gpu.launch_func`."""

    def __init__(self, log: str) -> None:
        end = log.rindex("gpu.launch_func")
        code = log[log.rindex("IR Dump", 0, end) : end]
        self.launch = log[end : log.index("\n", end)]
        self.definitions = dict(re.findall(r"(%\w+) = (.*)", code))

    def values(self, clause: str) -> list[str]:
        """The names of the values in a clause of the launch, if it has that clause."""
        return re.findall(r"%\w+", "".join(re.findall(clause, self.launch)))

    def constants(self, clause: str) -> list[int]:
        definitions = (self.definitions[value] for value in self.values(clause))
        return [int(re.search(r"constant\((\d+)", text)[1]) for text in definitions]

    def buffer(self, value: str) -> int:
        """Which entry of XLA's table of buffers `value` was loaded from."""
        pointer = re.match(r"llvm.load (%\w+)", self.definitions[value])[1]
        if pointer not in self.definitions:  # the table itself
            return 0
        return int(re.search(r"getelementptr \S+\[(\d+)\]", self.definitions[pointer])[1])
