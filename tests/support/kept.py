"""Writes results folders as jobs do, without running any."""

import tempfile
from unittest import mock

from accelshard.results import folder
from accelshard.results.journal import (
    PYTEST,
    PYTEST_DRIVER,
    End,
    Header,
    JournalWriter,
    Selection,
    Start,
    add_to_results,
)
from accelshard.results.merged import Merged
from accelshard.results.merged_verdict import merged_verdict, problems_of
from accelshard.results.origin import Hardware, Origin
from accelshard.results.outcome import Outcome
from accelshard.results.sessions import Collected

SMALL, LARGE = (Hardware(devices=("sm90 80GiB",) * count) for count in (2, 4))
ORIGIN = Origin(commit="c" * 40, sources="s", selection="all", arguments=".")
KILLED = object()


def ran(test, result="passed", **fields):
    return Outcome(test=test, result=result, ended=1.0, devices=("nvidia:0",), **fields)


class Results:
    def __init__(self, path):
        self.path = path

    def job(
        self,
        shard,
        *entries,
        suite="ab",
        selected=None,
        status=None,
        resumes=False,
        origin=ORIGIN,
        hardware=SMALL,
        host="host",
        require_all=False,
    ):
        """A name among the `entries` is a case that passes. Gives the job's file."""
        entries = [ran(each) if isinstance(each, str) else each for each in entries]
        outcomes = [each for each in entries if isinstance(each, (Outcome, Start))]
        if status is None:
            status = int(any(getattr(each, "has_failed", False) for each in outcomes))
        if selected is None:
            selected = [each.test for each in outcomes if getattr(each, "is_case", True)]
        header = Header(writer=PYTEST_DRIVER, shard=shard, require_all=require_all)
        with mock.patch("os.uname", return_value=mock.Mock(nodename=host)):
            file = folder.start_job(str(self.path), header, resumes)
        with tempfile.TemporaryDirectory() as own:
            pytest = JournalWriter(own, header.replace(writer=PYTEST), file)
            pytest.add(origin, hardware, Collected.of(suite), Selection(tests=tuple(selected)))
            pytest.add(*entries)
            pytest.close(None if status is KILLED else End(status=status))
        if status is not KILLED:
            add_to_results(file, End(status=status))
        return file

    def merged(self):
        return Merged(folder.read_results([str(self.path)]))

    def verdict(self, require_all=False):
        """Gives the status, and the closing lines as one text."""
        merged = self.merged()
        found = merged_verdict(merged, problems_of(merged, require_all), require_all)
        return found.status, "\n".join(found.lines)
