"""`python -m lrnjax`. CI runs all of it on installed packages; here it takes a few cases."""

import os

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import lrnjax.__main__ as command
from lrnjax import _cpu
from lrnjax._ops.l2 import native
from tests import oracle


@pytest.fixture
def main(monkeypatch, capsys, needs_native):
    case = next(case for case in command._cases() if case.function == "l2_normalize")
    monkeypatch.setattr(command, "_cases", lambda: [case])
    monkeypatch.setattr("sys.argv", ["lrnjax"])
    return lambda: (command.main(), capsys.readouterr().out)


def test_it_reports_and_exits_with_0(main):
    status, report = main()
    assert status == 0 and "jaxlib" in report and _cpu.instruction_sets()[0] in report
    assert "l2_normalize, channels last" in report and "native" in report and " ok" in report


def test_a_kernel_that_is_wrong_in_one_dtype_gives_1(main, monkeypatch):
    right = native.backward

    def wrong(op, x, *args, **kwargs):
        dop, dx = right(op, x, *args, **kwargs)
        return dop, dx * (1.01 if x.dtype == "float16" else 1)

    monkeypatch.setattr(native, "backward", wrong)
    status, report = main()
    assert status == 1 and "MISMATCH in float16" in report and "in float32" not in report


def test_each_instruction_set_is_checked_apart(main, monkeypatch):
    right = native.forward

    def wrong(*args, **kwargs):
        y, residuals = right(*args, **kwargs)
        return y * (1.1 if os.environ.get("LRNJAX_ISA") == "baseline" else 1), residuals

    monkeypatch.setattr(native, "forward", wrong)
    status, report = main()
    assert status == 1
    assert "MISMATCH in float32 baseline, bfloat16 baseline, float16 baseline\n" in report


@pytest.mark.parametrize(
    "case",
    [c for c in command._cases() if "pool" in c.function and "pool_first" not in c.settings],
    ids=lambda case: case.label,
)
def test_rounding_cannot_change_which_tap_wins(case):
    """Or a right kernel would be reported on a processor that rounds differently."""
    x, parameters, _ = case.arguments(2)
    u = np.maximum(
        np.moveaxis(x, case.settings["axis"], -1) + parameters["bias"][None, None, None], 0
    )
    windows = sliding_window_view(oracle.lrn(u, alpha=2.0), (3, 3), (1, 2))[:, ::2, ::2]
    *_, second, best = np.sort(windows.reshape(-1, 9)).T
    assert (best - second > 4e-6 * best)[best > 0].all()
