"""The releases' own code, from the repository's history."""

import subprocess

import pytest

from support import users

COMMITS = {"0.1.0": "701dc07", "0.2.0": "f0f9512"}


def install(folder, commit):
    """Gives its command, which every user can run. Skips the test in a clone that lacks it."""
    command = ["git", "cat-file", "-e", f"{commit}^{{commit}}"]
    if subprocess.run(command, cwd=users.ROOT, capture_output=True).returncode:
        pytest.skip(f"needs commit {commit} in the git history")
    folder.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", commit, "accelshard"], cwd=users.ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return users.install_for_all(folder, source=folder)
