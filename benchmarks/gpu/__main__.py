"""Tests lrnjax on this GPU, sweeps the kernels' tiles, and times every contender."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import pathlib
import sys

from benchmarks.gpu import report, schedule
from benchmarks.gpu.cases import PROCESSES, ROOT


def pytest_command(quick: bool) -> list[str]:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    if quick:
        return [*command, "tests/test_pallas_dispatch.py", "-k", "hopper"]
    files = [f"tests/test_{name}.py" for name in ("pallas_device", "values", "hard_inputs")]
    return [*command, *files, *(["-n", "8"] if importlib.util.find_spec("xdist") else [])]


def main() -> int:
    stages = ["tests", *PROCESSES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="try the logic on tiny arrays, on CPU")
    parser.add_argument("--only", nargs="+", choices=stages, default=stages, metavar="STAGE")
    parser.add_argument("--seconds", type=float, default=450, help="stop after this long")
    parser.add_argument("--out", type=pathlib.Path, default=ROOT / "out" / "gpu")
    args = parser.parse_args()

    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # many processes share the GPU
    os.environ["JAX_PLATFORMS"] = "cpu" if args.quick else "cuda,cpu"

    compiling = args.seconds * 0.55
    workers = {}
    for name in (name for name in PROCESSES if name in args.only):
        count = 1 if args.quick else PROCESSES[name]
        for part in range(count):
            job = {"name": name, "part": part, "parts": count, "quick": args.quick}
            job["seconds"] = compiling * 0.85  # leaves time to finish the case in hand
            command = [sys.executable, "-m", "benchmarks.gpu.worker", json.dumps(job)]
            workers[f"{name}.{part}"] = command
    tests = pytest_command(args.quick) if "tests" in args.only else None
    rows = schedule.run(workers, tests, out, compiling=compiling, total=args.seconds)

    text = report.render(rows, quick=args.quick)
    (out / "results.json").write_text(json.dumps(rows, indent=1))
    (out / "report.txt").write_text(text)
    print(f"{text}\nEvery figure and log is in {out}")
    return int(report.lrnjax_failed(rows))


if __name__ == "__main__":
    sys.exit(main())
