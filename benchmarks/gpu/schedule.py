"""Compiling happens in all processes at once, beside the tests. Timing happens in one at a time.

A process that crashes or hangs loses only the rows that it had not printed yet.
"""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
import signal
import subprocess
import time
from typing import Any

READY = "ready"

Row = dict[str, Any]


class _Process:
    def __init__(self, name: str, command: list[str], out: pathlib.Path) -> None:
        self.name, self.output = name, out / f"{name}.out"
        with self.output.open("w") as output, (out / f"{name}.log").open("w") as log:
            self.popen = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=log, start_new_session=True
            )

    def lines(self) -> list[str]:
        return self.output.read_text().split("\n")[:-1]  # whole lines only

    def waiting(self) -> bool:
        return self.popen.poll() is None and READY in self.lines()

    def finish(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.communicate(b"go\n", timeout=seconds)
        self.stop()

    def stop(self) -> None:
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGKILL)  # its own group: compilers and test workers
        self.popen.wait()
        assert self.popen.stdin is not None
        self.popen.stdin.close()

    def failure(self) -> str | None:
        code = self.popen.returncode
        if code == -signal.SIGKILL:
            return "killed: out of time, or of memory"
        return f"exit status {code}, see {self.name}.log and .out" if code else None


def run(
    workers: dict[str, list[str]],
    tests: list[str] | None,
    out: pathlib.Path,
    *,
    compiling: float,
    total: float,
) -> list[Row]:
    """Runs the commands in `workers`, each named "contender.part", and gathers their rows."""
    start = time.monotonic()
    commands = {"tests": tests, **workers} if tests else workers
    processes = [_Process(name, command, out) for name, command in commands.items()]
    try:
        while time.monotonic() < start + compiling:
            if all(p.popen.poll() is not None or p.waiting() for p in processes):
                break
            time.sleep(0.1)
        queue = [p for p in processes if p.waiting()]
        for process in processes:
            if process not in queue:
                process.stop()
        for done, process in enumerate(queue):
            left = max(start + total - time.monotonic(), 0)
            print(f"timing {process.name}, {left:.0f} s left", flush=True)
            # Up to three even shares of what is left, but never all that the others need.
            process.finish(left * 3 / (len(queue) - done + 2))
    finally:
        for process in processes:
            process.stop()

    rows: list[Row] = []
    for process in processes:
        lines = process.lines()
        if process.name == "tests":
            rows.append({"contender": "tests", "summary": lines[-1] if lines else ""})
        else:
            rows += [json.loads(line) for line in lines if line != READY]
        if failure := process.failure():
            rows.append({"contender": process.name.rsplit(".", 1)[0], "failure": failure})
    return rows
