"""How many tests a host can run at once."""

import os

from accelshard.devices import GIB, Device, sysfs
from accelshard.needs import WHOLE, divide_up
from accelshard.pool.placement import Ticket, grouped, place

HOST_MEMORY_PER_TEST = 6 * GIB  # JAX's CI allows this much
_LOOKAHEAD = 16  # waiting tests from which gaps are filled; more would wait for little gain
_MOST_WIDE = 48  # each waiting wrapper takes memory, and one of Bazel's threads


def most_at_once(ticket: Ticket, devices: list[Device]) -> int:
    """Count how many such tickets an idle host serves at once, whatever order they end in."""
    total = 0
    for group in grouped(ticket.candidates(devices), "vendor"):
        slots = sorted(WHOLE // ticket.acceptable[device.id] for device in group)
        # One more must wait only if all but `count - 1` devices are full. Filling them takes
        # all their slots, and at least as many tests as the largest of them has.
        full = slots[: len(slots) - ticket.count + 1]
        total += max(divide_up(sum(full), ticket.count), full[-1])
    return total


def workers_at_once(ticket: Ticket, devices: list[Device], cap: int) -> int:
    """Count the workers that fit. They start together, so more fit than tests that come and go."""
    loads: dict[str, int] = {}
    count = 0
    while count < cap and (chosen := place(ticket, devices, loads)):
        for device, share in ticket.shares_on(chosen).items():
            loads[device] = loads.get(device, 0) + share
        count += 1
    return count


def job_count(room: int | None, jobs: int, sysroot: str) -> int:
    """Give the lesser of the devices' `room` and either the user's `jobs` or the host's limit."""
    most = jobs or host_limit(sysroot)[0]
    return min(most, room or most)


def host_limit(sysroot: str) -> tuple[int, str]:
    """Give how many tests the host can run at once, and whether cores or memory set that."""
    by_memory = max(1, _memory_bytes(sysroot) // HOST_MEMORY_PER_TEST)
    return min((cores(sysroot), "cores"), (by_memory, "memory"))


def tests_in_view(
    tickets: list[Ticket | None], devices: list[Device], jobs: int, wide: int
) -> tuple[int, int]:
    """Give how many tests to start at once, so that no more than `jobs` run, and how many fit.

    A test with no ticket runs on the CPU, where nothing but this number holds it back. `wide`
    counts the tests that take whole devices, which may have to wait for long.
    """
    leasing = [ticket for ticket in tickets if ticket]
    most = 0
    for device in devices:
        if shares := [t.acceptable[device.id] for t in leasing if device.id in t.acceptable]:
            most += WHOLE // min(shares)
    if not leasing or len(leasing) < len(tickets):
        return jobs, most
    if all(ticket.asks_the_same_as(leasing[0]) for ticket in leasing):
        return min(jobs, most_at_once(leasing[0], devices)), most  # there are no gaps to fill
    return most + _LOOKAHEAD + min(wide, _MOST_WIDE) if most <= jobs else jobs, most


def cores(sysroot: str) -> int:
    # Not from psutil, which fails when /proc is that of another pid namespace.
    limits = [len(os.sched_getaffinity(0))]
    for group in _control_groups(sysroot, "cpu"):
        quota, _, period = sysfs.read(f"{group}/cpu.max").partition(" ")
        if not quota:
            quota = sysfs.read(f"{group}/cpu.cfs_quota_us")
            period = sysfs.read(f"{group}/cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal() and int(period):
            limits.append(max(1, divide_up(int(quota), int(period))))
    return min(limits)


def _memory_bytes(sysroot: str) -> int:
    limits = [
        sysfs.read_number(f"{group}/{file}")
        for group in _control_groups(sysroot, "memory")
        for file in ("memory.max", "memory.limit_in_bytes")
    ]
    return min([sysfs.host_memory_bytes(), *filter(None, limits)])


def _control_groups(sysroot: str, controller: str) -> list[str]:
    """List this process's cgroups and their ancestors, under either version of cgroups."""
    top = f"{sysroot}/sys/fs/cgroup"
    groups = [top, f"{top}/{controller}"]
    for line in sysfs.read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = path.strip("/").split("/")
            base = f"{top}/{controller}" if controllers else top
            groups += ["/".join([base, *parts[: depth + 1]]) for depth in range(len(parts))]
    return groups
