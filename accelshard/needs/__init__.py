"""What a test needs of a host's devices, and which layer of settings takes precedence."""

from __future__ import annotations

from accelshard.base.record import Record
from accelshard.devices import MIB, Device

WHOLE = 144_403_552_893_600  # a device's capacity; every number up to 32, and 100, divides it
ALL = -1
_SLOT_BYTES = 2 << 30
_MAX_DEFAULT_SLOTS = 32
_SCRIPTS_SLOTS = 8


def divide_up(amount: int, divisor: int) -> int:
    """Divide and round up, in integers: a size times WHOLE is more than a float can hold."""
    return (amount + divisor - 1) // divisor


def percentage(share: int) -> str:
    return f"{100 * share / WHOLE:.3g}%"


class Need(Record):
    """A test's need, or one layer of its settings. A field at its default is not stated."""

    gpus: int | None = None
    memory_bytes: int = 0
    memory_share: int = 0
    exclusive: bool | None = None
    vendor: str = ""
    min_capability: int = 0
    arch: tuple[str, ...] = ()  # the test names these, and any of them will do
    slots_per_device: int = 0
    archs: tuple[str, ...] = ()  # those that a Bazel config was generated for

    @property
    def count(self) -> int:
        return 1 if self.gpus is None else self.gpus

    @property
    def is_mandatory(self) -> bool:
        """Whether it needs a device. If not, a host with none runs the test on its CPU."""
        return self.gpus is not None or self.names_hardware

    @property
    def names_hardware(self) -> bool:
        return bool(self.vendor or self.min_capability or self.arch)

    @property
    def states_memory(self) -> bool:
        return bool(self.memory_bytes or self.memory_share)

    @property
    def states_size(self) -> bool:
        return bool(self.exclusive) or self.states_memory

    def over(self, lower: Need) -> Need:
        """Give a need with what this one states, and for the rest, what `lower` does."""
        stated = {name: value for name, value in vars(self).items() if value != getattr(Need, name)}
        if self.states_memory:  # bytes and a share are one setting
            stated |= {"memory_bytes": self.memory_bytes, "memory_share": self.memory_share}
        return lower.replace(**stated)

    def runs_on_cpu(self, devices: list[Device]) -> bool:
        has_accelerator = any(device.usable or device.faulty for device in devices)
        return self.count == 0 or not (self.is_mandatory or has_accelerator)

    def slots(self, device: Device) -> int:
        if device.one_process:
            return 1
        by_memory = _SCRIPTS_SLOTS if device.assumed else device.memory_bytes // _SLOT_BYTES
        return self.slots_per_device or max(1, min(by_memory, _MAX_DEFAULT_SLOTS))

    def share(self, device: Device) -> int:
        if self.exclusive or device.one_process:
            return WHOLE
        if self.memory_bytes:
            return divide_up(self.memory_bytes * WHOLE, device.memory_bytes)
        return self.memory_share or WHOLE // self.slots(device)

    def shares(self, devices: list[Device]) -> dict[str, int]:
        return {device.id: self.share(device) for device in devices}

    def stated_bytes(self, devices: list[Device]) -> int:
        """Give the memory that it states, on the smallest of the devices. 0: none, or unknown."""
        smallest = min(device.memory_bytes for device in devices)
        return self.memory_bytes or smallest * self.memory_share // WHOLE

    def objection(self, device: Device) -> str:
        """Say why a healthy device can never serve this need, or give ""."""
        if self.vendor and device.vendor != self.vendor:
            return f"not made by {self.vendor}"
        if device.capability < self.min_capability:
            return f"below capability {self.min_capability / 10:.1f}"
        if self.arch and device.arch not in self.arch:
            return f"{device.arch or 'of unknown architecture'}, not {' or '.join(self.arch)}"
        if self.archs and device.kind not in self.archs:
            return (
                f"{device.arch}, but the Bazel config is for {', '.join(self.archs)}: "
                "run `accelshard bazelrc` again"
            )
        if self.memory_bytes > device.memory_bytes:
            if not device.memory_bytes:
                return "memory unknown: ask for a percentage"
            needed = divide_up(self.memory_bytes, MIB)
            return f"{device.memory_bytes // MIB} MiB, less than {needed} MiB"
        if self.count > 1 and device.slice_of:
            return "a slice, and a process can use only one"
        return ""


UNSTATED = Need()


def resolve(
    *,
    option: Need = UNSTATED,
    variable: Need = UNSTATED,
    marker: Need = UNSTATED,
    file: Need = UNSTATED,
    tag: Need = UNSTATED,
    default: Need = UNSTATED,
) -> Need:
    """Combine the layers into one need. For each setting, the first layer that states it wins.

    `marker` is pytest's marker or Bazel's macro. `file` is the test's [[need]], and `default` the
    rest of the file. `tag` is what its tags imply, or the Bazel config that selected it by them.
    That is a guess, so it gives way further.
    """
    stated = option.over(variable).over(marker).over(file)
    if stated.gpus is not None or stated.states_memory:
        tag = tag.replace(exclusive=None)  # whole devices are only for tests that state no need
    if stated.is_mandatory and tag.gpus == 0:
        tag = tag.replace(gpus=None)  # a test that names hardware cannot pass on the CPU
    need = stated.over(tag).over(default)
    return need.replace(exclusive=need.exclusive or None)  # so that equal needs are equal
