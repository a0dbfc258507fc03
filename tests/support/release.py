"""The latest release's own code, from the repository's history."""

import subprocess

from support import users

COMMIT = "701dc07"


def is_available():
    """A shallow clone, or a copy with no history, lacks it."""
    command = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    return not subprocess.run(command, cwd=users.ROOT, capture_output=True).returncode


def install(folder):
    """Gives its command, which every user can run."""
    folder.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", COMMIT, "accelshard"], cwd=users.ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return users.install_for_all(folder, source=folder)
