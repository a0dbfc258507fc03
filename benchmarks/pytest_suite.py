"""`accelshard pytest`: a mixed suite over its lower bound, and one need beside plain xdist."""

import random
import statistics
import sys
import time
from typing import NamedTuple

from harness import ACCELSHARD, host, row

DEVICES = SLOTS = 4
SEEDS = (0, 1, 2)
TURNS = 5
LIMITS = {"first run": 1.6, "learned": 1.45}
# The project's own environment has a dozen plugins, which a worker would spend its start loading.
ONLY_XDIST = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p xdist"}


class Kind(NamedTuple):
    name: str
    cases: int
    shortest: float
    devices: float  # that a case takes up
    marker: str
    options: str  # of its phase


KINDS = (
    Kind("four", 2, 3, 4, "gpus=4, exclusive=True", "--gpus 4 --exclusive"),
    Kind("two", 8, 3, 2, "gpus=2, exclusive=True", "--gpus 2 --exclusive"),
    Kind("half", 8, 2, 1 / 2, "memory='50%'", "--memory 50%"),
    Kind("slot", 40, 2, 1 / SLOTS, "", ""),
)


def write_cases(machine, name, seconds, marker=""):
    decorator = f"@pytest.mark.accelerator({marker})" if marker else ""
    machine.write(
        f"test_{name}.py",
        f"""
        import time, pytest
        SECONDS = {seconds}
        {decorator}
        @pytest.mark.parametrize("n", range(len(SECONDS)))
        def test_sleep(n): time.sleep(SECONDS[n])
        """,
    )


def timed(machine, cases, *command, **variables):
    started = time.perf_counter()
    result = machine.call(*command, **variables)
    if result.returncode or f" {cases} passed" not in result.stdout:
        sys.exit(result.stdout + result.stderr)
    return time.perf_counter() - started


def phase(machine, kind):
    workers = int(DEVICES / kind.devices)
    command = ["pytest", "-n", workers if workers > 1 else 0, f"test_{kind.name}.py"]
    return timed(machine, kind.cases, ACCELSHARD, "exec", *kind.options.split(), "--", *command)


def mixed(machine, seed):
    draw, bound = random.Random(seed), 0
    for kind in KINDS:
        seconds = [round(draw.uniform(kind.shortest, 6), 2) for _ in range(kind.cases)]
        write_cases(machine, kind.name, seconds, kind.marker)
        bound += sum(seconds) * kind.devices / DEVICES
    cases = sum(kind.cases for kind in KINDS)
    command = [ACCELSHARD, "pytest", "-n", DEVICES * SLOTS]
    for run, limit in LIMITS.items():
        seconds = timed(machine, cases, *command, ACCELSHARD_ESTIMATES=f"mixed-{seed}.json")
        result = f"{seconds:.1f} s, {seconds / bound:.2f} x the bound of {bound:.1f} s"
        row(f"mixed, seed {seed}, {run}", result, f"<= {limit}", seconds <= limit * bound)
    seconds = sum(phase(machine, kind) for kind in KINDS)
    row("  the same in four phases", f"{seconds:.1f} s, {seconds / bound:.2f} x the bound")


def one_need(machine, title, workers, files, seconds, marker=""):
    """`seconds` are those of one file's cases."""
    for old in machine.cwd.glob("test_*.py"):
        old.unlink()
    for number in range(files):
        write_cases(machine, number, seconds, marker)
    cases, plain, ratios = files * len(seconds), [], []
    for turn in range(TURNS):
        plain.append(timed(machine, cases, "pytest", "-n", workers))
        estimates = f"{title}-{turn}.json"  # so that each is a first run
        command = [ACCELSHARD, "pytest", "-n", workers]
        ratios.append(timed(machine, cases, *command, ACCELSHARD_ESTIMATES=estimates) / plain[-1])
    ratio = statistics.median(ratios)
    result = f"{ratio:.2f} x plain xdist's {statistics.median(plain):.1f} s"
    row(f"{title}, -n {workers}", result, "<= 1.1", ratio <= 1.1)


def main():
    with host(DEVICES) as machine:
        machine.write("accelshard.toml", f"slots-per-device = {SLOTS}")
        machine.write("pytest.ini", "[pytest]\nmarkers = accelerator")
        machine.env |= ONLY_XDIST
        for seed in SEEDS:
            mixed(machine, seed)
        draw = random.Random(0)
        sleeps = [round(draw.uniform(0.2, 1.8), 2) for _ in range(10)]
        one_need(machine, "10,000 empty cases", 2, 100, [0] * 100)
        one_need(machine, "10,000 empty cases", 8, 100, [0] * 100)
        one_need(machine, "80 cases of 1 s", 8, 8, sleeps)
        one_need(machine, "the same, all marked gpus=2", 8, 8, sleeps, "gpus=2")
        one_need(machine, "10 empty cases", 2, 1, [0] * 10)


if __name__ == "__main__":
    main()
