"""The logic of `python -m benchmarks.gpu`, on CPU."""

import json
import subprocess
import sys

import numpy as np
import oracle
import pytest

from benchmarks import checking
from benchmarks.gpu import cases, report, schedule


def test_quick_mode_checks_and_times_and_outlives_a_failing_peer(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--quick", "--out", str(tmp_path)]
    done = subprocess.run(
        [*command, "--only", "copy", "xla", "cudnn"], cwd=cases.ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads((tmp_path / "results.json").read_text())
    xla = [row for row in rows if row["contender"] == "xla"]
    assert [row["case"] for row in xla] == ["8x3x3 last float32", "8x3x3 first float32"]
    for row in xla:
        assert row["error"] < 3e-6
        assert set(row["ms"]) == {"forward", "saving", "cached", "backward"}
    assert "FAILED cudnn" in done.stdout and "the best copy moves" in done.stdout


def test_a_crash_or_a_hang_loses_only_what_was_not_yet_printed(tmp_path):
    def worker(name, then):
        row = json.dumps({"contender": name})
        script = f"import time; print({schedule.READY!r}); input(); print({row!r}); {then}"
        return [sys.executable, "-S", "-u", "-c", script]

    workers = {
        "absent.0": [sys.executable, "-S", "-c", "import no_such_module"],
        "crashes.0": worker("crashes", "raise SystemExit(3)"),
        "hangs.0": worker("hangs", "time.sleep(600)"),
        "works.0": worker("works", "pass"),
    }
    tests = [sys.executable, "-S", "-c", "print('1 failed'); raise SystemExit(1)"]
    rows = schedule.run(workers, tests, tmp_path, compiling=8, total=8)
    assert [(row["contender"], row.get("failure", "")[:13]) for row in rows] == [
        ("tests", ""),
        ("tests", "exit status 1"),
        ("absent", "exit status 1"),
        ("crashes", ""),
        ("crashes", "exit status 3"),
        ("hangs", ""),
        ("hangs", "killed: out o"),
        ("works", ""),
    ]
    assert report.lrnjax_failed(rows) and not report.lrnjax_failed(rows[2:])


@pytest.mark.parametrize("fault", [{"before": 1}, {"k": np.nan}])
def test_a_wrong_result_is_refused(fault):
    case = cases.cases("xla", quick=True)[0]
    x, g = (oracle.random(case.shape, seed=seed) * checking.AMPLITUDE for seed in (0, 1))
    y, _, dx = oracle.lrn_all(x, g, **case.kwargs)
    assert cases.check(case, x, g, {"y": [y], "dx": [dx]}, before=None) == 0
    wrong = oracle.lrn_grad(x, g, **case.kwargs | fault)
    with pytest.raises(ArithmeticError, match="wrong result"):
        cases.check(case, x, g, {"y": [y], "dx": [dx, wrong]}, before=None)


def test_the_report_judges_made_up_times():
    def row(contender, variant=None, **ms):
        label = {"case": "a last bfloat16", "bytes": 10**9, "device": "made up", "jax": "0"}
        return {"contender": contender, "variant": variant, "ms": ms, **label}

    text = report.render(
        [
            row("copy", forward=1.0, backward=1.5),
            row("pallas", forward=1.1, backward=3.0, saving=2.0, cached=2.5),
            row("jax", forward=2.0, backward=2.5),
            row("cudnn", forward=2.0, both=4.0),
            row("sweep", [8, 256], forward=2.0, backward=3.0),
            row("sweep", [16, 128], forward=2.5, backward=2.0),
        ]
    )
    for expected in (
        "2000 GB/s",
        "pallas forward: 85% of that in 1 of 1 cases; from 91%",
        "pallas backward: 85% of that in 0 of 1 cases; from 50%",
        "pallas cached: 85% of that in 1 of 1 cases; from 100%",
        "beats jax in 1 of 1",
        "beats cudnn in 0 of 1 cases; not in a last bfloat16",
        "(16, 128) 4.500  (8, 256) 5.000",
    ):
        assert expected in text
