"""The wrapper's costs beside those of the latest release, installed and run alike."""

import statistics
import subprocess
import tempfile
from pathlib import Path

import psutil
from harness import host, row
from overhead import hand_over_gaps, holding, medians, queue

from support import release, users

LIMIT = 1.1


def compare(measure, ours, released, unit, scale=1):
    ratio = ours / released
    result = f"{ratio:.2f} x ({ours * scale:.1f} against {released * scale:.1f} {unit})"
    row(measure, result, f"<= {LIMIT}", ratio <= LIMIT)


def in_turns(measure, wrappers, turns):
    """Each wrapper's results. They alternate, so that drift in the machine touches both alike."""
    results = [[measure(wrapper) for wrapper in wrappers] for _ in range(turns)]
    return list(zip(*results, strict=True))


def cost_per_test(wrappers, busy):
    with host(8) as machine:
        commands = []
        for number, wrapper in enumerate(wrappers):
            machine.env["ACCELSHARD_STATE_DIR"] = state = f"{machine.folder}/pool{number}"
            for _ in range(busy):
                holding(machine, wrapper).stdout.readline()
            commands.append(["env", f"ACCELSHARD_STATE_DIR={state}", *wrapper, "/bin/true"])
        compare(f"Cost per test, {busy} of 256 slots busy", *medians(machine, *commands), "ms", 1e3)


def main():
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (4096, 4096))
    with tempfile.TemporaryDirectory(prefix="accelshard-benchmark-") as name:
        wrappers = [users.install_for_all(Path(name, "new")), release.install(Path(name, "old"))]
        subprocess.run([wrappers[0][0], "-m", "compileall", "-q", name], check=True)
        cost_per_test(wrappers, 0)
        cost_per_test(wrappers, 255)
        gaps = in_turns(lambda wrapper: statistics.median(hand_over_gaps(wrapper)), wrappers, 5)
        compare("One test's exit to the next one's start", *map(statistics.median, gaps), "ms", 1e3)
        queues = in_turns(lambda wrapper: queue(wrapper, 500, watch=16), wrappers, 9)
        loads = [statistics.median(load for load, _ in turns) for turns in queues]
        drains = [statistics.median(drain for _, drain in turns) for turns in queues]
        compare("500 waiters", *loads, "% of a core", 100)
        compare("  draining them", *drains, "s")


if __name__ == "__main__":
    main()
