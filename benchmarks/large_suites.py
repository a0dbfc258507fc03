"""What the split and the exclusions cost a very large pytest suite."""

import json
import random
import statistics
import time
import timeit

from harness import host, row

from accelshard.shards.split import Case, split

FILES, CASES_IN_A_FILE, EXCLUSIONS = 100, 100, 1000


def drawn(count, files):
    """Cases with one class in each file, and their durations."""
    draw = random.Random(0)
    cases = []
    for number in range(count):
        file = f"tests/test_{number % files}.py"
        cases.append(Case(f"{file}::Test::test_it[{number}]", file, f"{file}::Test"))
    return cases, {case.name: draw.expovariate(1) for case in cases}


def time_split(files, total):
    cases, durations = drawn(100_000, files)
    seconds = timeit.repeat(lambda: split(cases, durations, total), number=1, repeat=5)
    loads = [0] * total
    for case, index in split(cases, durations, total).items():
        loads[index] += durations[case]
    balance = max(loads) / statistics.mean(loads)
    result = f"{statistics.median(seconds):.2f} s; the slowest is {balance:.3f} x the mean"
    row(f"100,000 cases, {files} files, {total} shards", result)


def time_exclusions(machine):
    function = "def test_{}(): pass\n"
    for file in range(FILES):
        machine.write(f"test_{file}.py", "".join(map(function.format, range(CASES_IN_A_FILE))))
    spellings = {"node ids": "test_{}.py::test_{}", "globs": "test_{}.*st_{}"}
    configurations = {"none": ""}
    for kind, spelling in spellings.items():
        cases = [spelling.format(n % FILES, n // FILES) for n in range(EXCLUSIONS)]
        configurations[kind] = "".join(
            f"[[exclude]]\ncases = [{json.dumps(case)}]\nreason = 'broken'\n" for case in cases
        )
    seconds = {kind: [] for kind in configurations}
    for _ in range(9):
        for kind, text in configurations.items():
            machine.write("accelshard.toml", text)
            began = time.monotonic()
            output = machine.ok("exec", "--", "pytest", "-q", "-p", "no:randomly")
            seconds[kind].append(time.monotonic() - began)
            assert (f"{EXCLUSIONS} skipped" in output) == bool(text), output
    plain = statistics.median(seconds.pop("none"))
    row(f"{FILES * CASES_IN_A_FILE} cases", f"{plain:.2f} s")
    for kind, samples in seconds.items():
        added = statistics.median(samples) - plain
        row(f"{EXCLUSIONS} exclusions, as {kind}", f"{added:+.2f} s", "< 1", added < 1)


def main():
    time_split(files=500, total=8)
    time_split(files=1, total=50)
    with host(1) as machine:
        time_exclusions(machine)


if __name__ == "__main__":
    main()
