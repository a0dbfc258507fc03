"""A mixed suite under real Bazel, on 4 devices of 4 slots, beside XLA's two phases."""

import math
import random
import sys
import time
from pathlib import Path

from harness import ACCELSHARD, bazel, host, peer_script, row

DEVICES = SLOTS = 4
SEEDS = (0, 1, 2)


def suite(seed):
    """Each test's devices and seconds. A single-device test takes one slot."""
    draw = random.Random(seed)
    singles = [(1, min(12, draw.lognormvariate(math.log(3), 0.7))) for _ in range(96)]
    return singles + [(gpus, draw.uniform(1.5, 4.5)) for gpus in [2] * 12 + [4] * 2]


def timed(machine, *commands):
    started = time.perf_counter()
    for command in commands:
        result = machine.call(*command, "--nocache_test_results", "//...")
        if result.returncode:
            sys.exit(result.stdout + result.stderr)
    return time.perf_counter() - started


def show_losses(runs, total, bound):
    """Where the time above the bound went."""

    def end(run):
        return run["started"] + run["seconds"]

    batches = [[run for run in runs if len(run["devices"]) == n] for n in (4, 2, 1)]
    outside = total - sum(max(map(end, batch)) - batch[0]["started"] for batch in batches)
    tails = 0  # idle device time after each batch's last start
    for batch, seats in zip(batches, (1, 2, DEVICES * SLOTS), strict=True):
        last = batch[-1]["started"]
        busy = sum(max(0, end(run) - last) for run in batch) / seats
        tails += max(map(end, batch)) - last - busy
    between = total - bound - outside - tails
    row(
        "  lost",
        f"{outside:.1f} s around batches, {tails:.1f} in tails, {between:.1f} between tests",
    )


def measure(machine, workspace, peer, seed):
    tests = suite(seed)
    tags = {1: ["gpu"]} | {n: ["multi_gpu", f"requires-gpu-nvidia:{n}"] for n in (2, 4)}
    workspace.build_file(
        "\n".join(
            f'test("t{number}", args = ["{seconds:.2f}"], tags = {tags[gpus]})'
            for number, (gpus, seconds) in enumerate(tests)
        ),
        f"test -e {machine.folder}/warming || exec sleep $1",
    )
    (machine.folder / "warming").touch()
    timed(machine, [ACCELSHARD, "bazel", "test"])
    (machine.folder / "warming").unlink()
    started = time.time()
    ours = timed(machine, [ACCELSHARD, "bazel", "test"])
    runs = [run for run in machine.runs() if run["started"] > started]
    unsandboxed = [workspace.launcher, "test", "--spawn_strategy=local"]
    script = [
        f"--run_under=bash {peer}",
        f"--test_env=JAX_ACCELERATOR_COUNT={DEVICES}",
        f"--test_env=JAX_TESTS_PER_ACCELERATOR={SLOTS}",
        f"--test_env=JAX_LOCK_DIR={machine.folder}",
        f"--jobs={DEVICES * SLOTS}",
        f"--local_test_jobs={DEVICES * SLOTS}",
    ]
    phases = timed(
        machine,
        [*unsandboxed, *script, "--test_tag_filters=-multi_gpu"],
        [*unsandboxed, "--local_test_jobs=1", "--test_tag_filters=multi_gpu"],
    )
    bound = sum(seconds * (gpus if gpus > 1 else 1 / SLOTS) for gpus, seconds in tests) / DEVICES
    near, faster = ours / bound, phases / ours
    row(
        f"Suite {seed}: {ours:.1f} s",
        f"{near:.2f} x the bound, {bound:.1f} s",
        "<= 1.3",
        near <= 1.3,
    )
    row("", f"{faster:.2f} x faster than two phases, {phases:.1f} s", ">= 1.2", faster >= 1.2)
    show_losses(runs, ours, bound)


def main():
    peer = peer_script(__doc__)
    servers = bazel.Servers(bazel.VERSIONS[-1])
    try:
        with host(DEVICES) as machine:
            workspace = servers.workspace(machine)
            machine.write(
                "accelshard.toml", f"slots-per-device = {SLOTS}\njobs = {DEVICES * SLOTS}"
            )
            for seed in SEEDS:
                measure(machine, workspace, peer, seed)
            timeline = bazel.CACHE / "mixed_suite.html"
            Path(timeline).write_text(machine.ok("report", "--format=html"))
            print(f"The timeline is in {timeline}")
    finally:
        servers.shut_down()


if __name__ == "__main__":
    main()
