"""`python -m benchmarks`, its tables and its plot. No test looks at a measured time."""

import functools
import io
import itertools
import json
from pathlib import Path
from unittest import mock

import jax
import pytest

from benchmarks import __main__ as command
from benchmarks import (
    cases,
    checking,
    contenders,
    nets,
    on_cpu,
    on_gpu,
    peers,
    report,
    sweep,
    timing,
)
from benchmarks.cases import BOTH, FORWARD
from benchmarks.layers import Layer, PoolLayer
from benchmarks.measure import Bench, Result
from benchmarks.timing import Call

TINY = cases.lrn(Layer("Tiny", 8, 6, 7), 2, True)
PAGE = Path(__file__).parents[2] / "docs" / "performance.md"


class MadeUp:
    """In place of `Bench`: runs nothing, and gives each contender `rounds(case, contender)`."""

    compare = Bench.compare

    def __init__(self, rounds):
        self.rounds = rounds

    def side_by_side(self, entries, passes, **_):
        return [Result("", case, name, passes, self.rounds(case, name)) for case, name in entries]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The command with no peer installed. Gives its exit status, report and recorded results."""
    monkeypatch.setattr(peers, "versions", dict)
    monkeypatch.setattr(timing, "_ROUND", 0)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def run(*arguments):
        status = command.main([*map(str, arguments), "--out", str(tmp_path)])
        results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
        return status, (tmp_path / "report.md").read_text("utf-8"), list(results)

    return run


def cells(text):
    """The rows of each table in Markdown."""
    lines = [line for line in text.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def one_layer(pool, x, take):
    return nets.fused_norm_pool(pool, x, take(3), True).reshape(len(x), -1)


@pytest.mark.slow
def test_the_gpu_route_runs_end_to_end_and_a_peer_costs_only_its_own_cells(
    run, tmp_path, monkeypatch
):
    wrong = peers.Peer("torch", lambda case, passes: Call(lambda: [jax.numpy.ones((2, 4, 4, 96))]))
    monkeypatch.setitem(peers.PEERS, "torch.compile", wrong)
    monkeypatch.setitem(peers.PEERS, "cuDNN", peers.Peer("absent", None))
    monkeypatch.setattr(peers, "versions", lambda: {"torch": "1.0"})
    monkeypatch.setitem(contenders.OURS, "pallas", {"implementation": "plain"})
    monkeypatch.setattr(on_gpu, "FIRST_LAYER", on_gpu.FIRST_LAYER[:1])
    monkeypatch.setattr(on_gpu, "MORE_LAYERS", [TINY.with_kwargs(cache_scale=False)])
    monkeypatch.setitem(nets.NETS, "One layer", nets.Net("pool", 3, one_layer))
    monkeypatch.setattr(on_gpu, "NETS", [("One layer", 2)])
    status, text, results = run("--as-gpu", "--tiny")

    assert status == 0 and (tmp_path / "gpu.png").read_bytes().startswith(b"\x89PNG")
    header, both, forward, _, training, inference, _, recomputing = cells(text)
    shares = [dict(zip(header[5:], row[5:], strict=True)) for row in (both, forward, recomputing)]
    filled = [[name for name, cell in row.items() if cell.endswith("%")] for row in shares]
    ours = ["`pallas`", "Default", "`xla`"]
    assert filled == [[*ours, "Hand-written"], [*ours, "Hand-written"], ours]
    assert all(training) and all(inference)
    assert text.count("Failed: torch.compile") == text.count("wrong result 0") == 2
    assert all(bool(v["rounds"]) != (v["contender"] == "torch.compile") for v in results)


def test_a_run_that_is_cut_short_keeps_its_rows_and_a_fault_of_lrnjax_fails_it(
    run, tmp_path, monkeypatch
):
    saved = []

    def table(bench):
        """Two rows"""
        yield ["Timed"]
        for _ in range(2):
            found = bench.compare(TINY, ["donated", "pallas", "xla"], FORWARD)
            yield [", ".join(name for name, result in found.items() if result.rounds)]
            saved.extend((tmp_path / name).read_text() for name in ("report.md", "results.jsonl"))
            bench.deadline = 0

    monkeypatch.setattr(on_cpu, "TABLES", {"layers": table})
    monkeypatch.setitem(contenders.OURS, "pallas", {"implementation": "misspelt"})
    status, text, results = run("--without", "xla")
    assert status == 1 and "Failed: pallas" in text and "time ran out in the table `layers`" in text
    assert cells(text) == cells(saved[0]) == [["Timed"], ["donated"]]
    assert len(results) == len(saved[1].splitlines()) == 2
    assert (tmp_path / "cpu.png").exists()  # with one of its panels empty


def test_a_peer_that_fails_after_its_check_costs_only_its_own_result(monkeypatch):
    def peer(case, passes):
        right = [checking.sample(case).expected[0]]
        return Call(mock.Mock(side_effect=[right, right, MemoryError("full")]))

    monkeypatch.setitem(peers.PEERS, "PyTorch", peers.Peer("torch", peer))
    bench = Bench(lambda call: len(call.start()), io.StringIO())
    failed, ours = bench.compare(TINY, ["PyTorch", "lrnjax"], FORWARD).values()
    assert (failed.rounds, failed.failure, ours.rounds) == ((), "MemoryError: full", [1, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--as-gpu", "--only", "sweep"], "takes layers, nets, more on this device, got 'sweep'"),
        (["--only", "sweep", "--calls", 0], "--calls must be above 0, got 0"),
        (["--seconds", "nan"], "--seconds must be above 0, got nan"),
    ],
)
def test_arguments_that_leave_nothing_to_time_are_refused(run, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)
    assert message in capsys.readouterr().err


def test_the_manual_has_the_commands_tables_row_for_row(monkeypatch):
    monkeypatch.setattr(nets, "case", lambda name, n: TINY.but(name=name, shape=(n,)))
    monkeypatch.setattr(on_cpu, "_temporaries", lambda case, contender: 1)
    bench, page = MadeUp(lambda case, name: [1.0]), PAGE.read_text("utf-8")
    for table in on_cpu.TABLES.values():
        header, *rows = cells(report.markdown(list(table(bench))))
        shown = cells(page.split(f"## {table.__doc__}\n")[1].split("\n## ")[0])
        assert shown[0] == header and [row[0] for row in shown[1:]] == [row[0] for row in rows]


def test_the_mesh_contenders_run_on_two_devices():
    case = cases.lrn_pool(PoolLayer(Layer("Tiny", 8, 5, 5)), 2, True).but(devices=2)
    found = Bench(lambda call: len(call.start()[0].devices()), io.StringIO()).compare(
        case, ["lrnjax", "shard_map"], FORWARD, rounds=1
    )
    assert [result.rounds for result in found.values()] == [[2], [2]]


def test_a_share_is_of_the_bytes_that_lrnjax_moves_at_the_copys_rate(monkeypatch):
    seconds = {"copy": [2, 3], "pallas": [9, 8], "lrnjax": [10], "xla": [20]}
    lrn = cases.lrn(Layer("Tiny", 8, 6, 7), 2, True)
    chosen = [lrn, lrn.but(dtype="bfloat16"), lrn.with_kwargs(cache_scale=False)]
    monkeypatch.setattr(on_gpu, "FIRST_LAYER", chosen)
    _, *rows = on_gpu.layers(MadeUp(lambda case, name: seconds.get(name, [])))
    assert [row[2] for row in rows] == ["7.0", "2.0", "9.0", "2.0", "5.0"]  # the scale is float32
    assert rows[0][5:] == ["88%", "70%", "35%", "", "", ""]


@pytest.mark.parametrize(("pool_first", "whole", "pooled"), [(False, 3, 2.5), (True, 2, 4.5)])
def test_the_pools_bytes_count_its_residuals(pool_first, whole, pooled):
    """x and dx are whole. y, g, the winners at one byte each, and the maxima are a quarter of x."""
    case = cases.lrn_pool(PoolLayer(Layer("Map", 8, 64, 64), pool_first, window=2), 4, True)
    assert on_gpu.arrays_moved(case, BOTH) == pytest.approx(whole + pooled / 4, abs=1e-3)


def test_a_nets_gain_is_the_median_of_its_rounds_and_an_operators_is_over_the_best_form():
    seconds = {"lrnjax": [1, 2, 10], "hand-written": [3, 8, 20], "shifted slices": [2]}
    bench = MadeUp(lambda case, name: seconds.get(name, []))
    assert on_cpu.net_row(bench, TINY, BOTH, ["hand-written", "xla"])[1:] == ["2000", "3.0", ""]
    assert dict(on_cpu.operators(bench))["GDN with other exponents or a window"] == (
        "2.4 (2.0 to 3.0)"
    )


def test_the_plot_and_its_table_are_geometric_means_for_each_layout():
    def rounds(case, name):
        gain = {"lrnjax": 1, "OpenVINO": 2 if 96 in case.shape else 18}.get(name)
        return [gain * (1 if case.last or gain == 1 else 2)] if gain else []

    rows = {row[0]: row[1] for row in on_cpu.layers(MadeUp(rounds))}
    assert rows["OpenVINO"] == "6.0, 12" and rows["PyTorch"] == ""
    times = [("xla", [2]), ("xla", [8, 9]), ("lrnjax", [1]), ("copy", [1]), ("cuDNN", [])]
    bars = report.bars([Result("", TINY, name, BOTH, rounds) for name, rounds in times])
    assert [(name, round(v[True])) for name, v in bars.items()] == [("lrnjax", 1000), ("xla", 4000)]


def test_the_sweep_times_slow_calls_again_and_lists_those_that_repeat():
    ours = {"lrn": [2, 4], "pool": [4, 1.2], "divisive": [1]}
    bench = MadeUp(
        lambda case, name: [ours[case.operator].pop(0) if name == "lrnjax" else len(name) / 3]
    )
    _, everything, slow = cells(report.markdown(list(sweep.table(3, seed=0)(bench))))
    assert not any(ours.values()) and "`None` is 0.50 (0.25 to 1.00) times" in everything[0]
    assert slow[0].startswith("`local_response_norm(") and slow[-2:] == ["xla", "2.0, 4.0"]


def test_no_call_always_follows_the_same_one_and_slow_calls_get_fewer_rounds():
    order = []

    def clock(name):
        order.append(name)
        return 1.0 if name == "slow" else 0.001

    times = timing.take_turns([functools.partial(clock, v) for v in (*"abc", "slow")], 12, 2)
    assert list(map(len, times)) == [12, 12, 12, 2]
    assert set(itertools.pairwise(order)) >= set(itertools.permutations("abc", 2))


def test_the_gpus_clock_queues_its_calls_and_counts_the_wait(monkeypatch):
    events = []
    cost = {"start": 0.001, "wait": 0.004}
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(map(cost.get, events)))
    call = Call(functools.partial(events.append, "start"), lambda _: events.append("wait"))
    assert timing.gpu_round(call) == pytest.approx(0.002)
    assert events == ["start", "wait", *["start"] * 4, "wait"]
