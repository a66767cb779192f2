"""The emulation can fail: each test breaks a kernel in one place, and must see that fault."""

import dataclasses
import functools
import re

import jax
import pytest

import lrnjax
from tests import oracle
from tests.gpu.checks import STRONG
from tests.h100.absent_gpu import compile_for
from tests.h100.emulator.faults import Fault, NotModelled
from tests.h100.execution import run_whole
from tests.h100.programs import only_kernel

# The function, its oracle, a shape with a ragged last thread block, and the other arguments.
CALLS = {
    "lrn": (lrnjax.local_response_norm, oracle.lrn, (169, 96), STRONG),
    "l2": (lrnjax.l2_normalize, oracle.l2, (2, 96, 169), {"axis": 1}),
    "pool": (lrnjax.local_response_norm_pool, oracle.lrn_pool, (1, 19, 7, 96), STRONG),
}


@functools.cache
def compiled(name):
    function, _, shape, kwargs = CALLS[name]
    f = functools.partial(function, implementation="pallas", **kwargs)
    return only_kernel(compile_for("H100", f, jax.ShapeDtypeStruct(shape, "float32")))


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


BARRIER = r"bar\.sync %r\d+, 128"
CLAMP = r"min\.u32\s+(%r\d+), %r\d+, (\d+)"
WAIT_FOR_SENDS = r"cp\.async\.bulk\.wait_group"

# The kernel, the mutation, and what the emulator must say.
FAULTS = {
    "a vector load is misaligned": ("lrn", add(4, r"ld\.shared\.v4.*\+"), "misaligned access"),
    "a store is far off": ("lrn", add(2**16, r"st\.shared\.v4.*\+"), "outside shared memory"),
    "a store is a little off": ("lrn", add(16, r"st\.shared\.v4.*\+"), "that no thread wrote"),
    "a fetch is not clamped": ("lrn", replace(CLAMP, r"mov.b32 \1, \2"), "out of the bounds"),
    "a fetch is misaligned": ("lrn", add(4, r"min\.u32\s+%r\d+, %r\d+, "), "misaligned bulk"),
    "a halo is not masked": (
        "lrn",
        replace(r"selp\.f32\s+(%r\d+), 0f0+, (%r\d+), %p\d+", r"mov.b32 \1, \2"),
        "the results change with",  # the first pixel reads memory that nothing wrote
    ),
    "a send is left out": (
        "lrn",
        drop(r"cp\.async\.bulk\.global"),
        "part of a result is never stored",
    ),
    "no barrier after mbarrier.init": ("lrn", drop(r"bar\.sync\s+0"), "known to be initialized"),
    "no barrier before a send": ("lrn", drop(BARRIER), "no fence and barrier"),
    "no fence before a send": ("lrn", drop(r"fence\.proxy\.async"), "no fence and barrier"),
    "no wait for a fetch": (
        "lrn",
        replace(r"mbarrier\.try_wait\S+ (\w+),.*;", r"mov.pred \1, -1;"),
        "race with a bulk copy in",
    ),
    "a short fetch is not made up for": ("lrn", drop(r"mbarrier\.complete_tx"), "deadlock"),
    "no wait for a send": ("lrn", drop(WAIT_FOR_SENDS), "bulk copy in flight"),
    "no barrier after partial sums": ("l2", drop(BARRIER, occurrence=1), "another thread's store"),
    "no barrier before their reuse": ("l2", drop(BARRIER, occurrence=2), "another thread's load"),
    "a ragged tile is late": (
        "l2",
        add(1, r"min\.u32\s+%r\d+, %r\d+, "),
        "two thread blocks store|out of the bounds",
    ),
    "no wait for the last row's send": ("pool", drop(WAIT_FOR_SENDS), "race with a bulk copy out"),
    "no barrier after that wait": ("pool", drop(BARRIER), "race with a bulk copy out"),
    "no barrier before the next fetch": (
        "pool",
        drop(BARRIER, occurrence=1),
        "another thread's load",
    ),
    "a skipped row does not arrive": ("pool", drop(r"mbarrier\.arrive\.release"), "deadlock"),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_unbroken_kernel_passes(name):
    check(name)


@pytest.mark.parametrize(("name", "mutate", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_found(name, mutate, message):
    with pytest.raises(Fault, match=message):
        check(name, mutate)


def test_a_load_from_the_wrong_channels_gives_wrong_values():
    with pytest.raises(AssertionError, match="elements are wrong"):
        check("lrn", add(8, r"ld\.shared\.v2.*\+"))


@pytest.mark.parametrize("opcode", ["tanh.approx", "rsqrt.approx.sat", "sqrt.rz"])
def test_an_unknown_instruction_raises(opcode):
    with pytest.raises(NotModelled, match=opcode):
        check("lrn", replace(r"rsqrt\.approx\.ftz", opcode))
