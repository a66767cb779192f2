import jax
import pytest


@pytest.fixture
def on_cpu(needs_native):
    with jax.default_device(jax.devices("cpu")[0]):
        yield
