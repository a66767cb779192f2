"""Bounds on the bytes that a program compiled for an H100 moves, forward and backward."""

import pytest

from benchmarks import traffic
from benchmarks.cases import BOTH


@pytest.mark.parametrize(
    ("name", "contender", "least", "most"),
    [
        ("LRN", "pallas", 7, 7.01),
        ("Fused LRN-pool", "pallas", 3.5, 4),
        ("Fused LRN-pool", "xla", 3.5, 7.7),
        ("Fused LRN-pool, pooling first", "pallas", 2.5, 4),
        ("L2", "pallas", 5, 5.2),
        ("L2, channels first", "pallas", 5, 5.2),
        ("L2", "xla", 5, 7.3),
        ("GRN", "lrnjax", 5, 6.2),
        ("GDN", "lrnjax", 5, 19.8),
        ("LRN, learning its constants", "lrnjax", 5, 9.2),
        ("`divisive_norm`, 5 weights", "lrnjax", 5, 9.2),
        ("LRN, 3×3 within each channel", "lrnjax", 5, 10),
    ],
)
def test_arrays_moved(name, contender, least, most):
    """A count below `least` has missed a step."""
    assert least <= traffic.arrays_moved(traffic.CASES[name], contender, BOTH) <= most


def test_each_step_counts_its_operands_and_results():
    hlo = """HloModule m
ENTRY %main (x: f32[8,4]) -> (bf16[8], pred[8,4]) {
  %x = f32[8,4]{1,0} parameter(0)
  %view = f32[32]{0} bitcast(%x)
  %square = f32[32]{0} multiply(%view, %view)
  ROOT %both = (bf16[8]{0}, pred[8,4]{1,0}) fusion(%square, %x), kind=kLoop, calls=%inner
}"""
    assert traffic.steps(hlo) == [("square", 128 + 128), ("both", 128 + 128 + 16 + 32)]
