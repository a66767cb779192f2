"""The CPU command, its summary and its chart. No test looks at a measured time."""

import dataclasses
import functools
import itertools
import sys

import pytest

from benchmarks import cases, rows
from benchmarks.cases import BOTH, FORWARD
from benchmarks.contenders import OPERATORS
from benchmarks.cpu import command, peers, plot, summary, sweep, timing
from benchmarks.cpu.measure import measure
from benchmarks.cpu.sections import SECTIONS
from benchmarks.layers import Layer
from benchmarks.rows import Row


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, arguments)])
    return command.main()


def made_up(section, seconds, passes=FORWARD, **fields):
    """Rows from each contender's seconds on layer 0, layer 1 and so on."""
    return [
        Row(section, name, passes, f"layer {i}", layout="last", batch=1, seconds=time, **fields)
        for name, times in seconds.items()
        for i, time in enumerate(times)
    ]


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

    monkeypatch.setattr(command, "plot", lambda *args: None)
    run(monkeypatch, "--report", tmp_path / "results.json", "--out", tmp_path / "again")
    first, again = ((p / "summary.md").read_text("utf-8") for p in (tmp_path, tmp_path / "again"))
    assert first == again and "| lrnjax: times as fast as |" in first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "grn", "--layers", "AlexNet"], "must match a case in grn, got 'AlexNet'"),
        (["--only", "sweep", "--calls", 0], "--calls must be at least 1, got 0"),
    ],
)
def test_arguments_that_leave_nothing_to_time_are_refused(monkeypatch, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run(monkeypatch, *arguments)
    assert message in capsys.readouterr().err


def test_a_wrong_contender_is_reported_and_not_timed(monkeypatch):
    monkeypatch.setitem(peers.PEERS, "wrong", peers.Peer((), lambda case, _, x, g: lambda: [x]))
    case = cases.lrn(Layer("Tiny", 8, 6, 7), 2, True)
    wrong, right = measure(
        "layers", [case.but(contenders=("wrong", "recycled"), passes=(FORWARD,))], rounds=1
    )
    assert "wrong result" in wrong.failure and wrong.seconds is None
    assert right.failure is None and right.seconds


def test_the_summary_has_a_line_for_each_comparison_that_the_sections_time():
    found = [
        Row.of(name, case, contender, passes, seconds=1, rounds=[1], temporaries=1, kept=1)
        for name, section in SECTIONS.items()
        for group in section.groups(32)
        for case in group
        for contender in case.contenders
        for passes in case.passes_of(contender)
    ]
    assert len({row.key for row in found}) == len(found)
    text = summary.summary(found)
    for line in (*summary.GAINS, *summary.COSTS):
        assert f"| {line.subject} | {line.yardstick} |" in text


def test_a_gain_is_over_the_best_form_by_hand_on_each_case():
    seconds = {"lrnjax": [1, 1], "hand-written": [2, 50], "shifted slices": [30, 8]}
    assert "| best by hand | 4 (2 to 8) |" in summary.summary(made_up("general-gdn", seconds))


def test_the_chart_and_its_table_keep_to_the_shapes_that_all_contenders_ran():
    seconds = {"copy": [1, 1, 1], "lrnjax": [1, 4, 100], "OpenVINO": [2, 18]}
    found = made_up("layers", seconds)
    bars = plot.bars(summary.on_common_shapes(found)["layers"])
    assert bars == {
        "lrnjax": {"last": pytest.approx(2e3)},
        "OpenVINO": {"last": pytest.approx(6e3)},
    }
    text = summary.summary(found)
    assert "| OpenVINO | 3 |" in text and "in copies* | 2 |" in text


def test_the_sweep_is_seeded_and_covers_every_function_layout_and_dtype():
    calls = [sweep.case(i, seed=0) for i in range(112)]
    assert [call.name for call in calls[:20]] == [sweep.case(i, seed=0).name for i in range(20)]
    assert calls[0].name != sweep.case(0, seed=1).name
    for operator in OPERATORS:
        own = [call for call in calls if call.operator == operator]
        assert len(own) == 16 and {call.layout for call in own} == {"last", "first"}
        assert len({call.dtype for call in own}) > 1


def test_the_sweep_times_slow_calls_again_and_lists_those_that_repeat(tmp_path, monkeypatch):
    ours = {"call 0": [2, 3], "call 1": [1.3, 1.2], "call 2": [1.2]}

    def measure(section, group, **rounds):
        (case,) = group
        seconds = {"lrnjax": ours[case.name.split(":")[0]].pop(0), "xla": 1}
        row = Row.of(section, case, "", case.passes[0])
        return [
            dataclasses.replace(row, contender=c, seconds=seconds.get(c, 9))
            for c in case.contenders
        ]

    monkeypatch.setattr(command, "measure", measure)
    assert run(monkeypatch, "--only", "sweep", "--calls", 3, "--out", tmp_path) == 0
    assert not any(ours.values())
    text = (tmp_path / "summary.md").read_text("utf-8")
    assert "On 2 it took over 1.25 times as long, and on 1 of those again" in text
    assert "| call 0: `local_response_norm(" in text and "| `xla` | 2, 3 |" in text
    assert "call 1" not in text


def test_no_call_always_follows_the_same_one(monkeypatch):
    monkeypatch.setattr(timing, "_ROUND", 0)
    order = []
    calls = {name: functools.partial(order.append, name) for name in "abc"}
    timing.side_by_side(calls, rounds=9, slow_rounds=9)
    assert sorted(order) == sorted("abc" * 9)
    assert set(itertools.pairwise(order)) >= set(itertools.permutations("abc", 2))
