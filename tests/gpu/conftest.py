import jax
import pytest

from lrnjax._core.jax_compat import device_target


@pytest.fixture
def needs_gpu():
    """By what the device is, never by what a kernel refuses."""
    capability = device_target(jax.devices()[0]).compute_capability or (0, 0)
    if capability < (9, 0) or jax.__version_info__ < (0, 11, 2):
        pytest.skip("needs a Hopper or Blackwell GPU, and jax 0.11.2")
