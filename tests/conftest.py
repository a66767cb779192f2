import os

import jax
import pytest

import lrnjax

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
    if name == "native" and jax.default_backend() == "cpu":
        request.getfixturevalue("needs_native")
    try:
        x = jax.ShapeDtypeStruct((8, 128), "float32")
        jax.jit(lambda x: lrnjax.local_response_norm(x, implementation=name)).lower(x)
    except ValueError as error:
        if f"implementation={name!r} cannot run" not in str(error):
            raise
        pytest.skip(str(error))
    return name
