"""Times lrnjax beside hand-written JAX and each peer that is installed, on JAX's default device.

Run it with nothing else running. It writes report.md, results.jsonl and a plot as it goes, and
exits with 1 if a contender other than a peer failed. JAX_PLATFORMS=cpu picks the CPU.
"""

from __future__ import annotations

import argparse
import faulthandler
import math
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

import lrnjax
from benchmarks import on_cpu, on_gpu, peers, report, sweep, timing
from benchmarks.measure import Bench, OutOfTime

# The last comparison starts before these limits, and ends some time after.
_BRIEF_SECONDS, _GPU_SECONDS = 45, 450


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, limit = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    tables = f"on a CPU {', '.join(on_cpu.TABLES)}; on a GPU {', '.join(on_gpu.TABLES)}"
    add("--only", nargs="+", metavar="TABLE", help=f"{tables}. The CPU's sweep runs only if named")
    optional = ["pallas", "xla", *peers.PEERS]
    add("--without", nargs="+", choices=optional, default=[], help="leave these contenders out")
    limit("--seconds", type=float, help=f"start nothing after this long; on a GPU {_GPU_SECONDS}")
    limit("--brief", action="store_const", const=_BRIEF_SECONDS, dest="seconds", help="a minute")
    add("--calls", type=int, default=112, help="in the sweep; default: %(default)s")
    add("--seed", type=int, default=0, help="of the sweep; default: %(default)s")
    add("--tiny", action="store_true", help="try the command on tiny arrays")
    add("--as-gpu", action="store_true", help="try the GPU's tables and clock on a CPU")
    add("--out", type=Path, default=Path("out/benchmarks"), help="default: %(default)s")
    return parser


def _machine() -> str:
    device, info = jax.devices()[0], Path("/proc/cpuinfo")
    name = device.device_kind
    if device.platform == "cpu":
        model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
        name = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"
    choice = lrnjax.choose_implementation(jax.ShapeDtypeStruct((256, 55, 55, 96), "float32"))
    return f"{name}, jax {jax.__version__}, lrnjax {lrnjax.__version__} on {choice.name}"


def _write_tables(bench: Bench, tables: dict[str, Callable], machine: str, out: Path) -> str:
    """Returns the report, which is saved again after each row."""
    found: dict[str, list[list[str]]] = {}
    name = "gpu" if bench.clock is timing.gpu_round else "cpu"
    installed = ", ".join(f"{module} {version}" for module, version in peers.versions().items())
    notes = [f"{machine}. Peers: {installed or 'none'}."]

    def save() -> str:
        failures = [
            f"Failed: {r.contender} on {r.case.operator}, {r.case.shape}, {r.passes}. {r.failure}"
            for r in bench.results
            if r.failure
        ]
        sections = [f"## {title}\n\n{report.markdown(rows)}" for title, rows in found.items()]
        text = "\n\n".join([*notes, *sections, *failures]) + "\n"
        (out / "report.md").write_text(text, encoding="utf-8")
        return text

    for bench.table, table in tables.items():
        try:
            for row in table(bench):
                found.setdefault(table.__doc__, []).append(row)
                save()
        except OutOfTime:
            notes.append(f"The time ran out in the table `{bench.table}`.")
            break
        finally:
            own = [r for r in bench.results if r.table == "layers" and r.case.dtype == "float32"]
            if own and bench.table == "layers":
                report.plot(own, machine, out / f"{name}.png")
    return save()


def main(argv: Sequence[str] | None = None) -> int:
    start, parser = time.monotonic(), _parser()
    args = parser.parse_args(argv)
    for option in ("seconds", "calls"):
        if (value := getattr(args, option)) is not None and not value > 0:
            parser.error(f"--{option} must be above 0, got {value}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    if jax.config.jax_num_cpu_devices < on_cpu.MESH_DEVICES:
        jax.config.update("jax_num_cpu_devices", on_cpu.MESH_DEVICES)

    if args.as_gpu or jax.default_backend() != "cpu":
        usual, optional, clock, seconds = on_gpu.TABLES, {}, timing.gpu_round, _GPU_SECONDS
    else:
        optional = {"sweep": sweep.table(args.calls, args.seed)}
        usual, clock, seconds = on_cpu.TABLES, timing.cpu_round, math.inf
    tables = usual | optional
    if unknown := [name for name in args.only or () if name not in tables]:
        parser.error(f"--only takes {', '.join(tables)} on this device, got {unknown[0]!r}")
    tables = {name: tables[name] for name in args.only or usual}

    installed = peers.versions()
    absent = [name for name, peer in peers.PEERS.items() if peer.module not in installed]
    machine = _machine() + ", with tiny arrays, whose times mean nothing" * args.tiny
    print(f"{machine}. Writing to {args.out}", file=sys.stderr)
    args.out.mkdir(parents=True, exist_ok=True)
    with open(args.out / "results.jsonl", "w", encoding="utf-8") as record:
        deadline = start + (args.seconds or seconds)
        bench = Bench(clock, record, [*args.without, *absent], args.tiny, deadline)
        print(_write_tables(bench, tables, machine, args.out))
    print(f"That took {time.monotonic() - start:.0f} s.", file=sys.stderr)
    return int(any(r.failure and r.contender not in peers.PEERS for r in bench.results))


if __name__ == "__main__":
    faulthandler.enable()  # a crash in a kernel or a peer then names its call
    sys.exit(main())
