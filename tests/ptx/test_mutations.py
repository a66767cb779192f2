"""The emulation can fail: each test breaks a kernel in one place, and must see that fault."""

import dataclasses
import functools
import re

import jax
import pytest

import lrnjax
from benchmarks.counts.absent_gpu import compile_for
from tests import oracle
from tests.ptx.checks import STRONG
from tests.ptx.emulator.faults import Fault, NotModelled
from tests.ptx.execution import run_whole
from tests.ptx.programs import only_kernel

# The function, its oracle, a shape with a ragged last thread block, and the other arguments.
CALLS = {
    "lrn": (lrnjax.local_response_norm, oracle.lrn, (69, 96), STRONG),
    "l2": (lrnjax.l2_normalize, oracle.l2, (2, 96, 69), {"axis": 1}),
    "pool": (lrnjax.local_response_norm_pool, oracle.lrn_pool, (1, 19, 7, 24), STRONG),
}


@functools.cache
def compiled(name):
    function, _, shape, kwargs = CALLS[name]
    f = functools.partial(function, implementation="pallas", **kwargs)
    return only_kernel(compile_for("A100", f, jax.ShapeDtypeStruct(shape, "float32")))


def check(name, mutate=str):
    _, reference, shape, kwargs = CALLS[name]
    kernel, x = compiled(name), oracle.random(shape)
    (y,) = run_whole(dataclasses.replace(kernel, ptx=mutate(kernel.ptx)), [x])
    expected = reference(x, **kwargs)
    oracle.assert_close(y.reshape(expected.shape), expected)


def replace(pattern, new, *, occurrence=0):
    """A mutation of one match. `new` is a template, or a function of the match."""

    def mutate(ptx):
        match = list(re.finditer(pattern, ptx))[occurrence]
        text = new(match) if callable(new) else match.expand(new)
        return ptx[: match.start()] + text + ptx[match.end() :]

    return mutate


def drop(opcode, *, occurrence=0):
    return replace(rf"(@%p\d+ )?{opcode}.*?;", "", occurrence=occurrence)


def add(amount, before_number):
    return replace(rf"({before_number})(\d+)", lambda match: f"{match[1]}{int(match[2]) + amount}")


LOAD, STORE = r"ld\.global\.v4\.b32 \{.*?\}, \[%rd\d+", r"st\.global\.v4\.b32 \[%rd\d+"
CLAMP = r"min\.[su]32\s+(%r\d+), (%r\d+), \d+"
BARRIER = r"bar\.sync\s+0"


def append(text, pattern):
    return replace(f"({pattern})", rf"\g<1>{text}")


# The kernel, the mutation, and what the emulator must say.
FAULTS = {
    "a vector load is misaligned": ("lrn", append("+4", LOAD), "misaligned access"),
    "a load is far off": ("lrn", append("+4096", LOAD), "out of the bounds"),
    "a store is a run late": ("lrn", append("+16", STORE), "stored twice"),
    "a load is not clamped": ("lrn", replace(CLAMP, r"mov.b32 \1, \2"), "out of the bounds"),
    "spare lanes store": ("lrn", replace(r"@%p\d+ (st\.global)", r"\1"), "stored twice"),
    "a store is left out": ("lrn", drop(r"st\.global"), "part of a result is never stored"),
    "a lane is left to vote alone": (
        "lrn",
        replace(r"vote\.sync\.all\.pred (%p\d+),.*;", r"setp.ne.u32 \1, %tid.x, 1;"),
        "a warp has diverged",
    ),
    "a register is not set": ("lrn", drop(r"rsqrt\.approx"), "change with the schedule"),
    "no barrier after a partial sum": ("l2", drop(BARRIER, occurrence=2), "another thread's store"),
    "a partial sum is not stored": ("l2", drop(r"st\.shared"), "that no thread wrote"),
    "a partial sum is far off": (
        "l2",
        append("+65536", r"st\.shared\.b32 \[%\w+"),
        "outside shared memory",
    ),
    "a band takes a step more": (
        "pool",
        add(1, r"setp\.ne\.b32\s+%p\d+, %r\d+, (?=5;)"),
        "stored twice",
    ),
    "a row past the image is stored": (
        "pool",
        replace(r"@%p\d+ (st\.global)", r"\1"),
        "out of the|twice",
    ),
}
# Mutations that only the comparison with the oracle can find.
WRONG_VALUES = {
    "a neighbour comes from the wrong side": ("lrn", replace(r"up(.*), 1, 0,", r"down\1, 1, 31,")),
    "a window reaches into the next pixel": (
        "lrn",
        replace(r"selp\.f32\s+(%r\d+), (%r\d+), 0f0+, %p\d+", r"mov.b32 \1, \2"),
    ),
    "a sum leaves out a warp": (
        "l2",
        replace(r"ld\.shared\.b32 \{(.*?)\}.*", r"mov.b32 \1, 0;", occurrence=-1),
    ),
    "the pool takes a minimum": ("pool", replace(r"max\.NaN", "min.NaN", occurrence=-1)),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_unbroken_kernel_passes(name):
    check(name)


@pytest.mark.parametrize(("name", "mutate", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_found(name, mutate, message):
    with pytest.raises(Fault, match=message):
        check(name, mutate)


@pytest.mark.parametrize(("name", "mutate"), WRONG_VALUES.values(), ids=WRONG_VALUES)
def test_wrong_values_are_found(name, mutate):
    with pytest.raises(AssertionError, match="elements are wrong"):
        check(name, mutate)


@pytest.mark.parametrize("opcode", ["tanh.approx", "rsqrt.approx.sat", "sqrt.rz"])
def test_an_unknown_instruction_raises(opcode):
    with pytest.raises(NotModelled, match=opcode):
        check("lrn", replace(r"rsqrt\.approx\.ftz", opcode))
