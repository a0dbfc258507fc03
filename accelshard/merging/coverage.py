"""One coverage report from the shards' data.

pytest-cov makes it, in a pytest that has no cases. So every kind of report, and the verdict of
--cov-fail-under, are its own.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path

from accelshard.base import files
from accelshard.base.errors import Error
from accelshard.base.run_folder import run_folder
from accelshard.merging import bare_pytest
from accelshard.merging.requests import Coverage
from accelshard.results.journal import Journal

_TOO_LOW, _NO_CASES = 1, 5  # pytest's exit statuses


def merge(
    shards: list[list[Journal]],
    environ: dict[str, str],
    has_passed: bool,
    show: Callable[[bytes], None],
) -> bool:
    """Report the merged coverage, and say if it is enough. A script's pytests are taken in turn."""
    is_enough = True
    asked = [[found for s in sessions if (found := s.last(Coverage))] for sessions in shards]
    for turn in zip_longest(*asked):
        requests = list(filter(None, turn))
        if parts := [Path(request.part) for request in requests if Path(request.part).exists()]:
            # Options that hold a shard's number differ between shards, so each gets its own report.
            requests.sort(key=lambda request: request.is_shared)
            for request in {(r.destination, *r.options): r for r in requests}.values():
                status, output = _report(request, parts, environ, has_passed)
                show(output)
                if status not in (_TOO_LOW, _NO_CASES):
                    raise Error("the shards' coverage could not be merged", "see above")
                is_enough &= status == _NO_CASES
    return is_enough


def _report(
    request: Coverage, parts: list[Path], environ: dict[str, str], has_passed: bool
) -> tuple[int, bytes]:
    options = list(request.options)
    if request.only_if_passed and not has_passed:
        options = [option for option in options if not option.startswith("--cov-report")]
        options += ["--cov-report=", "--cov-fail-under=0"]
    if request.appends and request.is_shared and Path(request.destination).exists():
        parts = [Path(request.destination), *parts]
    with run_folder() as folder:
        whole = Path(folder, "coverage")
        for number, part in enumerate(parts):
            shutil.copyfile(part, f"{whole}.{number}")
        arguments = ["-p", "pytest_cov.plugin", *options, "--cov-append", str(folder)]
        child = bare_pytest.run(request, arguments, environ | {"COVERAGE_FILE": str(whole)})
        if request.is_shared and whole.exists():
            files.copy(str(whole), request.destination)
    # If it made a report, its stderr only warns that this pytest measured nothing itself.
    has_reported = child.returncode == _NO_CASES or (child.returncode == _TOO_LOW and child.stdout)
    return child.returncode, child.stdout + (b"" if has_reported else child.stderr)
