"""Judges the pytest cases that a target's lease could not serve, though the target has passed."""

from __future__ import annotations

from collections.abc import Iterator

from accelshard.base.errors import counted, some
from accelshard.base.record import Record
from accelshard.bazel.driver.plan import Plan
from accelshard.bazel.host import Host
from accelshard.needs import ALL, Need
from accelshard.pool.fit import FAULT, Misfit, fit
from accelshard.results.bazel_warnings import Shortfall, shortfalls_in
from accelshard.results.forecast import as_typed
from accelshard.results.journal import Problem, Remark, Underserved
from accelshard.results.omissions import NeededMore

_NAMED = 5

Cases = dict[tuple[str, Shortfall], set[str]]  # by target, and by what they lacked


def judge(host: Host, plan: Plan, warnings: dict[str, str], lost: set[str]) -> Iterator[Record]:
    """Give the journal entries for cases that went unserved, from each target's test.warnings."""
    if lost:
        yield Problem(
            text=f"cannot read the test.warnings of {some(sorted(lost))}, which may name skipped "
            "cases; run again with --nocache_test_results"
        )
    cases: Cases = {}
    for label, text in sorted(warnings.items()):
        for each in shortfalls_in(text):
            cases.setdefault((label, each.replace(cases=())), set()).update(each.cases)
    yield from _own_skips(host, cases)
    yield from _unserved(host, {s.target.label for s in plan.steps if s.fit.is_hidden}, cases)


def _unserved(host: Host, hidden: set[str], found: Cases) -> Iterator[Record]:
    """Judge the cases that state a need. `hidden` has the targets whose env hides every device."""
    unserved: set[tuple[str, str]] = set()
    lacking: set[tuple[str, str]] = set()
    for (label, shortfall), cases in found.items():
        if shortfall.skipped_on:
            continue
        need = Need.decode(shortfall.need)
        need = need.replace(gpus=need.count)
        misfit = _misfit(host, need, shortfall.fewest)
        named = f"{some(sorted(cases), _NAMED)} in {label}"
        if not misfit:
            fix = f"state {as_typed(need)} for the target, in accelerator_test or a [[need]]"
            if label in hidden:
                fix += ", and take the mask out of its env"
            yield Problem(
                text=f"the lease could not serve {named}, but this host can; {fix}, "
                "or else exclude those cases"
            )
        elif misfit.cause == FAULT:
            yield Problem(text=f"{named} could not run: {misfit.reason}")
        elif shortfall.is_optional:
            continue
        elif host.settings.require_all:
            yield Problem(text=f"--require-all is set, and {named} could not run: {misfit.reason}")
        else:
            yield Remark(text=f"skipped {named}: {misfit.reason}")
            yield Underserved(tests=(label,), reason=f"it skipped cases: {misfit.reason}")
            lacking.update((label, case) for case in cases)
        unserved.update((label, case) for case in cases)
        reason = misfit.reason if misfit else f"their target must state {as_typed(need)}"
        yield NeededMore(tests=tuple(f"{case} ({label})" for case in cases), reason=reason)
    if unserved:
        count, targets = len(unserved), counted(len({label for label, _ in unserved}), "test")
        hint = "; --require-all would fail the run" if lacking == unserved else ""
        yield Remark(
            text=f"{counted(count, 'case')} of {targets} skipped or short of devices{hint}"
        )


def _own_skips(host: Host, found: Cases) -> Iterator[Record]:
    """Count the cases that skipped themselves on fewer devices than plain Bazel would show them."""
    skips = {
        f"{case} ({label})"
        for (label, shortfall), cases in found.items()
        if 0 < shortfall.skipped_on < host.width
        for case in cases
    }
    if skips:
        reason = f"they skipped themselves with only some of the {host.width} devices in view"
        yield NeededMore(tests=tuple(skips), reason=reason)
        yield Remark(
            text=f"pytest skipped {counted(len(skips), 'case')} with only some of the "
            f"{host.width} devices in view: {some(sorted(skips), _NAMED)}; if one lacked devices, "
            "state gpus for its target"
        )


def _misfit(host: Host, need: Need, fewest: int) -> Misfit | None:
    if host.settings.variable.gpus == 0:
        return Misfit(reason="ACCELSHARD_GPUS is 0")
    found = fit(need.replace(gpus=fewest if need.gpus == ALL else need.count), host.found)
    return found if isinstance(found, Misfit) else None
