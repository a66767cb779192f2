import pytest

from tests.ptx.execution import Emulated


@pytest.fixture
def run():
    return Emulated("A100")
