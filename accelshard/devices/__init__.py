"""A host's accelerators. This is the Device record, and `inventory` finds them."""

from __future__ import annotations

from accelshard.base.errors import Error
from accelshard.base.record import Record

MIB = 1 << 20
GIB = 1 << 30
NO_INDEX = -1
# By their number of chips, the blocks of a mesh that one process can have. The shapes are those of
# JAX's tests, and were never tried with libtpu. JAX notes that two fours suit v6e but not v5e.
BLOCK_SHAPES = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
_ANY_MEMORY = 1 << 50


class DriverError(Error):
    """Discovery failed."""


class NoDriverError(DriverError):
    """A vendor's library is installed but no driver is, as in a CUDA image on a CPU host."""


class DrmPlace(Record):
    """How the kernel's statistics of a process name a device."""

    address: str = ""  # on the PCI bus
    node: str = ""
    regions: tuple[str, ...] = ()  # what drivers call its memory
    link: str = ""  # the devices on one link count each other's buffers, once a process maps them
    kfd_file: str = ""  # in a process's KFD folder, the file that has only its own bytes here
    used_file: str = ""  # the path of the file that has all the bytes in use


class Device(Record):
    id: str = ""  # the same in every container, whatever else is plugged in or lost
    vendor: str = ""
    index: int = NO_INDEX  # as the vendor's runtime counts, with no mask
    alias: str = ""  # what else a mask may call it, such as a UUID
    address: str = ""  # on the PCI bus, as the vendor's runtime tells it
    name: str = ""
    arch: str = ""
    memory_bytes: int = 0  # 0: unknown
    memory_error: str = ""  # why the driver, which should know the size, did not say
    island: str = ""  # devices on one island have a fast link
    card: str = ""  # shared by the partitions or tiles of one GPU
    position: int = NO_INDEX  # in a mesh, where a test's devices must form an aligned block
    slice_of: str = ""  # a process cannot use a slice together with another device
    one_process: bool = False
    integrated: bool = False
    crowded: bool = False  # mostly filled by a process outside the pool
    simulated: bool = False
    assumed: bool = False  # not detected: only the scripts' variables say that it exists
    unlisted: bool = False  # only its device node was seen
    reason: str = ""  # why it is left out
    fix: str = ""  # for that reason, where the user has one
    masked: bool = False  # left out only because the inherited mask hides it
    faulty: bool = False  # left out, yet its presence forbids falling back to the CPU

    @property
    def usable(self) -> bool:
        return not self.reason

    @property
    def capability(self) -> int:
        """The compute capability, as 90 for sm90; 0 for a device that has none."""
        digits = self.arch.removeprefix("sm")
        return int(digits) if digits.isdecimal() else 0

    @property
    def kind(self) -> str:
        return self.arch or self.vendor

    @property
    def title(self) -> str:
        return self.id if self.slice_of or self.index == NO_INDEX else f"{self.vendor}:{self.index}"

    @property
    def trouble(self) -> str:
        """Describe the fault that may keep the device from serving a test, or give ""."""
        if self.usable and self.memory_error:
            return f"its memory is unknown: {self.memory_error}"
        return self.reason if self.faulty else ""

    def with_fault(self, reason: str, fix: str = "reset or repair it") -> Device:
        return self.replace(reason=reason, fix=fix, faulty=True)

    def mended(self, capability: int) -> Device:
        """Give the device as if repaired. What a lost one cannot report is assumed to suffice."""
        if not self.trouble:
            return self
        guess = f"sm{capability}" if capability and self.vendor == "nvidia" else ""
        memory_bytes = self.memory_bytes or _ANY_MEMORY
        return self.replace(
            reason="", faulty=False, arch=self.arch or guess, memory_bytes=memory_bytes
        )
