"""Reading what the kernel says of devices. Any file may be missing or unreadable."""

import errno
import os

WSL_NODE = "/dev/dxg"  # stands for all the GPUs of the Windows host, whoever made them


def read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: str) -> int:
    try:
        return int(read(path), 0)
    except ValueError:
        return 0


def names(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def numbered(path: str, prefix: str = "") -> list[str]:
    """The paths of a directory's entries that are `prefix` and a number, in numeric order."""
    suffixes = [name.removeprefix(prefix) for name in names(path) if name.startswith(prefix)]
    return [f"{path}/{prefix}{n}" for n in sorted(filter(str.isdecimal, suffixes), key=int)]


def link_name(path: str) -> str:
    return os.path.basename(os.path.realpath(path)) if os.path.islink(path) else ""


def pci_functions(sysroot: str, vendor_id: int) -> list[str]:
    bus = f"{sysroot}/sys/bus/pci/devices"
    paths = [f"{bus}/{address}" for address in names(bus)]
    return [path for path in paths if read_number(f"{path}/vendor") == vendor_id]


def refusal(node: str) -> int:
    """The error that a runtime would get from opening a device node, or 0."""
    try:
        os.close(os.open(node, os.O_RDWR))
    except OSError as error:
        # A real node opens even on a sandbox's read-only mount; a file under a sysroot does not.
        return 0 if error.errno == errno.EROFS else error.errno or errno.EIO
    return 0


def host_memory_bytes() -> int:
    """Give the host's memory without psutil, which a remote worker may have no build of."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
