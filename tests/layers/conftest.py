import pytest


@pytest.fixture(autouse=True)
def compile_quickly(quickly):
    """For every test in a folder, or in a module, that imports it."""
