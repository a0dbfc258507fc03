"""Running accelshard as users who cannot read this checkout or its virtualenv."""

import contextlib
import importlib.util
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SETTING = Path("/proc/sys/fs/protected_regular")


def install_for_all(folder, source=ROOT, packages=()):
    """Gives the command of a copy that every user can run, on the system's Python."""
    shutil.copytree(source / "accelshard", folder / "site/accelshard")
    for name in ("click", "pynvml", *packages):
        origin = Path(importlib.util.find_spec(name).origin)
        if origin.name == "__init__.py":
            shutil.copytree(origin.parent, folder / "site" / name)
        else:
            shutil.copy(origin, folder / "site")
    script = folder / "site/run.py"
    script.write_text("from accelshard.__main__ import main\nmain()\n")
    return ["/usr/bin/python3", str(script)]


def as_user(number, command):
    uid = 61000 + number
    setpriv = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    return [*setpriv, "sh", "-c", 'umask 077; exec "$@"', "sh", *command]


@contextlib.contextmanager
def protected_regular():
    """The setting of most distributions, where the kernel lets us choose it."""
    before = _SETTING.read_text()
    with contextlib.suppress(OSError):
        _SETTING.write_text("2")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            _SETTING.write_text(before)
