"""The logic of `python -m benchmarks`. No test looks at a measured time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import baselines, peers, real_layers, report
from benchmarks.layers import Layer

TINY = Layer("Tiny", 8, 3, 3, 3, 1e-4, 1.0)


def test_the_command_writes_a_table_and_a_plot(tmp_path):
    arguments = [
        "--only",
        "layers",
        "overhead",
        "--against",
        "xla",
        "--layers",
        "11x11",
        "--batches",
        "1",
        "--out",
    ]
    command = [sys.executable, "-m", "benchmarks", *arguments, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "results.json").read_text())
    assert len(rows) == 18  # the floor and two contenders, in three passes and two layouts
    assert all(row["error"] < 3e-6 for row in rows if row["contender"] != "floor")
    assert "| xla ÷ lrnjax |" in (tmp_path / "report.md").read_text("utf-8")
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_peer_is_reported_and_not_timed(monkeypatch):
    wrong = peers.Peer((), lambda layer, last, x, g: {"forward": lambda: [x]})
    monkeypatch.setitem(peers.PEERS, "wrong", wrong)
    rows = real_layers.measure(TINY, 2, True, ["wrong"], recycled=False)
    (row,) = (row for row in rows if row["contender"] == "wrong")
    assert "wrong result" in row["failure"] and "seconds" not in row


def test_a_wrong_result_of_our_own_stops_the_run(monkeypatch):
    monkeypatch.setattr(baselines, "hand_written", lambda x, **kwargs: x)
    with pytest.raises(ArithmeticError):
        real_layers.measure(TINY, 2, True, ["hand-written"], recycled=False)


def test_ratios_are_geometric_means_over_the_layers_that_both_run():
    made_up = {"floor": [1, 1, 1], "lrnjax": [1, 2, 4], "OpenVINO": [3, 24]}
    case = {"batch": 1, "recycled": True, "last": True, "within": False, "pass": "forward"}
    rows = [
        case | {"contender": name, "layer": f"layer {i}", "seconds": seconds}
        for name, times in made_up.items()
        for i, seconds in enumerate(times)
    ]
    text = report.render(rows)
    assert "| lrnjax ÷ floor | 2 |" in text and "| OpenVINO ÷ lrnjax | 6 |" in text
    assert "takes 3.00× as long (OpenVINO, layer 0," in text
