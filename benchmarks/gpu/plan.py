"""Which processes run, in which wave, and by when."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import rows
from benchmarks.gpu import schedule, sections
from benchmarks.gpu.outcome import write_report
from benchmarks.gpu.schedule import Job
from benchmarks.rows import Row

ROOT = Path(__file__).resolve().parents[2]

# For each contender's stage, in the order of timing: its name, and how many processes share its
# compiling for LRN and the fused LRN-pool, and then for the rest.
_CONTENDERS = {
    "copy": ("copy", 2, 1),
    "pallas": ("pallas", 9, 3),
    "separate": ("separate", 2, 0),
    "cudnn": ("cuDNN", 1, 0),
    "xla": ("xla", 3, 2),
    "jax": ("hand-written", 3, 1),
    "torch.compile": ("torch.compile", 3, 0),
    "torch": ("PyTorch", 1, 0),
    "conv": ("conv", 1, 0),
}
STAGES = ("values", "sanitizer", *_CONTENDERS, "tests", "training", "sweep")


class Run:
    """Plans the processes, runs them in waves, and keeps their rows."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.only, self.out, self.clock = args.only, args.out.resolve(), args.clock
        self.size = "quick" if args.quick else "smoke" if args.smoke else "full"
        self.seconds = args.seconds or (45 if args.smoke else 400)
        self.start, self.rows = time.time(), []

    def at(self, share: float) -> float:
        return self.start + share * self.seconds

    def workers(
        self,
        names: Sequence[str],
        contender: str,
        parts: int,
        by: float,
        *,
        timed: bool = True,
        wrapper: Sequence[str] = (),
    ) -> Iterator[Job]:
        """Processes that start no case shortly before the share `by` of the time has passed."""
        if self.size == "quick" and contender == "pallas":  # it needs a GPU
            return
        parts = min(parts, len(sections.chosen(names, contender, self.size)))
        parts = parts if self.size == "full" else min(parts, 1)
        platforms = "cpu" if self.size == "quick" or contender in sections.ON_TORCH else "cuda,cpu"
        environment = [f"JAX_PLATFORMS={platforms}"]
        if names[0] not in ("l2", "training"):
            # Tuning by trial would time the other processes too, and hold gigabytes in each.
            environment += [f"XLA_FLAGS={os.environ['XLA_FLAGS']} --xla_gpu_autotune_level=0"]
        for part in range(parts):
            job = {"names": names, "contender": contender, "part": part, "parts": parts}
            job |= {"size": self.size, "clock": self.clock if timed else None}
            job["deadline"] = self.at(by - 0.04)
            worker = [sys.executable, "-m", "benchmarks.gpu.worker", json.dumps(job)]
            name = f"{names[0]}.{contender}.{part}"
            yield Job(contender, name, ["env", *environment, *wrapper, *worker])

    def contenders(self, names: Sequence[str], wave: int, by: float) -> Iterator[Job]:
        for stage, (contender, *parts) in _CONTENDERS.items():
            if stage in self.only:
                yield from self.workers(names, contender, parts[wave], by)

    def sanitizers(self, by: float) -> Iterator[Job]:
        # Each buffer gets an allocation of its own, or a write past its end would land in the pool.
        sanitizer = ["XLA_PYTHON_CLIENT_ALLOCATOR=platform", "compute-sanitizer"]
        sanitizer += ["--error-exitcode", "1", "--report-api-errors", "no", "--print-limit", "10"]
        for tool in ("memcheck", "racecheck"):
            wrapper = [*sanitizer, "--tool", tool]
            jobs = self.workers(["sanitized"], "pallas", 3, by, timed=False, wrapper=wrapper)
            yield from (job._replace(name=f"{tool}.{i}") for i, job in enumerate(jobs))

    def tests(self) -> Job:
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        if self.size == "quick":
            return Job("pallas", "tests", [*command, "tests/gpu/test_dispatch.py", "-k", "hopper"])
        files = [str(path) for path in sorted(Path("tests/gpu").glob("test_*device.py"))]
        files += ["tests/ops/lrn", "-k", "device or pallas"]
        parallel = ["-n", "6"] if importlib.util.find_spec("xdist") else []
        return Job("pallas", "tests", [*command, *files, *parallel])

    def wave(self, jobs: Sequence[Job], compiled_by: float, done_by: float) -> Iterator[list[Row]]:
        compiling, total = (self.at(share) - time.time() for share in (compiled_by, done_by))
        return schedule.run(jobs, self.out / "log.txt", compiling=compiling, total=total)

    def keep(self, jobs: Sequence[Job], compiled_by: float, done_by: float) -> None:
        for found in self.wave(jobs, compiled_by, done_by):
            self.rows += found
            rows.save(self.rows, self.out / "results.json")
        write_report(self.rows, self.out)

    def choose_clock(self) -> str:
        """CUPTI is denied on some machines, and a second profiler also locks it out."""
        self.clock = "device"
        names = ["copy", *(["PyTorch"] if importlib.util.find_spec("torch") else [])]
        jobs = [job for name in names for job in self.workers(["clocks"], name, 1, 1)]
        found = rows.select(row for part in self.wave(jobs, 0.12, 0.15) for row in part)
        agree = [row for row in found if 0.6 < row.seconds / row.host_seconds < 1.1]
        return "device" if len(agree) == len(names) else "host"

    def everything(self) -> None:
        default = {"quick": "host", "smoke": "device"}.get(self.size)
        self.clock = self.clock or default or self.choose_clock()
        self.rows.append(Row("machine", note=machine(self.size, self.clock)))
        smoke, checks = self.size == "smoke", []
        compiled_by, done_by = (0.75, 1) if smoke else (0.42, 0.72)
        if "values" in self.only:
            checks += self.workers(["values"], "pallas", 3, compiled_by, timed=False)
        if "sanitizer" in self.only and shutil.which("compute-sanitizer"):
            checks += self.sanitizers(compiled_by)
        elif "sanitizer" in self.only:
            self.rows.append(
                Row("sanitizer", note="Not run: compute-sanitizer is not on the PATH.")
            )
        names = ["blocks"] if smoke else ["blocks", "layers"]
        self.keep([*checks, *self.contenders(names, 0, compiled_by)], compiled_by, done_by)
        if smoke:
            return

        # What the first wave did not use goes to the second.
        compiled_by = 1 - 0.33 * (self.at(1) - time.time()) / self.seconds
        jobs = [self.tests()] if "tests" in self.only else []
        jobs += self.contenders(["l2", "family"], 1, compiled_by)
        if "training" in self.only:
            for contender in ("pallas", "xla", "separate", "hand-written"):
                jobs += self.workers(["training"], contender, 1, compiled_by)
        if "sweep" in self.only:
            jobs += self.workers(["sweep"], "pallas", 4, compiled_by)
        self.keep(jobs, compiled_by, 1)


def machine(size: str, clock: str) -> str:
    if size == "quick":
        return "Quick mode: tiny arrays on CPU. These times mean nothing."
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    device, *_ = subprocess.check_output(query, text=True).splitlines()
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    packages = [f"{n} {v}" for n, v in installed.items() if n in ("jax", "torch") or "cudnn" in n]
    how = {"device": "the device's, from CUPTI", "host": "the host's, with the launches"}[clock]
    return f"{device.replace(', ', ', driver ')}, {', '.join(packages)}. Times are {how}."
