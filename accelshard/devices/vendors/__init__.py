"""One module a vendor. A new file here is found by its name; `Vendor` is what it must have."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    from accelshard.devices import Device

    class Vendor(Protocol):
        MASK_VARIABLES: tuple[str, ...]  # every variable that `read_mask` reads
        EMPTY_MASK: dict[str, str]
        LIBRARY: str  # what discovery needs from the loader's path, or ""
        MODELS: dict[str, tuple[str, str, int]]  # for --simulate: name, architecture, MiB

        def discover(self, sysroot: str) -> list[Device]:
            """Every device, in the runtime's order. Only this may import a vendor's library."""

        def simulate(self, device: Device, serial: str) -> Device:
            """Give a pretend device the identity and traits of a real one."""

        def read_mask(self, devices: list[Device], environ: dict[str, str]) -> list[Device]:
            """The devices that the runtime would show, in its order."""

        def write_mask(
            self, chosen: list[Device], devices: list[Device], environ: dict[str, str], ids: str
        ) -> dict[str, str]:
            """The variables that make the runtime show only `chosen`."""


def vendor_names() -> list[str]:
    files = os.listdir(os.path.dirname(__file__))
    return sorted(file[:-3] for file in files if file.endswith(".py") and file[0].isalpha())


def vendor(name: str) -> Vendor:
    __import__(f"{__name__}.{name}")  # importlib is not on the per-test path
    module: Vendor = sys.modules[f"{__name__}.{name}"]
    return module
