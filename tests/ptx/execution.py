"""Runs compiled kernels in the emulator: whole on small arrays, and in part on large ones."""

import functools
from unittest import mock

from benchmarks.counts import absent_gpu
from benchmarks.counts.gpus import GPUS
from lrnjax._core.op import Target
from lrnjax._gpu import mosaic
from tests.ptx.emulator.device_memory import DeviceMemory
from tests.ptx.emulator.faults import require
from tests.ptx.emulator.kernel import DecodedKernel
from tests.ptx.emulator.thread_block import Schedule

IN_STEP = Schedule(warps=None, garbage="nan")
WARP_BY_WARP = Schedule(warps=(3, 2, 1, 0), garbage="random")  # takes four times as long

_decode = functools.lru_cache(1)(DecodedKernel)


def run_blocks(kernel, operands, blocks, schedule=IN_STEP):
    """A `Written` for each result. An operand shorter than the kernel's own is repeated."""
    device = DeviceMemory(operands, [*kernel.operands, *kernel.results], kernel.order)
    _decode(kernel.ptx).run(device, blocks, kernel.shared_bytes, schedule)
    return device.results()


def run_whole(kernel, operands):
    """The flat results. Every element must be stored, and no schedule may change its bits."""
    results = [v.values for v in run_blocks(kernel, operands, range(kernel.blocks))]
    for values, result in zip(results, kernel.results, strict=True):
        require(len(values) == result.size, "part of a result is never stored")
    for written, values in zip(
        run_blocks(kernel, operands, [0], WARP_BY_WARP), results, strict=True
    ):
        same = written.values.tobytes() == values[written.indices].tobytes()
        require(same, "the results change with the schedule")
    return results


class Emulated:
    """A runner for `tests.ptx.checks`, which compiles each kernel for `gpu` and emulates it."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.target = Target("cuda", GPUS[gpu].name, compute_capability=GPUS[gpu].capability)
        self.kernels = []  # those that have run

    def __call__(self, f, *args):
        with mock.patch.object(mosaic, "launch", functools.partial(self._launch, mosaic.launch)):
            return f(*args, target=self.target)

    def _launch(self, launch, body, operands, results, **options):
        def alone(*operands):
            return launch(body, operands, results, **options)

        (kernel,) = absent_gpu.compile_untraced(self.gpu, alone, *operands).kernels
        self.kernels.append(kernel)
        flat = run_whole(kernel, operands)
        return [v.reshape(result.shape) for v, result in zip(flat, results, strict=True)]
