import dataclasses
from typing import NamedTuple

import jax
import pytest

from lrnjax._math import ranges
from lrnjax._ops.grn import xla as grn
from lrnjax._ops.l2 import xla as l2
from lrnjax._ops.lrn import xla as lrn
from lrnjax._ops.pool import xla as pool


class Form(NamedTuple):
    name: str
    implementation: str


def _as_for_a_gpu(function):
    def call(*args, target, **kwargs):
        if target.platform == "cpu":
            target = dataclasses.replace(target, platform="cuda")
        return function(*args, target=target, **kwargs)

    return call


@pytest.fixture(params=["xla", "native"])
def form(request, monkeypatch):
    """An implementation on the CPU, or "gpu": the code that `xla` emits for a GPU, run there."""
    if request.param == "native":
        request.getfixturevalue("needs_native")
    if request.param == "gpu":
        for module in (lrn, pool, l2, grn):
            for name in ("forward", "backward"):
                monkeypatch.setattr(module, name, _as_for_a_gpu(getattr(module, name)))
    with jax.default_device(jax.devices("cpu")[0]):
        yield Form(request.param, "xla" if request.param == "gpu" else request.param)


@pytest.fixture
def no_redo(monkeypatch):
    """For ordinary input, where redoing a call would only hide a NaN, and is slow to compile.

    A test that uses this must compile its own functions, since an eager call's program is shared.
    """
    monkeypatch.setattr(ranges, "redone_unless_finite", lambda results, redo, x: results)
