import pytest


@pytest.fixture(autouse=True)
def _few_plugins(machine):
    machine.load_plugins()
