"""`accelshard pytest` beside hand-written phases, a lower bound, and plain xdist.

python benchmarks/pytest_suite.py [slow-start] [mixed] [one-need] [many-needs]
"""

import random
import statistics
import sys
import time
from typing import NamedTuple

from harness import ACCELSHARD, host, row

DEVICES = SLOTS = 4
SEEDS = (0, 1, 2)
TURNS = 5
MOST_OVER_BOUND = 1.2
MOST_OVER_PHASES = {"first run": 0.85, "later run": 0.7}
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


def clear(machine):
    for old in machine.cwd.glob("*.py"):
        old.unlink()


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
    clear(machine)
    draw, bound = random.Random(seed), 0
    for kind in KINDS:
        seconds = [round(draw.uniform(kind.shortest, 6), 2) for _ in range(kind.cases)]
        write_cases(machine, kind.name, seconds, kind.marker)
        bound += sum(seconds) * kind.devices / DEVICES
    cases = sum(kind.cases for kind in KINDS)
    command = [ACCELSHARD, "pytest", "-n", DEVICES * SLOTS]
    limit = MOST_OVER_BOUND
    for run in ("first run", "later run"):
        seconds = timed(machine, cases, *command, ACCELSHARD_ESTIMATES=f"mixed-{seed}.json")
        result = f"{seconds:.1f} s, {seconds / bound:.2f} x the bound of {bound:.1f} s"
        row(f"mixed, seed {seed}, {run}", result, f"<= {limit}", seconds <= limit * bound)
    seconds = sum(phase(machine, kind) for kind in KINDS)
    row("  the same in four phases", f"{seconds:.1f} s, {seconds / bound:.2f} x the bound")


def one_need(machine, title, workers, files, seconds, marker=""):
    """`seconds` are those of one file's cases."""
    clear(machine)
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


def slow_start(machine):
    """Each process takes 3 s to import a framework, and 0.5 s to collect each of 28 files."""
    clear(machine)
    machine.write("conftest.py", "import time\ntime.sleep(3)")
    large = ["gpus=4, exclusive=True", *["gpus=2, exclusive=True"] * 2, "memory='40GiB'"]
    for number, marker in enumerate([""] * 24 + large):
        write_cases(machine, number, [3] * 3 if marker else [2] * 4, marker)
        with (machine.cwd / f"test_{number}.py").open("a") as file:
            file.write("time.sleep(0.5)\n")
    phases = timed(machine, 96, "pytest", "-n", 8, "-m", "not accelerator")
    phases += timed(machine, 12, "pytest", "-m", "accelerator")
    row("slow start, two phases", f"{phases:.1f} s")
    for run, limit in MOST_OVER_PHASES.items():
        seconds = timed(machine, 108, ACCELSHARD, "pytest", "-n", 8, ACCELSHARD_ESTIMATES="s.json")
        result = f"{seconds:.1f} s, {seconds / phases:.2f} x the phases"
        row(f"  {run}", result, f"<= {limit}", seconds <= limit * phases)


def many_needs(machine):
    clear(machine)
    write_cases(machine, "many", [0] * 5000)
    settings, seconds = (machine.cwd / "accelshard.toml").read_text(), []
    for count in (0, 1000):
        needs = "".join(f'\n[[need]]\nmarkers = ["m{n}"]\ngpus = 1' for n in range(count))
        machine.write("accelshard.toml", settings + needs)
        command = [ACCELSHARD, "pytest", "-n", 1, "test_many.py"]
        seconds.append(timed(machine, 5000, *command, ACCELSHARD_ESTIMATES=f"many-{count}.json"))
    machine.write("accelshard.toml", settings)
    ratio = seconds[1] / seconds[0]
    result = f"{ratio:.2f} x {seconds[0]:.1f} s with none"
    row("5,000 empty cases, 1,000 needs by marker", result, "<= 1.5", ratio <= 1.5)


def main():
    parts = sys.argv[1:] or ["slow-start", "mixed", "one-need", "many-needs"]
    with host(DEVICES) as machine:
        machine.write("pytest.ini", "[pytest]\nmarkers = accelerator")
        machine.env |= ONLY_XDIST
        if "slow-start" in parts:
            slow_start(machine)
        machine.write("accelshard.toml", f"slots-per-device = {SLOTS}")
        for seed in SEEDS if "mixed" in parts else ():
            mixed(machine, seed)
        if "one-need" in parts:
            draw = random.Random(0)
            sleeps = [round(draw.uniform(0.2, 1.8), 2) for _ in range(10)]
            one_need(machine, "80 cases of 1 s", 8, 8, sleeps)
            one_need(machine, "the same, all marked gpus=2", 8, 8, sleeps, "gpus=2")
            one_need(machine, "10,000 empty cases", 2, 100, [0] * 100)
            one_need(machine, "10,000 empty cases", 8, 100, [0] * 100)
            one_need(machine, "10 empty cases", 2, 1, [0] * 10)
        if "many-needs" in parts:
            many_needs(machine)


if __name__ == "__main__":
    main()
