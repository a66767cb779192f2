"""Which implementation runs a call."""

from __future__ import annotations

from typing import NamedTuple

import jax

from lrnjax import _checks
from lrnjax._implementations import IMPLEMENTATIONS, KERNELS
from lrnjax._operations import Operation, Target


class Choice(NamedTuple):
    """An implementation's name, and why it was picked."""

    name: str
    reason: str


def check_implementation(name: object) -> str | None:
    return _checks.one_of("implementation", name, (None, *IMPLEMENTATIONS))


def choose(op: Operation, x: jax.ShapeDtypeStruct, target: Target, name: str | None) -> Choice:
    """The implementation called `name`, or for None the fastest that applies."""
    if name is not None:
        if objection := _objection(name, op, x, target, named=True):
            raise ValueError(
                f"implementation={name!r} cannot run this call: {objection}. "
                "Pass implementation=None to take the fastest one that can."
            )
        return Choice(name, "it was asked for")
    objections = []
    for kernel in KERNELS:
        if not (objection := _objection(kernel, op, x, target, named=False)):
            return Choice(kernel, f"it is the fused kernel for {target.platform}")
        objections.append(f"not {kernel}, as {objection}")
    return Choice("xla", "; ".join(objections))


def _objection(
    name: str, op: Operation, x: jax.ShapeDtypeStruct, target: Target, *, named: bool
) -> str | None:
    if objection := IMPLEMENTATIONS[name].objection(op, x, target, named=named):
        return objection
    if name in KERNELS and target.partitioned:
        return (
            "XLA cannot split a kernel among devices: it needs shard_map, pmap or an explicit "
            "mesh, with the normalized axes whole"
        )
    if name in KERNELS and target.exporting and not named:
        return "an exported program must load without lrnjax"
    return None
