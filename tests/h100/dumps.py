"""What Mosaic GPU dumps as it compiles a kernel: the PTX, ptxas's report and the launch."""

import dataclasses
import re


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    types: list  # of the operands, then of the results
    ptx: str
    ptxas: str
    blocks: int
    shared_bytes: int
    order: list[int]  # for each parameter of the PTX, its place among `types`

    @property
    def registers(self):
        return int(re.search(r"Used (\d+) registers", self.ptxas)[1])

    @property
    def spills(self):
        return " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" not in self.ptxas


def read(path, types):
    """The kernel whose PTX is at `path`."""
    host = _HostCode(path.with_suffix(".mlir-passes.log").read_text())
    blocks, *other_axes = host.constants(r"blocks in \((.*?)\)")
    assert other_axes == [1, 1]
    assert host.constants(r"threads in \((.*?)\)") == [128, 1, 1]
    shared_bytes = sum(host.constants(r"dynamic_shared_memory_size (\S+)"))
    order = [host.buffer(value) for value in host.values(r"args\((.*?)\)")]
    ptxas = path.with_suffix(".ptxas").read_text()
    return CompiledKernel(types, path.read_text(), ptxas, blocks, shared_bytes, order)


class _HostCode:
    """The MLIR that launches a kernel, after the last pass that leaves it as `gpu.launch_func`."""

    def __init__(self, log):
        end = log.rindex("gpu.launch_func")
        code = log[log.rindex("IR Dump", 0, end) : end]
        self.launch = log[end : log.index("\n", end)]
        self.definitions = dict(re.findall(r"(%\w+) = (.*)", code))

    def values(self, clause):
        """The names of the values in a clause of the launch, if it has that clause."""
        return re.findall(r"%\w+", "".join(re.findall(clause, self.launch)))

    def constants(self, clause):
        definitions = (self.definitions[value] for value in self.values(clause))
        return [int(re.search(r"constant\((\d+)", text)[1]) for text in definitions]

    def buffer(self, value):
        """Which entry of XLA's table of buffers `value` was loaded from."""
        pointer = re.match(r"llvm.load (%\w+)", self.definitions[value])[1]
        if pointer not in self.definitions:  # the table itself
            return 0
        return int(re.search(r"getelementptr \S+\[(\d+)\]", self.definitions[pointer])[1])
