"""One contender's process: compiles its cases, waits for its turn, then measures them.

It prints one JSON row for each case. A case that raises is a row too, with a "failure".
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
import traceback
from typing import Any

from benchmarks.gpu.cases import Case, cases
from benchmarks.gpu.schedule import READY


def main(name: str, part: int, parts: int, quick: bool, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print goes to the log

    def emit(case: Case, **fields: Any) -> None:
        print(json.dumps({"contender": name, **case.label(), **fields}), file=channel)

    def fail(case: Case, error: Exception) -> None:
        traceback.print_exception(error)
        emit(case, failure=f"{type(error).__name__}: {error}".splitlines()[0][:200])

    side = "on_torch" if name in ("torch", "torch.compile", "cudnn") else "on_jax"
    prepare = importlib.import_module(f"benchmarks.gpu.{side}").prepare
    prepared = []
    for case in cases(name, quick)[part::parts]:
        try:
            if time.monotonic() > deadline:
                raise TimeoutError("no time was left to compile it")
            prepared.append((case, prepare(name, case)))
        except Exception as error:
            fail(case, error)

    print(READY, file=channel)
    if not sys.stdin.readline():
        return
    for case, measure in prepared:
        try:
            emit(case, **measure())
        except Exception as error:
            fail(case, error)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
