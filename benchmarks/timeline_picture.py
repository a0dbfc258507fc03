"""Makes docs/timeline.png: the top of the report of a mixed pytest suite's second run.

The run is real. Its four GPUs are the tests' stand-ins, on which cases hold memory and sleep.
"""

import random
import sys
from pathlib import Path

from harness import host

from support.browser import CHROMIUM, chromium
from support.gpus import Gpus

PICTURE = Path(__file__).parents[1] / "docs/timeline.png"
GIB = 1024  # in MiB
CASES = (  # name, how many, marker, seconds, MiB
    ("allreduce", 1, "gpus=4, exclusive=True", (3, 4), (9 * GIB, 12 * GIB)),
    ("pipeline", 2, "gpus=2, exclusive=True", (4, 6), (9 * GIB, 13 * GIB)),
    ("autotune", 2, "exclusive=True", (5, 7), (2 * GIB, 3 * GIB)),
    ("attention", 6, "memory='8GiB'", (4, 7), (5 * GIB, 7 * GIB)),
    ("matmul", 22, "", (4, 7), (1 * GIB, 3 * GIB)),
    ("conv", 20, "", (4, 7), (1 * GIB, 3 * GIB)),
)


def write_suite(machine, gpus):
    draw = random.Random(0)
    for name, count, marker, seconds, mib in CASES:
        figures = [(draw.uniform(*seconds), draw.randint(*mib)) for _ in range(count)]
        machine.write(
            f"test_{name}.py",
            f"""
            import time, pytest, vram
            @pytest.mark.accelerator({marker})
            @pytest.mark.parametrize("seconds, mib", {figures}, ids=range({count}))
            def test_{name}(seconds, mib, accelerators):
                for device in accelerators: vram.allocate(mib, str(device.index))
                time.sleep(seconds)
                for device in accelerators: vram.allocate(-mib, str(device.index))
            """,
        )
    machine.write("accelshard.toml", "slots-per-device = 4\njobs = 16")
    machine.write("pytest.ini", f"[pytest]\npythonpath = {gpus.folder}")


def main():
    if not CHROMIUM:
        sys.exit("this needs Chromium")
    with host(4) as machine:
        gpus = Gpus(machine)
        gpus.install(*[{"name": "stand-in"}] * 4)
        write_suite(machine, gpus)
        machine.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # this project has a dozen
        for _ in range(2):
            print(machine.run("pytest", "-q").stderr)
        machine.ok("report", "--run", "last", "-o", "report.html")
        chromium(machine.cwd / "report.html", "--window-size=1140,1145", f"--screenshot={PICTURE}")


if __name__ == "__main__":
    main()
