"""In a worker: noting on a failure's report what its exception was, which the report blurs."""

from __future__ import annotations

from collections.abc import Iterator
from subprocess import CalledProcessError
from traceback import format_exception_only
from typing import Any, NamedTuple

import pytest

from accelshard.pytest_plugin.cases.fixtures import definitions_of

_CAUSE = "accelshard_cause"  # on the report, since the case may be running in a fork


class Cause(NamedTuple):
    """The exception behind a failed report."""

    message: str
    is_assertion: bool = False  # if so, `message` is its own alone: it has handled any before it
    fixture: str = ""  # the wider one that failed, if any
    moment: int = 0  # in the sampler's trace

    @staticmethod
    def of(report: pytest.TestReport) -> Cause:
        return Cause(*getattr(report, _CAUSE, None) or [report.longreprtext])


def note_cause(
    report: pytest.TestReport, item: pytest.Item, error: BaseException, moment: int
) -> None:
    is_assertion = _is_assertion(error)
    errors = [error] if is_assertion else reversed(list(_chain(error, set())))
    message = "\n".join(map(_describe, errors)).encode(errors="replace").decode()
    setattr(report, _CAUSE, (message, is_assertion, failed_fixture(item), moment))


def _is_assertion(error: BaseException) -> bool:
    is_doctests = type(error).__module__.endswith("doctest")
    return isinstance(error, AssertionError | pytest.fail.Exception) or is_doctests


def _chain(error: BaseException | None, met: set[int]) -> Iterator[BaseException]:
    """Give an exception, the members of a group, and those that led to them, the last first."""
    while isinstance(error, BaseException) and id(error) not in met:
        met.add(id(error))
        yield error
        for member in members if type(members := getattr(error, "exceptions", ())) is tuple else ():
            yield from _chain(member, met)
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _describe(error: BaseException) -> str:
    text = "".join(format_exception_only(error)).strip()
    if _is_assertion(error):  # under one name, as a log would have it
        return f"AssertionError: {text.partition(': ')[2]}"
    printed = (error.output, error.stderr) if isinstance(error, CalledProcessError) else ()
    decoded = (p.decode(errors="replace") if type(p) is bytes else str(p) for p in printed if p)
    return "\n".join([*decoded, text])


def wider_fixtures(item: pytest.Item | None) -> list[Any]:
    """List the definitions of a case's class, module, package and session fixtures."""
    by_name = definitions_of(item)
    return [each for defs in by_name.values() for each in defs if each.scope != "function"]


def failed_fixture(item: pytest.Item | None) -> str:
    """Name a case's wider fixture whose exception pytest keeps, to raise it for each case."""
    places = getattr(getattr(item, "callspec", None), "indices", {})  # of its parameters
    failed = (f for f in wider_fixtures(item) if f.cached_result and f.cached_result[2])
    return next((f"{f.baseid}::{f.argname}[{places.get(f.argname)}]" for f in failed), "")
