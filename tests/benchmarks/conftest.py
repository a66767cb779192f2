import jax
import pytest


@pytest.fixture(autouse=True)
def compile_quickly():
    """Each program runs once or twice on tiny arrays, so optimizing it would only cost time."""
    usual = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", usual)
