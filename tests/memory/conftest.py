import pytest

from support.gpus import Gpus
from support.recorded_suite import Suite


@pytest.fixture
def gpus(machine):
    return Gpus(machine)


@pytest.fixture
def suite(machine, gpus):
    suite = Suite(machine)
    suite.conftest(f"sys.path.append({str(gpus.folder)!r})")
    return suite
