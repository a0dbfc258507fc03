"""What accelshard does under a pytest that is too old for its plugin."""

from __future__ import annotations

import os
from contextlib import suppress

import pytest

from accelshard.base.errors import FAILED, Error, say
from accelshard.results.journal import PYTEST, End, Header, JournalWriter
from accelshard.wrapper.inherited import InheritedLease


def refuse_or_warn(in_suite: bool, is_asked_for: bool) -> None:
    """Exit if the run depends on the plugin, or else warn that pytest goes on without it."""
    lease = InheritedLease.of(dict(os.environ)) or InheritedLease()
    if lease.journals and not lease.is_merged:  # or the wrapper would guess at another cause
        with suppress(Error):
            JournalWriter(lease.journals, Header(writer=PYTEST)).close(End())
    subject, oldest = ("`accelshard pytest`", "7.3.2") if in_suite else ("the plugin", "7.0")
    cause = f"{subject} needs pytest {oldest} or later, and this is {pytest.__version__}"
    fix = "run `pip install --upgrade pytest`"
    if is_asked_for or lease.require_all:
        say(f"{cause}; {fix}")
        os._exit(FAILED)  # an old pytest would answer SystemExit with a warning of its own
    if "PYTEST_XDIST_WORKER" not in os.environ:
        say(f"warning: {cause}, so it is off; {fix}")
