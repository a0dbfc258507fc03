"""Accounting for every test that was selected, before and after the run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from accelshard.base.errors import counted, say
from accelshard.bazel.driver.plan import Plan
from accelshard.devices.device import Device
from accelshard.memory import advice
from accelshard.needs.tags import meaning_of
from accelshard.pool.fit import FAULT, HARDWARE
from accelshard.results.outcome import TIMEOUT, Outcome

NOT_RUN, SKIPPED = "NO_STATUS", "SKIPPED"
_RETRIED = "PASSED ON RETRY"
_PASSES = ("PASSED", "FLAKY", _RETRIED)
_WORDS = {NOT_RUN: "not run", "TIMEOUT": "timed out"}
_LISTED = 20


def some(labels: list[str]) -> str:
    more = f" and {len(labels) - _LISTED} more" if len(labels) > _LISTED else ""
    return " ".join(labels[:_LISTED]) + more


def announce(plan: Plan, devices: list[Device], bazels_jobs: str) -> None:
    for device in devices:
        if device.faulty:
            say(f"warning: {device.title} is faulty, and no test will get it: {device.reason}")
    for why, labels in plan.left_out.items():
        say(f"left out {some(labels)}: {why.reason}")
    if plan.not_built:
        say(f"not building {some(plan.not_built)}: filtered, excluded or for other hardware")
    if plan.steps:
        at_once = min(plan.jobs, plan.in_view)
        say(f"running {counted(len(plan.steps), 'test')}, at most {at_once} at a time")
        if bazels_jobs.isdecimal() and int(bazels_jobs) < min(at_once, len(plan.steps)):
            say(f"your --jobs lowers that to {bazels_jobs}")


def warn_of_filter(tag_filters: str) -> None:
    """Such a filter is often left over from a job's two phases, and Bazel obeys it in silence."""
    entries = [entry.strip() for entry in tag_filters.split(",")]
    if of_hardware := [entry for entry in entries if meaning_of(entry.removeprefix("-"))]:
        say(
            f"warning: --test_tag_filters has {of_hardware[0]}, and the tests that it drops are "
            "neither run nor counted; accelshard needs no filter for the hardware"
        )


class Accounts:
    def __init__(
        self,
        selected: list[str],
        plan: Plan,
        results: dict[str, str],
        outcomes: list[Outcome],
        retried: Iterable[str] = (),
    ) -> None:
        """`selected` is Bazel's own list, so a test that the plan lost counts as not run."""
        self._plan = plan
        self._retried = {*retried, *(outcome.test for outcome in outcomes if outcome.is_retry)}
        self._outcomes: dict[str, list[Outcome]] = {}
        for outcome in outcomes:
            self._outcomes.setdefault(outcome.test, []).append(outcome)
        left_out = {label for labels in plan.left_out.values() for label in labels}
        self._left_out = len(left_out)
        self._results = {
            label: self._true_result(label, results.get(label, NOT_RUN))
            for label in selected
            if label not in left_out
        }

    def _true_result(self, label: str, bazels: str) -> str:
        if bazels == "PASSED" and label in self._retried:
            return _RETRIED
        timed_out = any(outcome.result == TIMEOUT for outcome in self._outcomes.get(label, ()))
        return "TIMEOUT" if bazels == "FAILED" and timed_out else bazels

    def _with(self, *results: str) -> list[str]:
        return [label for label, result in self._results.items() if result in results]

    def _left_out_for(self, cause: str) -> dict[str, list[str]]:
        left_out = self._plan.left_out
        return {why.reason: labels for why, labels in left_out.items() if why.cause == cause}

    def objections(self, *, require_all: bool) -> list[str]:
        """Why the run fails, even if Bazel is content."""
        lines = [
            f"{some(labels)} could not run: {reason}"
            for reason, labels in self._left_out_for(FAULT).items()
        ]
        lines += [
            f"--require-all is set, and {some(labels)} could not run: {reason}"
            for reason, labels in self._left_out_for(HARDWARE).items()
            if require_all
        ]
        return lines

    def unaccounted_for(self) -> list[str]:
        return sorted(self._results.keys() - set(self._with(*_PASSES, SKIPPED)))

    def show_times(self, *, only_failures: bool) -> None:
        passed = [] if only_failures else self._with(*_PASSES)
        failed = [
            label
            for label, result in self._results.items()
            if result not in (*_PASSES, SKIPPED, NOT_RUN)
        ]
        for label in [label for label in passed if label in self._outcomes] + failed:
            say(f"{self._results[label]} {label}{_times(self._outcomes.get(label, []))}")
        if skipped := self._with(SKIPPED):
            say(f"Bazel skipped {some(skipped)}: incompatible with the platform")

    def show_memory(self) -> None:
        for label in self._results:
            # Of a test's attempts and runs, the one that took most speaks for its size.
            by_peak = sorted(self._outcomes.get(label, []), key=lambda each: each.peak)
            sizes = [outcome.size_note for outcome in by_peak if outcome.size_note]
            blames = dict.fromkeys(outcome.blame for outcome in by_peak if outcome.blame)
            retried = [advice.RETRIED] if self._results[label] == _RETRIED else []
            for note in [*sizes[-1:], *blames, *retried]:
                say(f"{label} {note}")

    def show_counts(self) -> None:
        counts = Counter(
            _WORDS.get(result, result.lower().replace("_", " "))
            for result in self._results.values()
        )
        if self._left_out:
            counts["left out"] = self._left_out
        parts = ", ".join(f"{count} {result}" for result, count in counts.items())
        total = counted(counts.total(), "test")
        say(f"{total}: {parts}" if parts else total)


def _times(outcomes: list[Outcome]) -> str:
    """Bazel's own figures include the wait for a lease."""
    if not outcomes:
        return ""
    longest = max(outcomes, key=lambda outcome: outcome.seconds)
    text = f" in {longest.seconds:.1f} s"
    if len(outcomes) > 1:
        text += f", the longest of {len(outcomes)} runs"
    if longest.waited >= 0.5:
        text += f" (and waited {longest.waited:.1f} s)"
    return text
