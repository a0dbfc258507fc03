#!/usr/bin/env -S python3 -I -B
"""Runs accelshard from Bazel's runfiles. Pure wheels are imported as they are, as zip files."""

import os
import sys

if sys.version_info < (3, 10):  # noqa: UP036 (this is whichever python3 the machine has)
    print(f"accelshard: needs Python 3.10 or later, and {sys.executable} is older", file=sys.stderr)
    sys.exit(125)

own = sys.argv[0] + ".runfiles"
runfiles = own if os.path.isdir(own) else os.environ["TEST_SRCDIR"]
paths = "{paths}"  # filled in by launcher.bzl
paths = paths.replace("{machine}", os.uname().machine)
sys.path[:0] = [os.path.abspath(os.path.join(runfiles, path)) for path in paths.split(":")]

# `bazel run @accelshard` starts in our runfiles. A program that we wrap keeps its own directory.
if "TEST_SRCDIR" not in os.environ and f"{os.getcwd()}/".startswith(f"{os.path.realpath(own)}/"):
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))

from accelshard.__main__ import main  # noqa: E402

main()
