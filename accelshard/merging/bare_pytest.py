"""Starts a pytest in the shards' Python that loads only the plugins it is given, and no test."""

from __future__ import annotations

import subprocess

from accelshard.merging.requests import Coverage, Reports

_ARGUMENTS = ("-m", "pytest", "-qq", "-c", "/dev/null", "--noconftest", "-p", "no:cacheprovider")
_VARIABLES = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}


def run(
    request: Coverage | Reports, arguments: list[str], environ: dict[str, str], stdin: bytes = b""
) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(
        [request.python, *_ARGUMENTS, *arguments],
        cwd=request.folder,
        env=environ | request.variables | _VARIABLES,
        input=stdin,
        capture_output=True,
        check=False,
    )
