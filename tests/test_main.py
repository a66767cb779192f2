"""`python -m lrnjax`. CI runs all of it on installed packages; here it takes one case."""

import os

import pytest

import lrnjax.__main__ as command
from lrnjax import _cpu
from lrnjax._ops.l2 import native


@pytest.fixture
def main(monkeypatch, capsys, needs_native):
    case = next(case for case in command._cases() if case.function == "l2_normalize")
    monkeypatch.setattr(command, "_cases", lambda: [case])
    monkeypatch.setattr(command, "_SIDE", 3)
    monkeypatch.setattr("sys.argv", ["lrnjax"])
    return lambda: (command.main(), capsys.readouterr().out)


def test_it_reports_and_exits_with_0(main):
    before = os.environ.get("LRNJAX_ISA")
    status, report = main()
    assert os.environ.get("LRNJAX_ISA") == before
    assert status == 0 and "jaxlib" in report and _cpu.instruction_sets()[0] in report
    assert "l2_normalize, channels last" in report and "native" in report and " ok" in report


def test_a_kernel_that_is_wrong_in_one_dtype_and_instruction_set_gives_1(main, monkeypatch):
    right = native.backward

    def wrong(op, x, *args, **kwargs):
        dop, dx = right(op, x, *args, **kwargs)
        spoilt = x.dtype == "float16" and os.environ["LRNJAX_ISA"] == "baseline"
        return dop, dx * 1.01 if spoilt else dx

    monkeypatch.setattr(native, "backward", wrong)
    status, report = main()
    assert status == 1 and "FAILED\n    float16 baseline: dx differs from xla's" in report
    assert report.count("differs") == 1
