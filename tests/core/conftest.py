import jax
import pytest


@pytest.fixture
def quickly():
    """As `QUICKLY` does, for the programs that a test does not compile itself."""
    usual = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", usual)
