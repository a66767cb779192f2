"""`python -m lrnjax`. CI runs all of it on installed packages; here it takes a few cases."""

import os

import numpy as np
import pytest

import lrnjax.__main__ as command
from lrnjax import _cpu
from lrnjax._ops.l2 import native


@pytest.fixture
def main(monkeypatch, capsys, needs_native):
    case = next(case for case in command._cases() if case.function == "l2_normalize")
    monkeypatch.setattr(command, "_cases", lambda: [case])
    monkeypatch.setattr("sys.argv", ["lrnjax"])
    return lambda: (command.main(), capsys.readouterr().out)


def test_it_reports_and_exits_with_0(main):
    before = os.environ.get("LRNJAX_ISA")
    status, report = main()
    assert os.environ.get("LRNJAX_ISA") == before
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


@pytest.mark.parametrize("axis", [-1, 1])
def test_a_right_kernel_passes_on_an_input_full_of_near_ties(axis, monkeypatch, needs_native):
    """Every pixel is the same but for its last bits, so rounding decides each maximum."""
    pools = (case for case in command._cases() if case.function == "local_response_norm_pool")
    case = next(case for case in pools if case.settings["axis"] == axis)
    x, parameters, g = case.arguments(2)
    pixel = x[0, :, :1, :1] if axis == 1 else x[0, :1, :1]
    x[0] = pixel * (1 + np.random.default_rng(0).integers(0, 4, x[0].shape) * 2.0**-23)
    monkeypatch.setattr(command, "_DTYPES", ("float32",))
    monkeypatch.setattr(command._Case, "arguments", lambda self, batch: (x, parameters, g))
    assert list(command._mismatches(case, "native")) == []
    assert case.clear_winners(x)[1].mean() > 0.95  # an ordinary image is still checked
