import pytest

from tests.h100.execution import Emulated


@pytest.fixture
def run():
    return Emulated("H100")
