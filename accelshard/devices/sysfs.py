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


def process_status(process: int | str) -> dict[str, str]:
    """Empty once it has ended."""
    fields = (line.partition(":") for line in read(f"/proc/{process}/status").splitlines())
    return {key: value.strip() for key, _, value in fields}


def is_own_proc() -> bool:
    """Whether /proc numbers processes as our pid namespace does."""
    return os.readlink("/proc/self") == str(os.getpid())


def mount_of(path: str) -> tuple[str, str, str, str]:
    """The mount that holds a path: its mount point, the subtree mounted, its type and source."""
    deepest = subtree = kind = source = ""
    for line in read("/proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        _, _, _, root, point, *_ = mount.split(" ")
        point = point.replace(r"\040", " ")
        holds_path = f"{path}/".startswith(f"{point.rstrip('/')}/")
        if holds_path and len(point) >= len(deepest):
            deepest, subtree = point, root
            kind, source, *_ = filesystem.split(" ")
    return deepest, subtree, kind, source


def host_memory_bytes() -> int:
    """For discovery, which runs on workers that psutil may have no build for."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
