import pytest

from support.gpus import Gpus
from support.recorded_suite import Suite


@pytest.fixture
def suite(machine):
    return Suite(machine.simulate("4xh100", slots=2))


@pytest.fixture
def driven(machine):
    """A suite on three GPUs behind the stand-in NVML. A case can `lose` one, and import vram."""
    gpus = Gpus(machine)
    uuids = gpus.install({}, {}, {})
    suite = Suite(machine)
    machine.write(
        "bus.py",
        f"""
        import os, sys
        sys.path.append({str(gpus.folder)!r})
        UUIDS, DESCRIPTION = {uuids}, {str(machine.driver / "nvml.txt")!r}

        def mine():
            names = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
            return [name if name in UUIDS else UUIDS[int(name)] for name in names]

        def lose():
            text = open(DESCRIPTION).read().replace(mine()[0], mine()[0] + " failing=15")
            open(DESCRIPTION + ".new", "w").write(text)
            os.rename(DESCRIPTION + ".new", DESCRIPTION)

        def is_lost():
            return any(uuid + " failing" in open(DESCRIPTION).read() for uuid in mine())
        """,
    )
    suite.conftest("import bus")
    return suite
