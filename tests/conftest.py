import gc
import os

import jax
import pytest

import lrnjax

gc.set_threshold(100_000)  # tracing makes many objects, and the default keeps scanning them
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def quickly():
    """For programs that run once on tiny arrays, where optimizing would only cost time."""
    usual = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", usual)


@pytest.fixture
def needs_native():
    """An install without a compiler has no `native`. In CI that is a failure."""
    choice = lrnjax.choose_implementation(jax.ShapeDtypeStruct((8,), "float32"), platform="cpu")
    if choice.name != "native":
        (pytest.fail if os.environ.get("CI") else pytest.skip)(choice.reason)


def _runs_on_the_default_device(name):
    if name == "pallas":
        major = str(getattr(jax.devices()[0], "compute_capability", "")).partition(".")[0]
        return major.isdigit() and int(major) >= 8 and jax.__version_info__ >= (0, 11, 2)
    return name != "native" or jax.default_backend() == "cpu"


@pytest.fixture
def on_the_default_device():
    """Marks a test that runs its `implementation`, unlike one that only lowers or names it."""


@pytest.fixture(params=["conv", "xla", "native", "pallas"])
def implementation(request, on_the_default_device):
    """Each implementation that runs on the default device."""
    if request.param == "native":
        request.getfixturevalue("needs_native")
    return request.param


def pytest_collection_modifyitems(items):
    """Leaves out the kernels for other kinds of machine."""
    items[:] = [
        item
        for item in items
        if "on_the_default_device" not in getattr(item, "fixturenames", ())
        or _runs_on_the_default_device(item.callspec.params["implementation"])
    ]
