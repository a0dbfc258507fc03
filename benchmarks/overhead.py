"""What the wrapper costs a test, beside a bare Python start and JAX's script."""

import fcntl
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
from harness import ACCELSHARD, eventually, host, peer_script, row

BARE = [sys.executable, "-c", "pass"]
WRAPPED = [ACCELSHARD, "/bin/true"]
ROUNDS = 100


def medians(machine, *commands):
    """Interleaved, so that drift in the machine's speed touches all alike."""
    times = [[] for _ in commands]
    for _ in range(ROUNDS):
        for command, samples in zip(commands, times, strict=True):
            started = time.perf_counter()
            subprocess.run(
                command, env=machine.env, cwd=machine.cwd, check=True, capture_output=True
            )
            samples.append(time.perf_counter() - started)
    return [statistics.median(samples) for samples in times]


def holding(machine):
    return machine.start("/bin/sh", "-c", "echo; exec cat")


def idle():
    with host(8) as machine:
        bare, ours, options = medians(machine, BARE, WRAPPED, [ACCELSHARD, "--gpus=1", "/bin/true"])
        row("Bare Python start", f"{bare * 1000:.1f} ms")
        row("Cost per test, idle", f"{ours / bare:.2f} x bare", "<= 2.5", ours / bare <= 2.5)
        row("  with an option", f"{options / bare:.2f} x bare")
        machine.write("accelshard.toml", "slots-per-device = 8")
        bare, ours = medians(machine, BARE, WRAPPED)
        row("  reading accelshard.toml", f"{ours / bare:.2f} x bare")


def busy(peer, gpus, speedup):
    with host(gpus) as machine, ExitStack() as locks:
        taken = 32 * gpus - 1
        for _ in range(taken):
            holding(machine).stdout.readline()
        # The script's own lock files, in the order in which it takes them.
        machine.env |= {
            "JAX_LOCK_DIR": str(machine.folder),
            "JAX_ACCELERATOR_COUNT": str(gpus),
            "JAX_TESTS_PER_ACCELERATOR": "32",
            "TEST_SRCDIR": "/",
            "TEST_WORKSPACE": "bin",
        }
        for slot in range(taken):
            name = f"jax_accelerator_lock_{slot % gpus}_{slot // gpus}"
            fcntl.flock(locks.enter_context((machine.folder / name).open("w")), fcntl.LOCK_EX)
        ours, script, unloaded = medians(
            machine,
            ["env", *WRAPPED],
            ["env", "bash", peer, "true"],
            ["env", f"ACCELSHARD_STATE_DIR={machine.folder}/idle", *WRAPPED],
        )
        title = f"Cost per test, {taken} of {taken + 1} slots busy"
        ratio = script / ours
        row(title, f"{ratio:.2f} x faster than the script", f">= {speedup}", ratio >= speedup)
        if gpus > 1:
            row("", f"{ours / unloaded:.2f} x idle", "<= 1.5", ours / unloaded <= 1.5)


def memory():
    def resident(process):
        process.stdout.readline()
        time.sleep(1)
        return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])

    with host(8) as machine:
        machine.ok("/bin/true")
        bare = resident(machine.spawn(sys.executable, "-uc", "print(); input()"))
        ratio = resident(holding(machine)) / bare
        row("Wrapper's memory while a test runs", f"{ratio:.2f} x bare", "<= 1.5", ratio <= 1.5)


def hand_over_gaps(kill):
    """From ending a test until the next one's first output."""
    with host(1) as machine:
        machine.env["ACCELSHARD_SLOTS_PER_DEVICE"] = "1"
        holder = holding(machine)
        holder.stdout.readline()
        gaps = []
        for _ in range(40):
            waiter = holding(machine)
            waiter.stderr.readline()
            time.sleep(0.1)
            started = time.perf_counter()
            os.killpg(holder.pid, signal.SIGKILL) if kill else holder.stdin.close()
            waiter.stdout.readline()
            gaps.append(time.perf_counter() - started)
            holder = waiter
        return gaps


def hand_over(kill):
    gaps = hand_over_gaps(kill)
    with host(1) as machine:
        [bare] = medians(machine, BARE)
    if kill:
        row("  after a SIGKILL", f"{max(gaps):.3f} s at worst", "< 0.5", max(gaps) < 0.5)
    else:
        ratio = statistics.median(gaps) / bare
        row("One test's exit to the next one's start", f"{ratio:.2f} x bare", "< 0.5", ratio < 0.5)


def queue(length, watch=0):
    """Gives the share of a core that the waiters use, and how long they take to drain."""

    def cpu_seconds():
        stats = [Path(f"/proc/{waiter.pid}/schedstat").read_text() for waiter in waiters]
        return sum(int(text.split()[0]) for text in stats) / 1e9

    with host(1) as machine:
        machine.env["ACCELSHARD_SLOTS_PER_DEVICE"] = "1"
        holder = holding(machine)
        holder.stdout.readline()
        waiters = []
        for _ in range(length):
            waiters.append(machine.spawn(*WRAPPED))
            waiters[-1].stderr.readline()
        eventually(lambda: psutil.Process(waiters[-1].pid).status() == psutil.STATUS_SLEEPING)
        before = cpu_seconds()
        time.sleep(watch)
        load = (cpu_seconds() - before) / (watch or 1)
        started = time.perf_counter()
        holder.stdin.close()
        assert {waiter.wait() for waiter in waiters} == {0}
        return load, time.perf_counter() - started


def main():
    peer = peer_script(__doc__)
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (4096, 4096))
    idle()
    busy(peer, 1, 2.5)
    busy(peer, 8, 7)
    hand_over(kill=False)
    hand_over(kill=True)
    (load, long), (_, short) = queue(500, watch=30), queue(50)
    row("500 waiters", f"{load:.1%} of a core", "< 5%", load < 0.05)
    row("  draining them", f"{long / short:.1f} x what 50 take", "<= 15", long / short <= 15)
    memory()


if __name__ == "__main__":
    main()
