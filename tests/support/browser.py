"""Headless Chromium, on a page in a file."""

import os
import shutil
import subprocess
import tempfile

from support.machine import PATIENCE

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_QUIET = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --hide-scrollbars"""


def chromium(page, *options):
    """Gives what it prints."""
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []  # which it cannot set up as root
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [CHROMIUM, *_QUIET.split(), *sandbox, f"--user-data-dir={profile}", *options]
        return subprocess.run(
            [*command, page.as_uri()], capture_output=True, text=True, check=True, timeout=PATIENCE
        ).stdout
