import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def compile_quickly():
    """For a module that imports it. Its programs are small, so optimizing would only cost time."""
    usual = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", usual)
