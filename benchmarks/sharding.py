"""The CPU time of real suites' shards, beside pytest-split's two algorithms."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple
from xml.etree import ElementTree

from harness import ACCELSHARD, host, row

OURS, ALGORITHMS = "accelshard", ("duration_based_chunks", "least_duration")
MARGIN = 1.03


class Suite(NamedTuple):
    packages: list[str]
    arguments: list[str]
    shards: int


SUITES = {
    "networkx": Suite(["networkx==3.4.2"], ["networkx"], shards=8),
    "numpy": Suite(
        ["numpy==2.2.6", "cython==3.0.12", "hypothesis", "meson", "ninja"],
        [
            # These four compile an extension in a fixture.
            "numpy/_core/tests/test_array_interface.py",
            "numpy/_core/tests/test_cython.py",
            "numpy/_core/tests/test_limited_api.py",
            "numpy/_core/tests/test_mem_policy.py",
            "numpy/lib",
            "numpy/random",
            # These take gigabytes, and skip where they are not free.
            "-k=not (test_large_zip or test_large_archive or test_big_arrays)",
        ],
        shards=4,
    ),
}


def install(machine, suite, folder):
    """In an environment of its own, where the tests are run in place."""
    machine.use_package_index()
    packages = ["pytest==9.0.2", "pytest-split==0.11.0", *suite.packages]
    for step in (
        [sys.executable, "-m", "venv", folder],
        [folder / "bin/pip", "install", *packages],
    ):
        result = machine.call(*step)
        assert result.returncode == 0, result.stderr
    machine.env["PATH"] = f"{folder}/bin:{machine.env['PATH']}"
    [machine.cwd] = folder.glob("lib/*/site-packages")
    machine.write("pytest.ini", "[pytest]")


def start(machine, command, name):
    with open(machine.folder / f"{name}.log", "w") as log:
        return subprocess.Popen(
            [*command, f"--junitxml={machine.folder}/{name}.xml"],
            env=machine.env | {"PYTHONHASHSEED": "0"},
            cwd=machine.cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def finish(machine, process, name):
    """Gives the CPU seconds of the process and all that it started, and its cases' outcomes."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode in (0, 1), (machine.folder / f"{name}.log").read_text()
    report = machine.folder / f"{name}.xml"
    outcomes = [
        (case.get("classname"), case.get("name"), [child.tag for child in case])
        for case in ElementTree.parse(report).iter("testcase")
        if case.get("classname")  # a module skipped at import is reported by every shard
    ]
    report.unlink()
    return usage.ru_utime + usage.ru_stime, outcomes


def run_whole(machine, suite, *options):
    command = [ACCELSHARD, "exec", "--", "pytest", "-q", *suite.arguments, *options]
    return finish(machine, start(machine, command, "whole"), "whole")


def shard_command(tool, suite, index):
    pytest = ["pytest", "-q", *suite.arguments]
    if tool == OURS:
        return [ACCELSHARD, "exec", f"--shard={index}/{suite.shards}", "--", *pytest]
    group = [f"--splits={suite.shards}", f"--group={index + 1}"]
    return [*pytest, *group, f"--splitting-algorithm={tool}"]


def take_turn(machine, suite):
    """Gives each tool's seconds by shard. All run at once, so that a host's drift is shared."""
    recording = ("--accelshard-store-durations", "--store-durations")
    seconds, expected = run_whole(machine, suite, *recording)
    row("Whole", f"{len(expected)} cases, {seconds:.1f} s")
    processes = {
        (tool, index): start(machine, shard_command(tool, suite, index), f"{tool}-{index}")
        for index in range(suite.shards)
        for tool in (OURS, *ALGORITHMS)
    }
    by_tool, outcomes = defaultdict(list), defaultdict(list)
    for (tool, index), process in processes.items():
        seconds, cases = finish(machine, process, f"{tool}-{index}")
        by_tool[tool].append(seconds)
        outcomes[tool] += cases
    for tool, shards in by_tool.items():
        is_same = sorted(outcomes[tool]) == sorted(expected)
        row(f"  {tool}", " ".join(f"{seconds:.1f}" for seconds in shards), "same outcomes", is_same)
    return by_tool


def compare(machine, suite, count):
    run_whole(machine, suite, "--collect-only")  # which compiles the bytecode
    turns = [take_turn(machine, suite) for _ in range(count)]
    for name, measure in (("Slowest shard", max), ("Total", sum)):
        for tool in turns[0]:
            row(f"{name}, {tool}", f"{median(measure(turn[tool]) for turn in turns):.1f} s")
        ratio = max(
            median(measure(turn[OURS]) / measure(turn[algorithm]) for turn in turns)
            for algorithm in ALGORITHMS
        )
        row("", f"{ratio:.3f} x pytest-split's better", f"<= {MARGIN}", ratio <= MARGIN)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, help="only this one")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    for name in [options.suite] if options.suite else SUITES:
        print(f"{name} in {SUITES[name].shards} shards")
        with host(1) as machine, tempfile.TemporaryDirectory() as folder:
            install(machine, SUITES[name], Path(folder))
            compare(machine, SUITES[name], options.turns)


if __name__ == "__main__":
    main()
