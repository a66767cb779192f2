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
def needs_native():
    """An install without a compiler has no `native`. In CI that is a failure."""
    choice = lrnjax.choose_implementation(jax.ShapeDtypeStruct((8,), "float32"), platform="cpu")
    if choice.name != "native":
        (pytest.fail if os.environ.get("CI") else pytest.skip)(choice.reason)


@pytest.fixture(params=["conv", "xla", "native", "pallas"])
def implementation(request):
    """Each implementation that runs on the default device."""
    name = request.param
    if name == "native":
        if jax.default_backend() != "cpu":
            pytest.skip("native runs on a CPU")
        request.getfixturevalue("needs_native")
    if name == "pallas":
        gpu = getattr(jax.devices()[0], "compute_capability", "0")
        if not str(gpu).startswith(("9.", "10.", "12.")) or jax.__version_info__ < (0, 11, 2):
            pytest.skip("pallas needs a Hopper or Blackwell GPU, and jax 0.11.2")
    return name
