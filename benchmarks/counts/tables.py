"""The tables of counts in docs/gpu.md."""

from __future__ import annotations

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tabulate import tabulate

from benchmarks.counts import costs
from benchmarks.counts.cases import WITH_KERNELS, WITHOUT_KERNELS

_GPUS = ("A100", "H100", "RTX 4090", "L4")
_DTYPES = ("float32", "bfloat16")
_ROWS = list(itertools.product(WITH_KERNELS, _DTYPES))


def count_kernels(gpu: str) -> list[list[costs.KernelCount]]:
    """For each row, the forward and backward kernels of all its layers."""
    return [
        [
            kernel
            for case in WITH_KERNELS[name]
            for kernel in costs.count(case.but(dtype=dtype), "pallas", gpu).kernels
        ]
        for name, dtype in _ROWS
    ]


def count_programs(gpu: str) -> tuple[list[list[str]], list[list[str]]]:
    """Arrays and instructions for each row's first layer, and arrays for the other operators."""
    cells = []
    for name, dtype in _ROWS:
        case = WITH_KERNELS[name][0].but(dtype=dtype)
        counts = [costs.count(case, contender, gpu) for contender in ("pallas", "xla")]
        arrays = [v.arrays for v in counts] + [costs.arrays_moved(case, "hand-written", gpu)]
        instructions = "/".join(f"{v.instructions:.0f}" for v in counts)
        cells.append(["/".join(f"{n:.1f}" for n in arrays), instructions])
    others = [
        [name, *(f"{costs.arrays_moved(case, c, gpu):.1f}" for c in ("lrnjax", "hand-written"))]
        for name, case in WITHOUT_KERNELS.items()
    ]
    return cells, others


def print_tables() -> None:
    # Each architecture needs a process of its own.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as processes:
        programs = processes.submit(count_programs, "H100")
        by_gpu = list(processes.map(count_kernels, _GPUS))
        cells, others = programs.result()

    rows = []
    for label, program, *kernels in zip(_ROWS, cells, *by_gpu, strict=True):
        loads = [f"{max(v.load for v in on_one_gpu):.2f}" for on_one_gpu in kernels]
        every = list(itertools.chain(*kernels))
        blocks = min(v.resident_blocks for v in every)
        kilobytes = min(v.bytes_in_flight for v in every) / 1024
        rows.append([*label, *program, *loads, blocks, f"{kilobytes:.0f}"])
    headers = ["", "", "Arrays", "Instructions", *_GPUS, "Blocks", "KB"]
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n")
    print(tabulate(others, ["", "`xla`", "By hand"], "github", disable_numparse=True))
