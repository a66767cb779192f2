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


@pytest.fixture(params=["conv", "xla", "native", "pallas"])
def implementation(request):
    """Each implementation that runs on the default device. In CI, `native` must."""
    name = request.param
    try:
        x = jax.ShapeDtypeStruct((8, 128), "float32")
        jax.jit(lambda x: lrnjax.local_response_norm(x, implementation=name)).lower(x)
    except ValueError as error:
        if name == "native" and os.environ.get("CI") and jax.default_backend() == "cpu":
            raise
        pytest.skip(str(error))
    return name
