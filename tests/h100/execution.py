"""Runs compiled kernels in the emulator: whole on small arrays, and in part on large ones."""

import functools
import math
from unittest import mock

from lrnjax._core.op import Target
from lrnjax._gpu import kernel as mosaic
from tests.h100 import absent_gpu
from tests.h100.emulator.device_memory import DeviceMemory
from tests.h100.emulator.faults import require
from tests.h100.emulator.kernel import DecodedKernel
from tests.h100.emulator.thread_block import Schedule

IN_STEP = Schedule(warps=None, late_copies=True, garbage="nan")
# Each of these takes four times as long, so it runs one thread block.
WARP_BY_WARP = {
    0: Schedule(warps=(0, 1, 2, 3), late_copies=False, garbage="small"),
    -1: Schedule(warps=(3, 2, 1, 0), late_copies=True, garbage="random"),
}
SHARED_KILOBYTES = {"H100": 227, "B200": 227, "GeForce RTX 5090": 99}  # for one thread block

_decode = functools.lru_cache(1)(DecodedKernel)


def run_blocks(kernel, operands, blocks, schedule=IN_STEP):
    """A `Written` for each result. An operand shorter than the kernel's own is repeated."""
    device = DeviceMemory(operands, kernel.types, kernel.order)
    _decode(kernel.ptx).run(device, blocks, kernel.shared_bytes, schedule)
    return device.results()


def run_whole(kernel, operands):
    """The results. Every element must be stored, and no schedule may change its bits."""
    blocks = range(kernel.blocks)
    results = []
    types = kernel.types[len(operands) :]
    for written, result in zip(run_blocks(kernel, operands, blocks), types, strict=True):
        complete = len(written.indices) == math.prod(result.shape)
        require(complete, "part of a result is never stored")
        results.append(written.values.reshape(result.shape))
    for index, schedule in WARP_BY_WARP.items():
        again = run_blocks(kernel, operands, [blocks[index]], schedule)
        for written, result in zip(again, results, strict=True):
            same = written.values.tobytes() == result.ravel()[written.indices].tobytes()
            require(same, f"the results change with {schedule}")
    return results


class Emulated:
    """A runner for `tests.gpu.checks`, which compiles each kernel for `gpu` and emulates it."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.target = Target("cuda", f"NVIDIA {gpu}")
        self.kernels = []  # those that have run

    def __call__(self, f, *args):
        call = functools.partial(self._compile_and_run, mosaic.call)
        with mock.patch.object(mosaic, "call", call):
            return f(*args, target=self.target)

    def _compile_and_run(self, call, body, operands, results, **options):
        def alone(*operands):
            return call(body, operands, results, **options)

        (kernel,) = absent_gpu.compile_untraced(self.gpu, alone, *operands).kernels
        assert kernel.shared_bytes <= 1024 * SHARED_KILOBYTES[self.gpu]
        self.kernels.append(kernel)
        return run_whole(kernel, operands)
