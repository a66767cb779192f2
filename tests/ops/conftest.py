import dataclasses
from typing import NamedTuple

import jax
import pytest

from lrnjax._core import redo, steps


class Form(NamedTuple):
    name: str
    implementation: str


def _as_for_a_gpu(run):
    def on_a_gpu(call, backend, target, *operands):
        if target.platform == "cpu":
            target = dataclasses.replace(target, platform="cuda")
        return run(call, backend, target, *operands)

    return on_a_gpu


@pytest.fixture(params=["xla", "native"])
def form(request, monkeypatch):
    """An implementation on the CPU, or "gpu": the code that `xla` emits for a GPU, run there."""
    if request.param == "native":
        request.getfixturevalue("needs_native")
    if request.param == "gpu":
        monkeypatch.setattr(steps, "run", _as_for_a_gpu(steps.run))
    with jax.default_device(jax.devices("cpu")[0]):
        yield Form(request.param, "xla" if request.param == "gpu" else request.param)


@pytest.fixture
def no_redo(monkeypatch):
    """For ordinary input, where redoing a call would only hide a NaN, and is slow to compile.

    A test that uses this must compile its own functions, since an eager call's program is shared.
    """
    monkeypatch.setattr(redo, "redo_if", lambda redo, failed, results, *operands: results)
