"""Two suites of mixed needs under real Bazel, on 4 devices, over their lower bounds."""

import math
import random
import sys
import time
from typing import NamedTuple

from harness import ACCELSHARD, bazel, host, peer_script, row

DEVICES = SLOTS = 4
JOBS = 32
SEEDS = (0, 1, 2)


class Test(NamedTuple):
    gpus: int
    sixteenths: int  # of each device
    seconds: float


def mixed(draw):
    singles = [Test(1, 4, min(12, draw.lognormvariate(math.log(3), 0.7))) for _ in range(96)]
    return singles + [Test(gpus, 16, draw.uniform(1.5, 4.5)) for gpus in [2] * 12 + [4] * 2]


def sized(draw):
    sizes = (1, 1, 1, 2, 2, 3, 4, 5, 6, 8, 10, 12)
    singles = [
        Test(1, draw.choice(sizes), min(20, draw.lognormvariate(math.log(4), 0.8)))
        for _ in range(90)
    ]
    pairs = [Test(2, draw.choice((4, 8, 16)), draw.uniform(2, 8)) for _ in range(8)]
    return singles + pairs + [Test(4, 16, draw.uniform(2, 4)) for _ in range(2)]


LIMITS = {mixed: (1.3, 1.15), sized: (1.6, 1.25)}  # on a first run, and with learned durations


def declaration(suite, number, test, device_bytes):
    common = f'name = "t{number}", args = ["{test.seconds:.2f}"]'
    if suite is sized:
        memory = f"{device_bytes * test.sixteenths // 16 >> 20}MiB"
        share = "exclusive = True" if test.sixteenths == 16 else f'memory = "{memory}"'
        return f"gpu_test({common}, gpus = {test.gpus}, {share})"
    tags = ["multi_gpu", f"requires-gpu-nvidia:{test.gpus}"] if test.gpus > 1 else ["gpu"]
    return f"test({common}, tags = {tags})"


def timed(machine, *command, **variables):
    started = time.perf_counter()
    result = machine.call(*command, "--nocache_test_results", "//...", **variables)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return time.perf_counter() - started


def two_phases(machine, workspace, peer):
    """XLA's way: the script without the sandbox, and then the multi-GPU tests one at a time."""
    unsandboxed = [workspace.launcher, "test", "--spawn_strategy=local"]
    script = [
        f"--run_under=bash {peer}",
        f"--test_env=JAX_ACCELERATOR_COUNT={DEVICES}",
        f"--test_env=JAX_TESTS_PER_ACCELERATOR={SLOTS}",
        f"--test_env=JAX_LOCK_DIR={machine.folder}",
        f"--jobs={DEVICES * SLOTS}",
        f"--local_test_jobs={DEVICES * SLOTS}",
    ]
    singles = timed(machine, *unsandboxed, *script, "--test_tag_filters=-multi_gpu")
    return singles + timed(
        machine, *unsandboxed, "--local_test_jobs=1", "--test_tag_filters=multi_gpu"
    )


def configs(machine, workspace, seed):
    """The mixed suite under the generated configs: in two steps, and then under mixed_gpu."""
    workspace.build_file(
        "\n".join(
            f'gpu_test("t{number}", args = ["{test.seconds:.2f}"], gpus = {test.gpus}, '
            f"exclusive = {test.gpus > 1}, resource_tag = True)"
            for number, test in enumerate(mixed(random.Random(seed)))
        ),
        "exec sleep $1",
    )
    workspace.generate()
    timed(machine, workspace.launcher, "build")
    plain = [workspace.launcher, "test"]
    steps = sum(timed(machine, *plain, f"--config={n}") for n in ("single_gpu", "multi_gpu"))
    row("  single_gpu, then multi_gpu", f"{steps:.1f} s")
    for name, command in (("plain", plain), ("one command", [ACCELSHARD, "bazel", "test"])):
        seconds = timed(machine, *command, "--config=mixed_gpu")
        result = f"{seconds:.1f} s, {seconds / steps:.2f} x those two steps"
        row(f"  mixed_gpu, {name}", result, "<= 1", seconds <= steps)
    (workspace.path / "accelshard.bazelrc").unlink()


def measure(machine, workspace, suite, seed):
    """Gives the suite's bound."""
    tests = suite(random.Random(seed))
    device_bytes = machine.devices()[0]["memory_bytes"]
    workspace.build_file(
        "\n".join(declaration(suite, *each, device_bytes) for each in enumerate(tests)),
        "exec sleep $1",
    )
    command = [ACCELSHARD, "bazel", "test"]
    workspace.bazel("shutdown")  # a server that has run the tests keeps their order better
    timed(machine, workspace.launcher, "build")

    bound = sum(test.seconds * test.gpus * test.sixteenths / 16 for test in tests) / DEVICES
    estimates = str(machine.folder / f"{suite.__name__}-{seed}.json")
    for run, limit in zip(("first run", "learned"), LIMITS[suite], strict=True):
        seconds = timed(machine, *command, ACCELSHARD_ESTIMATES=estimates)
        result = f"{seconds:.1f} s, {seconds / bound:.2f} x the bound of {bound:.1f} s"
        row(
            f"{suite.__name__}, seed {seed}, {run}", result, f"<= {limit}", seconds <= limit * bound
        )
    return bound


def main():
    peer = peer_script(__doc__)
    servers = bazel.Servers(bazel.VERSIONS[-1])
    try:
        with host(DEVICES) as machine:
            workspace = servers.workspace(machine)
            machine.write("accelshard.toml", f"slots-per-device = {SLOTS}\njobs = {JOBS}")
            for seed in SEEDS:
                bound = measure(machine, workspace, mixed, seed)
                theirs = two_phases(machine, workspace, peer)
                row("  the same in two phases", f"{theirs:.1f} s, {theirs / bound:.2f} x the bound")
                configs(machine, workspace, seed)
                measure(machine, workspace, sized, seed)
            timeline = bazel.CACHE / "mixed_suite.html"
            timeline.write_text(machine.ok("report", "--format=html"))
            print(f"The timeline is in {timeline}")
    finally:
        servers.shut_down()


if __name__ == "__main__":
    main()
