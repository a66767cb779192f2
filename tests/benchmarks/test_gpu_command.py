"""The logic of `python -m benchmarks.gpu`, on CPU."""

import subprocess
import sys

from benchmarks import cases, rows
from benchmarks.cases import BOTH, FORWARD, RECOMPUTING
from benchmarks.gpu import bandwidth, schedule, worker
from benchmarks.gpu.outcome import lrnjax_failed, write_report
from benchmarks.gpu.plan import ROOT
from benchmarks.layers import Layer, PoolLayer
from benchmarks.rows import Row


def test_quick_mode_checks_and_times(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--quick", "--out", str(tmp_path)]
    done = subprocess.run([*command, "--only", "conv"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    timed = rows.select(rows.load([tmp_path / "results.json"]))
    assert [(row.section, row.passes) for row in timed] == [("layers", FORWARD), ("layers", BOTH)]
    assert all(row.error < 3e-6 for row in timed)
    assert "| forward + backward |" in (tmp_path / "report.md").read_text("utf-8")


def test_values_are_checked_on_slices_and_not_timed():
    case = cases.lrn_pool(PoolLayer(Layer("Tiny", 8, 5, 5)), 3, True).but(passes=(BOTH,))
    (row,) = worker.measure("values", case, "xla", worker.prepare("values", case, "xla"), None)
    assert row.error < 3e-6 and row.seconds is None


def test_a_crash_or_a_hang_loses_only_what_was_not_yet_printed(tmp_path):
    def job(name, script):
        return schedule.Job(name, name, [sys.executable, "-S", "-u", "-c", script])

    def timed(name, then):
        row = Row("layers", name).to_json()
        return job(name, f"import time; print({schedule.READY!r}); input(); print({row!r}); {then}")

    jobs = [
        job("memcheck", "print('=== ERROR SUMMARY: 2 errors'); raise SystemExit(1)"),
        job("cuDNN", "import no_such_module"),
        timed("PyTorch", "raise SystemExit(3)"),
        timed("hand-written", "time.sleep(600)"),
        timed("pallas", "pass"),
    ]
    log = tmp_path / "log.txt"
    found = [row for part in schedule.run(jobs, log, compiling=8, total=8) for row in part]
    assert [(row.contender, (row.failure or "")[:13]) for row in found] == [
        ("memcheck", "exit status 1"),
        ("cuDNN", "exit status 1"),
        ("PyTorch", ""),
        ("PyTorch", "exit status 3"),
        ("hand-written", ""),
        ("hand-written", "killed: out o"),
        ("pallas", ""),
    ]
    assert found[0].note == "memcheck: ERROR SUMMARY: 2 errors."
    assert "no_such_module" in log.read_text()
    assert lrnjax_failed(found) and not lrnjax_failed(found[1:])


def test_each_case_is_compared_with_its_own_copy(tmp_path):
    def row(case, contender, passes, seconds):
        return Row("layers", contender, passes, case, "", 1, "last", "float16", seconds=seconds)

    found = [
        *(row("a", "copy", FORWARD, 1), row("b", "copy", FORWARD, 10)),
        *(row("a", "pallas", FORWARD, 1), row("b", "pallas", FORWARD, 40)),
        *(row("a", "pallas", BOTH, 4.5), row("a", "pallas", RECOMPUTING, 10)),
        *(row("a", "cuDNN", FORWARD, 2), row("a", "cuDNN", BOTH, 3.6)),
    ]
    assert list(bandwidth.table(found))[1:] == [
        ["LRN, forward, channels last", "50%", "25%", "b, last, float16"],
        ["LRN, forward + backward, channels last", "100%", "100%", "a, last, float16"],
        ["LRN, forward + backward, recomputing, channels last", "25%", "25%", "a, last, float16"],
    ]
    assert "| 50% | 25% | b, last, float16 |" in write_report(found, tmp_path)
