import contextlib
import importlib
import io
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

from tests.examples.runs import SHORT, write_stripes

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def example():
    """Imports an example's module."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield importlib.import_module


@pytest.fixture(scope="module")
def run_example(example):
    """Runs an example with a command line, in this process, and returns what it printed."""

    def run(name, *arguments):
        with (
            mock.patch.object(sys, "argv", [f"{name}.py", *map(str, arguments)]),
            contextlib.redirect_stdout(io.StringIO()) as output,
            jax.numpy_dtype_promotion("standard"),  # Optax's schedules mix integers and floats
        ):
            example(name).main()
        return output.getvalue()

    return run


@pytest.fixture(scope="module")
def single_device(run_example, tmp_path_factory):
    """In float64. In float32 the order of a sum soon flips a ReLU, and two runs drift apart."""
    out = write_stripes(tmp_path_factory.mktemp("single"))
    with jax.enable_x64():
        return out, run_example("train", *SHORT, "--data", out, "--out", out)
