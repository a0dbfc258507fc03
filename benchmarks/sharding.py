"""The CPU time of real suites' shards, beside pytest-split's two algorithms."""

import argparse
import resource
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from harness import ACCELSHARD, host, row

PYTEST = ["pytest", "-q", "--junitxml=cases.xml"]
MARGIN = 1.03


class Suite(NamedTuple):
    packages: list[str]
    paths: list[str]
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


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(machine, command):
    """Gives the CPU seconds of the command and all that it started, and its cases' outcomes."""
    report = machine.cwd / "cases.xml"
    report.unlink(missing_ok=True)
    before = cpu_seconds_of_children()
    result = machine.call(*command, PYTHONHASHSEED="0")
    seconds = cpu_seconds_of_children() - before
    assert result.returncode in (0, 1), result.stdout + result.stderr
    return seconds, [
        (case.get("classname"), case.get("name"), [child.tag for child in case])
        for case in ElementTree.parse(report).iter("testcase")
        if case.get("classname")  # a module skipped at import is reported by every shard
    ]


def shard_commands(suite, index):
    pytest = [*PYTEST, *suite.paths]
    peer = [*pytest, f"--splits={suite.shards}", f"--group={index + 1}", "--splitting-algorithm"]
    return {
        "accelshard": [ACCELSHARD, "exec", f"--shard={index}/{suite.shards}", "--", *pytest],
        "pytest-split, duration_based_chunks": [*peer, "duration_based_chunks"],
        "pytest-split, least_duration": [*peer, "least_duration"],
    }


def compare(machine, suite, turns):
    whole = [ACCELSHARD, "exec", "--", *PYTEST, *suite.paths]
    run(machine, whole)  # which compiles the bytecode
    seconds, expected = run(machine, [*whole, "--accelshard-store-durations", "--store-durations"])
    row("Whole", f"{len(expected)} cases, {seconds:.1f} s")

    samples = defaultdict(lambda: [[] for _ in range(suite.shards)])
    differing = set()
    for _ in range(turns):
        outcomes = defaultdict(list)
        for index in range(suite.shards):
            for tool, command in shard_commands(suite, index).items():
                seconds, cases = run(machine, command)
                samples[tool][index].append(seconds)
                outcomes[tool] += cases
        differing |= {tool for tool in outcomes if sorted(outcomes[tool]) != sorted(expected)}
    verdict = f"differ under {', '.join(differing)}" if differing else "the same"
    row("Outcomes, sharded and whole", verdict, "the same", "accelshard" not in differing)

    medians = {tool: list(map(statistics.median, shards)) for tool, shards in samples.items()}
    for tool, shards in medians.items():
        row(tool, f"slowest {max(shards):.2f} s, total {sum(shards):.1f} s")
        row("", " ".join(f"{seconds:.1f}" for seconds in shards))
    ours = medians.pop("accelshard")
    for name, measure in (("Slowest shard", max), ("Total", sum)):
        ratio = measure(ours) / min(map(measure, medians.values()))
        row(name, f"{ratio:.3f} x pytest-split's better", f"<= {MARGIN}", ratio <= MARGIN)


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
