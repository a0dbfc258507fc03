"""A pytest suite on one Slurm node and on three, and what merging a very large one costs."""

import argparse
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from harness import ACCELSHARD, row

from accelshard.results.journal import Start
from accelshard.results.outcome import Allocation

from support import stand_ins
from support.kept import Results, ran
from support.slurm import Cluster

SHARDS = 64
# By marker, the number of cases and their median seconds.
KINDS = {"": (360, 2), "exclusive=True": (36, 2), "gpus=2, exclusive=True": (18, 2)}


def write_suite(folder):
    draw = random.Random(0)
    cases = [
        (marker, round(median * draw.lognormvariate(0, 0.6), 2))
        for marker, (count, median) in KINDS.items()
        for _ in range(count)
    ]
    draw.shuffle(cases)
    for file in range(23):
        lines = ["import time, pytest"]
        for number, (marker, seconds) in enumerate(cases[file::23]):
            lines += [f"@pytest.mark.accelerator({marker})"] * bool(marker)
            lines.append(f"def test_{number}(): time.sleep({seconds})")
        (folder / f"test_{file}.py").write_text("\n".join(lines))
    return len(cases)


def time_array(cluster, project, hosts, name, count):
    """From submitting the array until `merge` has given its verdict."""
    run = f"accelshard pytest -n 4 --shard $SLURM_ARRAY_TASK_ID/{hosts} --results {name}"
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "ACCELSHARD_ESTIMATES": "/dev/null"}
    began = time.monotonic()
    options = [f"--array=0-{hosts - 1}", "--gpus=2", "--wrap", run]
    job = cluster.submit(*options, cwd=project, **variables)
    while cluster.call("squeue", "--noheader").stdout:
        time.sleep(0.25)
    assert cluster.wait(job) == [0] * hosts
    merge = ["accelshard", "merge", "--require-all", name, f"--durations={name}.json"]
    result = cluster.call(*merge, cwd=project)
    assert (result.returncode, f"{count} passed" in result.stderr) == (0, True), result.stderr
    return time.monotonic() - began


def time_hosts(folder):
    (project := folder / "project").mkdir()
    count = write_suite(project)
    with Cluster(folder, stand_ins.compile_libraries(folder), gpus=(2, 2, 2)) as cluster:
        first = time_array(cluster, project, 3, "first", count)
        (project / "first.json").rename(project / ".accelshard-durations.json")
        three, one = (time_array(cluster, project, n, f"on-{n}", count) for n in (3, 1))
    row("one host", f"{one:.1f} s")
    row("three hosts", f"{three:.1f} s: {one / three:.2f} x as fast", ">= 2.7", one / three >= 2.7)
    row("three hosts, with no durations file", f"{first:.1f} s: {one / first:.2f} x as fast")


def write_journals(folder, count):
    """One case in a hundred fails, with a traceback of 2 KB."""
    names = [f"tests/ops/test_{n // 200}.py::TestOps::test_it[float32-{n}]" for n in range(count)]
    allocation = Allocation(devices=1, share=1 << 42, asked=1 << 42, device_bytes=80 << 30).encode()
    for index in range(SHARDS):
        entries = []
        for number, name in enumerate(names[index::SHARDS]):
            failure = (
                {"result": "failed", "details": "a line of it\n" * 160}
                if number % 100 == 99
                else {}
            )
            fields = {"seconds": 1.5, "allocation": allocation, "fingerprint": "f" * 16}
            entries += [Start(test=name), ran(name, lease="gw0", **fields, **failure)]
        Results(folder).job(f"{index}/{SHARDS}", *entries, suite=names, host=f"host-{index}")


def time_merge(folder, count):
    """Gives the median seconds of five merges, and their most memory in MiB."""
    write_journals(results := folder / str(count), count)
    command = [ACCELSHARD, "merge", results, "--junit-xml=all.xml", f"--durations={count}.json"]
    seconds, peaks, streams = [], [], {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    for _ in range(5):
        began = time.monotonic()
        with subprocess.Popen(command, cwd=folder, text=True, **streams) as merge:
            lines = merge.stderr.read()
            peaks.append(os.wait4(merge.pid, 0)[2].ru_maxrss / 1024)
        seconds.append(time.monotonic() - began)
        assert f"{count} cases from {SHARDS} jobs" in lines, lines
    return statistics.median(seconds), max(peaks)


def time_merges(folder):
    (small, _), (large, peak) = (time_merge(folder, count) for count in (10_000, 100_000))
    row("merging 10,000 cases from 64 shards", f"{small:.2f} s")
    row("merging 100,000", f"{large:.2f} s", "< 30", large < 30)
    row("its memory", f"{peak:.0f} MiB", "< 1024", peak < 1024)
    row("against 10,000", f"{large / small:.1f} x", "<= 12", large / small <= 12)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["hosts", "merge"], help="`hosts` needs root and Slurm")
    part = time_hosts if parser.parse_args().part == "hosts" else time_merges
    with tempfile.TemporaryDirectory(prefix="accelshard-benchmark-", dir="/var/tmp") as folder:
        part(Path(folder))


if __name__ == "__main__":
    main()
