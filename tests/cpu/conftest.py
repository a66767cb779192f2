import jax
import pytest

from lrnjax import _cpu


@pytest.fixture
def on_cpu(needs_native):
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="module", params=["avx512", "avx2", "baseline"])
def isa(request):
    """Each instruction set that this machine has."""
    if request.param not in _cpu.instruction_sets():
        pytest.skip(f"this machine lacks {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LRNJAX_ISA", request.param)
        jax.clear_caches()  # it is read when a call is lowered
        yield request.param
    jax.clear_caches()
