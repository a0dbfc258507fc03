import pytest

from support.recorded_suite import Suite


@pytest.fixture
def suite(machine):
    return Suite(machine.simulate("4xh100", slots=2))
