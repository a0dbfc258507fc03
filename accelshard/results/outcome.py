"""How a test ended. Journals, history, estimates and reports are all made from this record."""

from __future__ import annotations

from accelshard.base.record import Record
from accelshard.devices import Device
from accelshard.needs import WHOLE
from accelshard.pool.held import HeldLease

CPU = "cpu"  # the architecture of a test that takes no lease
# Results. Bazel has more words, such as failed_to_build, and any other than these three fails.
PASSED, SKIPPED, FLAKY = "passed", "skipped", "flaky"
FAILED, ERROR, TIMEOUT = "failed", "error", "timeout"
EXPECTED_FAILURE = "expected failure"  # the message of such a skip


def arch_of(devices: list[Device]) -> str:
    return devices[0].kind if devices else CPU


class Allocation(Record):
    """How much of the pool a test had."""

    devices: int = 0
    share: int = 0  # of each
    asked: int = 0  # the share before any estimate raised it
    device_bytes: int = 0  # 0: unknown
    is_sized: bool = False

    @property
    def asked_bytes(self) -> int:
        return self.device_bytes * self.asked // WHOLE

    @property
    def whole_devices(self) -> float:
        return self.devices * self.share / WHOLE


def allocation_of(lease: HeldLease | None) -> Allocation:
    if not lease or lease.is_guest:  # which takes no capacity
        return Allocation()
    smallest = lease.smallest_device
    return Allocation(
        devices=len(lease.devices),
        share=lease.own.entry.shares[smallest.id],
        asked=lease.need.share(smallest),
        device_bytes=smallest.memory_bytes,
        is_sized=lease.is_sized,
    )


class Outcome(Record):
    """One attempt at a pytest case, at one shard of a Bazel target, or at a command."""

    KIND = "outcome"

    test: str = ""
    shard: str = ""  # as 0/4; "" for a test that is not sharded
    result: str = PASSED
    is_final: bool = True  # if not, the test is unfinished until a later outcome concludes it
    is_retry: bool = False  # with whole devices, after it ran out of memory
    message: str = ""  # why it failed or was skipped
    details: str = ""
    is_case: bool = True  # if not, it is of a file that was being collected, or of a worker
    was_stopped: bool = False  # it failed only because a signal stopped the run
    fingerprint: str = ""  # tells a case from another of its name
    # For JUnit files.
    owner: str = ""  # its class, where its name does not tell
    properties: tuple[str, ...] = ()  # each as NAME=VALUE
    output: str = ""  # if pytest's junit_logging asks for it
    # Of a test that is a process.
    status: int = 0  # negative: the signal that killed it
    leaks: int = 0  # the processes that it left running
    # Times.
    seconds: float = 0.0  # from its lease to its end
    waited: float = 0.0
    ended: float = 0.0  # on the host's clock; 0 for an outcome that only repeats a result
    # Devices and memory.
    arch: str = CPU
    devices: tuple[str, ...] = ()  # their titles
    allocation: str = ""  # encoded
    lease: str = ""  # its name, if other cases ran under it too
    peak: int = 0  # the bytes that it was seen to use, on any one device
    cached: int = 0  # by earlier cases in its worker; it may have used these too
    is_measured: bool = False  # if not, its true peak may be any higher one
    size_note: str = ""  # these two are phrases that follow the test's name
    blame: str = ""
    shortage: str = ""  # what it said, if it ran out of device memory
    room: int = 0  # the bytes that were then not enough for it; 0: unknown

    @staticmethod
    def of_exit(status: int, leaks: int = 0) -> Outcome:
        return Outcome(result=FAILED if status else PASSED, status=status, leaks=leaks)

    @property
    def has_failed(self) -> bool:
        return self.result not in (PASSED, SKIPPED, FLAKY)

    @property
    def shard_count(self) -> int:
        return int(self.shard.partition("/")[2] or 1)


def placed(outcome: Outcome, lease: HeldLease | None) -> Outcome:
    devices = lease.devices if lease else []
    titles, allocation = tuple(device.title for device in devices), allocation_of(lease).encode()
    return outcome.replace(arch=arch_of(devices), devices=titles, allocation=allocation)
