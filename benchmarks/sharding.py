"""Eight shards of NetworkX's own tests, beside pytest-shard and pytest-split."""

import json
import random
import statistics
import subprocess
import sys
import timeit
from xml.etree import ElementTree

from harness import ACCELSHARD, host, row

from accelshard.run.durations import FILE_NAME, split

SHARDS = 8
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:randomly", "networkx"]


def outcomes(path):
    return sorted(
        (case.get("classname"), case.get("name"), [child.tag for child in case])
        for case in ElementTree.parse(path).iter("testcase")
        if case.get("classname")  # a module skipped at import is reported by every shard
    )


def balance(machine):
    packages = ["networkx==3.4.2", "pytest-split==0.11.0"]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", machine.cwd]
    subprocess.run([*pip, *packages], check=True)
    machine.write("pytest.ini", "[pytest]")
    machine.run("exec", "--", *PYTEST, "--accelshard-store-durations", "--junitxml=whole.xml")
    sharded = machine.run("exec", f"--shards={SHARDS}", "--junit-xml=shards.xml", "--", *PYTEST)
    whole = outcomes(machine.cwd / "whole.xml")
    same = whole == outcomes(machine.cwd / "shards.xml") and sharded.returncode != 125
    row("Outcomes, sharded and not", f"{len(whole)} cases", "the same", same)

    durations = json.loads((machine.cwd / FILE_NAME).read_text())
    best = max(sum(durations.values()) / SHARDS, *durations.values())
    row("Recorded", f"{sum(durations.values()):.1f} s, longest {max(durations.values()):.1f} s")
    by_split = [*PYTEST, f"--durations-path={FILE_NAME}", f"--splits={SHARDS}"]
    for name, command in {
        "accelshard": lambda n: [ACCELSHARD, "exec", f"--shard={n}/{SHARDS}", "--", *PYTEST],
        "pytest-shard": lambda n: [*PYTEST, f"--shard-id={n}", f"--num-shards={SHARDS}"],
        "pytest-split": lambda n: [*by_split, f"--group={n + 1}"],
        "pytest-split, least_duration": lambda n: [
            *by_split,
            f"--group={n + 1}",
            "--splitting-algorithm=least_duration",
        ],
    }.items():
        listings = [machine.call(*command(n), "--collect-only").stdout for n in range(SHARDS)]
        groups = [[case for case in text.splitlines() if case in durations] for text in listings]
        assert sum(map(len, groups)) == len(durations), name
        ratio = max(sum(map(durations.get, group)) for group in groups) / best
        target = ("<= 1.05", ratio <= 1.05) if name == "accelshard" else ()
        row(f"Slowest shard, {name}", f"{ratio:.3f} x the best possible", *target)


def splitter(count):
    draw = random.Random(0)
    durations = {
        f"tests/test_{n % 500}.py::test_it[{n}]": draw.expovariate(1) for n in range(count)
    }
    cases = [case.encode().decode() for case in durations]  # not the same objects, as in real use
    return lambda: split(cases, durations, SHARDS)


def seconds_to_split():
    """10,000 cases and 100,000, in turns of equal work, so that drift touches both alike."""
    small, large = splitter(10_000), splitter(100_000)
    turns = [
        (timeit.timeit(small, number=10) / 10, timeit.timeit(large, number=1)) for _ in range(15)
    ]
    return map(statistics.median, zip(*turns, strict=True))


def main():
    small, large = seconds_to_split()
    row("Splitting 100,000 cases", f"{large:.3f} s", "< 1", large < 1)
    row("", f"{large / small:.1f} x what 10,000 take", "<= 15", large / small <= 15)
    with host(SHARDS) as machine:
        balance(machine)


if __name__ == "__main__":
    main()
