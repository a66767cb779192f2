import jax
import pytest


@pytest.fixture(autouse=True)
def compile_quickly():
    """These programs run on tiny arrays, so optimizing them would only cost time."""
    usual = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", usual)
