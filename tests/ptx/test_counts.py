"""Bounds on the counts of compiled programs, forward and backward, and the counting itself."""

import functools

import pytest

from benchmarks import cases
from benchmarks.counts import costs, machine_code, traffic
from benchmarks.counts.cases import BATCH, WITH_KERNELS, WITHOUT_KERNELS
from benchmarks.counts.gpus import GPUS
from benchmarks.layers import LAYERS, PoolLayer

CASES = {name: layers[0] for name, layers in WITH_KERNELS.items()} | WITHOUT_KERNELS


@functools.cache
def by_default(name):
    return costs.count(CASES[name], "lrnjax", "A100")


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("LRN", 7, 7.01),
        ("LRN, channels first", 7, 7.01),
        ("LRN-pool", 3.5, 4),
        ("Pooling first", 2.5, 4),
        ("L2", 5, 5.2),
        ("L2, channels first", 5, 5.2),
    ],
)
def test_the_kernels_are_bound_by_memory_and_can_fill_the_bus(name, least, most):
    counted = by_default(name)
    assert least <= counted.arrays <= most
    assert len(counted.kernels) == 2
    for kernel in counted.kernels:
        assert 0.05 < kernel.load < 1
        assert kernel.bytes_in_flight > 10 * 1024


@pytest.mark.parametrize("name", ["LRN", "LRN-pool", "L2"])
def test_the_counts_favour_the_kernels_over_xla(name):
    kernels, xla = by_default(name), costs.count(CASES[name], "xla", "A100")
    assert kernels.arrays <= xla.arrays + 0.01
    assert kernels.instructions < xla.instructions


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("LRN-pool", 3.5, 7.7),
        ("L2", 5, 7.3),
        ("GRN", 5, 6.2),
        ("LRN, learning its constants", 5, 9.2),
        ("`divisive_norm`, 5 weights", 5, 9.2),
        ("LRN, 3×3 within each channel", 5, 10),
    ],
)
def test_the_arrays_that_xla_moves(name, least, most):
    """A count below `least` has missed a step."""
    contender = "xla" if name in WITH_KERNELS else "lrnjax"
    assert least <= costs.arrays_moved(CASES[name], contender, "H100") <= most


def test_gdn_moves_as_little_as_the_formula_by_hand():
    ours, by_hand = (
        costs.arrays_moved(CASES["GDN"], c, "H100") for c in ("lrnjax", "hand-written")
    )
    assert 5 < ours < by_hand + 0.01  # its range checks read a few vectors


@pytest.mark.parametrize(
    ("channels", "dtype"), [(8, "float32"), (112, "float32"), (1000, "bfloat16")]
)
def test_the_fused_lrn_pool_pads_no_multiple_of_8_channels(channels, dtype):
    case = cases.lrn_pool(PoolLayer(LAYERS[0]._replace(channels=channels)), BATCH, True)
    assert 3.5 < costs.arrays_moved(case.but(dtype=dtype), "lrnjax", "A100") <= 4.2


def test_each_step_counts_its_operands_and_results():
    hlo = """HloModule m
ENTRY %main (x: f32[8,4]) -> (bf16[8], pred[8,4]) {
  %x = f32[8,4]{1,0} parameter(0)
  %view = f32[32]{0} bitcast(%x)
  %square = f32[32]{0} multiply(%view, %view)
  ROOT %both = (bf16[8]{0}, pred[8,4]{1,0}) fusion(%square, %x), kind=kLoop, calls=%inner
}"""
    assert traffic.steps(hlo) == [("square", "multiply", 256), ("both", "fusion", 256 + 16 + 32)]


def test_a_loop_counts_for_each_trip_and_the_float64_branch_not_at_all():
    lines = [
        ([], False, "S2R", "R0, SR_TID.X"),
        ([".L_0"], False, "LDG.E.128", "R4, [R2.64]"),
        ([], False, "LDG.E.U16", "R8, [R2.64]"),
        ([], False, "MUFU.RSQ", "R9, R6"),
        ([], False, "LDG.E", "R10, [R2.64]"),
        ([], True, "BRA", "`(.L_1)"),
        ([], False, "DMUL", "R4, R4, R4"),
        ([".L_1"], True, "BRA", "`(.L_0)"),
        ([], False, "EXIT", ""),
        ([], False, "NOP", ""),
    ]
    path = machine_code.executed([machine_code.Instruction(*line) for line in lines], trips=3)
    assert [times for _, times in path] == [1, 3, 3, 3, 3, 3, 3, 1]
    cycles = machine_code.cycles(path, GPUS["A100"])
    assert cycles == {
        "issue": 20 / 128,
        "float": 0,
        "integer": 0,
        "special": 3 / 16,
        "memory": 9 / 32,
    }
    assert machine_code.bytes_in_flight(path) == 18
