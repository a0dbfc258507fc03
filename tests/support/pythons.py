"""Pythons other than the one that runs the tests."""

import subprocess
import sys

import pytest


def without_accelshard(machine, folder, *extra):
    """One that has pytest and xdist, but neither accelshard nor its dependencies."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [site] = folder.glob("lib/*/site-packages")
    [ours] = {path.parent for path in map(type(site), pytest.__path__)}
    wanted = (
        "*pytest pytest-* pytest_xdist* xdist execnet pluggy* iniconfig packaging pygments py.py"
    )
    for pattern in [*f"{wanted} tomli exceptiongroup typing_extensions.py *mypyc*".split(), *extra]:
        for path in ours.glob(pattern):
            (site / path.name).symlink_to(path)
    python = folder / "bin/python"
    for package in ("accelshard", "filelock", "psutil"):
        assert machine.call(python, "-c", f"import {package}").returncode == 1
    return python
