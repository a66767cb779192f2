"""The benchmark's shared parts and its CPU command. No test looks at a measured time."""

import runpy
import sys

import jax
import numpy as np
import pytest

from benchmarks import cases, checking, operators, report, rows
from benchmarks.cases import BOTH, FORWARD
from benchmarks.cpu import peers
from benchmarks.cpu.measure import measure
from benchmarks.cpu.targets import targets
from benchmarks.layers import Layer, PoolLayer
from benchmarks.rows import Row

TINY = Layer("Tiny", 8, 6, 7)
CASES = {
    "block": cases.lrn_pool(PoolLayer(TINY, ceil_mode=True), 3, False),
    "pooling first": cases.lrn_pool(PoolLayer(TINY, pool_first=True), 3, True).but(
        dtype="bfloat16"
    ),
    "constants": cases.learned_constants(cases.lrn(TINY, 3, True)),
    "weights": cases.learned_weights(TINY, 1, False, within=False),
    "grn": cases.over_channels("grn", TINY, 3, False),
    "gdn": cases.over_channels("gdn", TINY, 3, False),
}


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, arguments)])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("benchmarks", run_name="__main__")
    return stop.value.code


def test_the_command_saves_rows_and_reports_on_them_again(tmp_path, monkeypatch):
    part = ["--only", "blocks", "--layers", "11x11", "--layout", "last", "--batches", 1]
    assert run(monkeypatch, *part, "--against", "separate", "--out", tmp_path) == 0
    timed = rows.select(rows.load([tmp_path / "results.json"]))
    assert [(row.contender, row.passes) for row in timed] == [
        ("copy", FORWARD),
        *((name, passes) for name in ("lrnjax", "separate") for passes in (FORWARD, BOTH)),
    ]
    assert all(row.error < 3e-6 for row in timed[1:])
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr("benchmarks.cpu.plot.plot", lambda *args: None)
    run(monkeypatch, "--report", tmp_path / "results.json", "--out", tmp_path / "again")
    first, again = ((p / "summary.md").read_text("utf-8") for p in (tmp_path, tmp_path / "again"))
    assert first == again and "| Block, forward + backward: separate ÷ lrnjax | ≥ 12 |" in first


@pytest.mark.parametrize("name", CASES)
def test_each_formula_by_hand_passes_the_check_and_any_wrong_result_fails_it(name):
    case = CASES[name]
    sample = checking.sample(case)
    x, g = (checking.repeat(v, case.shape[0]).astype(case.dtype) for v in (sample.x, sample.g))
    results = jax.jit(operators.program(case, "hand-written", BOTH))(x, g, *sample.parameters)
    results = [np.asarray(v, np.float32) for v in results]
    results[:2] = map(checking.ends, results[:2])
    checking.error(case, BOTH, sample, results)
    for i, v in enumerate(results):
        for wrong in (v * 1.1, v * np.nan, v[1:]):
            with pytest.raises(ArithmeticError, match=f"wrong result {i}"):
                checking.error(case, BOTH, sample, [*results[:i], wrong, *results[i + 1 :]])


def test_a_wrong_contender_is_reported_and_not_timed(monkeypatch):
    monkeypatch.setitem(peers.PEERS, "wrong", peers.Peer((), lambda case, _, x, g: lambda: [x]))
    case = cases.lrn(TINY, 2, True).but(contenders=("wrong", "recycled"), passes=(FORWARD,))
    wrong, right = measure("layers", [case], rounds=1)
    assert "wrong result" in wrong.failure and wrong.seconds is None
    assert right.failure is None and right.seconds


def test_ratios_and_targets_on_made_up_times():
    made_up = {"copy": [1, 1, 1, 1], "lrnjax": [1, 2, 2, 4], "OpenVINO": [0.5, 36]}
    found = [
        Row("layers", name, FORWARD, f"layer {i}", layout="last", batch=1, seconds=seconds)
        for name, times in made_up.items()
        for i, seconds in enumerate(times)
    ]
    text = report.tables(found, {"layers": ""})
    assert "| lrnjax ÷ copy | 2 |" in text and "| OpenVINO ÷ lrnjax | 3 (2 of 4) |" in text
    text = report.verdict(found, targets(found))
    assert "a plain call | ≥ 1 in every case | 0.5 | 0.5 to 18, 2 cases | **missed** |" in text
    assert "worst on layer 0" in text and "Block" not in text


def test_a_name_that_matches_nothing_is_refused(monkeypatch, capsys):
    assert run(monkeypatch, "--only", "grn", "--layers", "AlexNet") == 2
    assert "--layers must match a case in grn, got 'AlexNet'" in capsys.readouterr().err
