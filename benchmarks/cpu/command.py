"""Times lrnjax on the CPU beside a copy, hand-written JAX and each peer that is installed.

Run it with nothing else running. It writes results.json as it goes, then summary.md, report.md
(every case) and cpu.png. The sweep of random calls runs only when --only names it.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax

import lrnjax
from benchmarks import report, rows
from benchmarks.cases import Case
from benchmarks.contenders import BY_HAND
from benchmarks.cpu import sweep
from benchmarks.cpu.measure import measure
from benchmarks.cpu.peers import PEERS
from benchmarks.cpu.plot import plot
from benchmarks.cpu.sections import MESH_DEVICES, SECTIONS, too_slow
from benchmarks.cpu.summary import summary
from benchmarks.rows import Row
from lrnjax import _cpu

_ALWAYS = ("copy", "lrnjax", "eager", "shard_map")
_OPTIONAL = ("recycled", "xla", "conv", "separate", "drop-in", "no LRN", "hand-written", *PEERS)
_ALIASES = {"fresh": "layers", "blocks": "pool"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    sections = [*SECTIONS, sweep.SECTION, *_ALIASES]
    add("--only", nargs="+", choices=sections, default=list(SECTIONS), help="these sections")
    add("--against", nargs="*", choices=_OPTIONAL, default=_OPTIONAL, help="these contenders")
    add("--batches", nargs="+", type=int, default=[32, 1], help="default: 32 1")
    add("--layers", default="", metavar="TEXT", help="only the cases with this in their name")
    add("--layout", choices=["last", "first"], help="only the cases with their channels there")
    add("--thorough", action="store_true", help="the slowest contenders too on every case")
    add("--calls", type=int, default=112, help="in the sweep; default: %(default)s")
    add("--seed", type=int, default=0, help="of the sweep; default: %(default)s")
    add("--report", nargs="+", type=Path, metavar="FILE", help="time nothing: report on these rows")
    add("--out", type=Path, default=Path("out/benchmarks"), help="default: %(default)s")
    args = parser.parse_args()
    args.only = [_ALIASES.get(name, name) for name in args.only]
    if min(args.batches) < 1:
        parser.error(f"--batches must be at least 1, got {min(args.batches)}")
    if args.calls < 1:
        parser.error(f"--calls must be at least 1, got {args.calls}")
    if not any(groups(args)):
        parser.error(f"--layers must match a case in {', '.join(args.only)}, got {args.layers!r}")
    for path in args.report or ():
        if not path.is_file():
            parser.error(f"--report takes the results.json of a run, and there is no {path}")
    return args


def groups(args: argparse.Namespace) -> Iterator[tuple[str, list[Case]]]:
    """What the arguments ask for, with the other batch sizes and then the sweep last."""
    chosen = {*_ALWAYS, *(n for n in args.against if n not in PEERS or PEERS[n].installed)}
    if "hand-written" in chosen:
        chosen.update(BY_HAND)

    def narrowed(name: str, group: list[Case], first_batch: bool) -> Iterator[Case]:
        for case in group:
            names = [n for n in case.contenders if n in chosen]
            if not args.thorough:
                names = [n for n in names if not too_slow(name, case, n, first_batch=first_batch)]
            if names and args.layers in case.name and args.layout in (None, case.layout):
                yield case.but(contenders=tuple(names))

    for i, batch in enumerate(dict.fromkeys(args.batches)):
        for name, section in SECTIONS.items():
            if name in args.only and (i == 0 or section.every_batch):
                found = (list(narrowed(name, group, i == 0)) for group in section.groups(batch))
                yield from ((name, group) for group in found if group)
    if sweep.SECTION in args.only:
        calls = [sweep.case(index, args.seed) for index in range(args.calls)]
        yield from ((sweep.SECTION, [case]) for case in narrowed(sweep.SECTION, calls, True))


def machine() -> Row:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    name = lrnjax.choose_implementation(jax.ShapeDtypeStruct((64, 96), "float32")).name
    if name == "native":
        name += f" ({os.environ.get('LRNJAX_ISA') or _cpu.instruction_sets()[0]})"
    processor = model[1] if model else platform.machine()
    note = f"{processor}, {os.cpu_count()} cores, jax {jax.__version__}, lrnjax on {name}."
    return Row("machine", note=note)


def peer_versions(against: list[str]) -> Row:
    packages = importlib.metadata.packages_distributions()
    versions = {
        module: importlib.metadata.version(packages[module][0]) if module in packages else "absent"
        for module in (PEERS[name].modules[0] for name in against if name in PEERS)
    }
    listed = ", ".join(f"{module} {version}" for module, version in versions.items())
    return Row("peers", note=f"Peers: {listed or 'none'}.")


def run(args: argparse.Namespace) -> list[Row]:
    found, start = [machine(), peer_versions(args.against)], time.monotonic()

    def time_group(name: str, group: list[Case]) -> None:
        elapsed, first = time.monotonic() - start, group[0]
        print(f"{elapsed:4.0f} s  {name}: {first.name}, batch {first.shape[0]}", file=sys.stderr)
        timed = SECTIONS.get(name)
        rounds, slow_rounds = (timed.rounds, timed.slow_rounds) if timed else sweep.ROUNDS[name]
        found.extend(measure(name, group, rounds=rounds, slow_rounds=slow_rounds))
        rows.save(found, args.out / "results.json")

    chosen = list(groups(args))
    for name, group in chosen:
        time_group(name, group)
    slow = {outcome.ours.case for outcome in sweep.slow_calls(found)}
    for _, group in chosen:
        if group[0].name in slow:
            time_group(sweep.AGAIN, group)
    return found


def load(paths: list[Path]) -> list[Row]:
    return [
        dataclasses.replace(row, section=_ALIASES.get(row.section, row.section))
        for row in rows.load(paths)
    ]


def main() -> int:
    args = parse_arguments()
    jax.config.update("jax_platforms", "cpu")
    if "mesh" in args.only and jax.config.jax_num_cpu_devices < MESH_DEVICES:
        jax.config.update("jax_num_cpu_devices", MESH_DEVICES)
    args.out.mkdir(parents=True, exist_ok=True)
    found = load(args.report) if args.report else run(args)

    titles = {name: section.groups.__doc__ for name, section in SECTIONS.items()}
    titles[sweep.SECTION] = "Random calls of every function."
    notes = report.notes(found)
    short = f"{notes}\n{summary(found)}"
    everything = f"{notes}\n{report.tables(found, titles, every_case=True)}"
    (args.out / "summary.md").write_text(short, encoding="utf-8")
    (args.out / "report.md").write_text(everything, encoding="utf-8")
    print(short)
    plot(found, args.out / "cpu.png")
    print(f"Written to {args.out}", file=sys.stderr)
    return int(any(row.failure and row.contender not in PEERS for row in found))
