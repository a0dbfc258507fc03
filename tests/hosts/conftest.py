import pytest

from support.kept import Results
from support.recorded_suite import Suite


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path / "results")


@pytest.fixture
def suite(machine):
    return Suite(machine.simulate("2xh100", slots=2))
