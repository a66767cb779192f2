"""Registers, and how an instruction reads and writes its operands.

A register is a NumPy vector of bits, with one element for each thread of a `Threads`. A mask is a
vector of the same length, and says which of them run an instruction.
"""

import re

import ml_dtypes
import numpy as np

from tests.ptx.emulator.faults import NotModelled, require

THREADS = 128  # in a thread block
WARP = 32
SHARED_BASE = 1024  # the system keeps the first KB of shared memory

BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
TYPES = {
    **{f"b{8 * size}": dtype for size, dtype in BITS.items()},
    **{f"u{8 * size}": dtype for size, dtype in BITS.items()},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in BITS},
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "f16x2": BITS[4],
    "bf16x2": BITS[4],
    "f32x2": BITS[8],
    "pred": np.dtype(bool),
}


class Threads(dict):
    """The registers, by name, of threads that run in step: a whole thread block, or one warp."""

    def __init__(self, block, ids):
        self.block = block
        self.ids = ids
        self.size = len(ids)
        self.everyone = np.ones(self.size, bool)
        self["%tid.x"] = ids.astype(np.uint32)
        self["%ctaid.x"] = np.full(self.size, block.index, np.uint32)

    def __missing__(self, name):
        """A register that nothing has written."""
        dtype = self.block.kernel.operands.dtypes[name]
        garbage = self.block.garbage(self.size * dtype.itemsize)
        return garbage % 2 == 1 if dtype == TYPES["pred"] else garbage.view(dtype)

    def require_whole_warps(self, mask):
        require(mask.reshape(-1, WARP).sum(1) % WARP == 0, "a warp has diverged")


class Operands:
    """Turns the operands of one kernel's instructions into functions."""

    def __init__(self, source):
        self.parameters = source.parameters
        self.shared_symbols = source.shared_symbols
        self.dtypes = {"%tid.x": BITS[4], "%ctaid.x": BITS[4]}
        for name, type_name in source.registers.items():
            dtype = TYPES[type_name]
            self.dtypes[name] = dtype if type_name == "pred" else BITS[dtype.itemsize]

    def reader(self, name, type_name):
        """`read(threads)`, which gives a register or a constant as a vector of that type."""
        dtype = TYPES[type_name]
        if name.startswith("!"):
            return lambda threads: ~threads[name[1:]]
        if name not in self.dtypes:
            values = self._constant(name, dtype)
            return lambda threads: values[: threads.size]
        held = self.dtypes[name]
        if held == dtype:
            return lambda threads: threads[name]
        if held.itemsize == dtype.itemsize:
            return lambda threads: threads[name].view(dtype)
        require(held.itemsize > dtype.itemsize, f"{name} is narrower than {type_name}")
        return lambda threads: threads[name].astype(BITS[dtype.itemsize]).view(dtype)

    def writer(self, name):
        """`write(threads, mask, values)`. Narrow values are extended, with their sign if any."""
        if name == "_":
            return lambda threads, mask, values: None
        held = self.dtypes[name]

        def write(threads, mask, values):
            if values.itemsize == held.itemsize:
                values = values.view(held)
            else:
                require(values.itemsize < held.itemsize, f"{name} is too narrow")
                signed = values.dtype.kind == "i"
                values = (values if signed else values.view(BITS[values.itemsize])).astype(held)
            if mask is not threads.everyone:
                values = np.where(mask, values, threads[name])
            threads[name] = values

        return write

    def address(self, operand):
        """`read(threads)` for `[base+offset]`, in int64. The sum wraps at the width of `base`."""
        base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
        size = self.dtypes.get(base, BITS[8]).itemsize
        read = self.reader(base, f"u{8 * size}")
        offset = BITS[size].type(int(offset or "0", 0) % 256**size)
        return lambda threads: (read(threads) + offset).astype(np.int64)

    def function(self, f, operands, type_names):
        """The action `operands[0] = f(*operands[1:])`, where the arguments have those types."""
        result, *arguments = operands
        require(len(arguments) == len(type_names), f"the operands {operands}", NotModelled)
        write = self.writer(result)
        reads = list(map(self.reader, arguments, type_names))
        return lambda threads, mask: write(threads, mask, f(*[read(threads) for read in reads]))

    def _constant(self, text, dtype):
        if text in self.shared_symbols:
            number = SHARED_BASE
        elif re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", text):  # the bits of a float
            number = int(text[2:], 16)
        else:
            require(bool(re.fullmatch(r"-?\d+U?|0x\w+", text)), f"the operand {text}", NotModelled)
            number = int(text.rstrip("U"), 0)
        bits = np.full(THREADS, number % 256**dtype.itemsize, BITS[dtype.itemsize])
        return bits != 0 if dtype == TYPES["pred"] else bits.view(dtype)
