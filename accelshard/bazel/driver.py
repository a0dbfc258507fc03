"""`accelshard bazel test`: ask Bazel for the tests, then run them batch by batch."""

from __future__ import annotations

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from accelshard.bazel import coverage, flags
from accelshard.bazel.bazelrc import pattern_line
from accelshard.bazel.events import Events
from accelshard.bazel.host import Host
from accelshard.bazel.plan import Batch, Plan
from accelshard.errors import FAILED, Error, counted, say
from accelshard.needs.need import WHOLE
from accelshard.pool.jobs import cores
from accelshard.rules.rules import RULES_VARIABLE
from accelshard.run import launch
from accelshard.run.relay import Relay

_EVENTS = "build_event_json_file"
_REPORTS = (_EVENTS, "build_event_binary_file", "build_event_text_file", "explain", "profile")
_EXECUTION_LOGS = tuple(f"execution_log_{kind}_file" for kind in ("binary", "compact", "json"))
_OUTPUT_FILES = _REPORTS + _EXECUTION_LOGS
_NO_TESTS, _TESTS_FAILED, _BUILD_FAILED, _INTERRUPTED = 4, 3, 1, 8
_MILDEST_FIRST = (0, _NO_TESTS, _TESTS_FAILED, _BUILD_FAILED)
_SELECT_NO_TEST = "--test_tag_filters=accelshard,-accelshard"
_LISTED = 20


class Driver:
    def __init__(
        self, host: Host, arguments: list[str], environ: dict[str, str], folder: Path
    ) -> None:
        verb = next((n for n, word in enumerate(arguments) if word in ("test", "coverage")), None)
        if verb is None:
            raise Error("Bazel was given nothing to test", "write `accelshard bazel test //...`")
        self._host = host
        self._folder = folder
        self._environ = environ
        try:
            self._bazel = launch.find_program(host.settings.bazel, environ)
        except Error as error:
            raise Error(
                error.cause, "install Bazel, or set ACCELSHARD_BAZEL", error.status
            ) from None
        end = arguments.index("--") if "--" in arguments else len(arguments)
        self._startup, self._options = arguments[:verb], arguments[verb:end]
        self._tail = arguments[end + 1 :]
        self._relay: Relay | None = None

    def run(self) -> int:
        suite, answer = self._ask_for_tests()
        if not suite.is_complete or answer.returncode not in _MILDEST_FIRST:
            sys.stderr.buffer.write(answer.stderr)  # a bad flag, or a crash
            sys.stderr.flush()
            return answer.returncode or FAILED
        if not suite.tests:  # perhaps a bad pattern, which Bazel explains best
            return self._invoke(self._startup, [*self._options, _SELECT_NO_TEST])
        settings = [entry.partition("=") for entry in suite.values("test_env")]
        self._host = self._host.as_tests_see_it({k: v for k, equals, v in settings if equals})
        self._options += coverage.filter_flags(answer.stderr)
        plan = Plan(self._host, suite.tests)
        for reason, labels in plan.left_out.items():
            say(f"left out {_some(labels)}: {reason}")
        statuses: list[int] = []
        results: dict[str, str] = {}
        joins_coverage = "--collect_code_coverage" in suite.options and len(plan.batches) > 1
        report = coverage.CombinedReport(suite) if joins_coverage else None
        for number, batch in enumerate(plan.batches, 1):
            results |= dict.fromkeys(batch.labels, "NO_STATUS")
            if _INTERRUPTED in statuses or (self._relay and self._relay.stopped_by):
                continue
            status, events = self._run_batch(suite, batch, number, len(plan.batches))
            statuses.append(status)
            results |= {label: events.results.get(label, "NO_STATUS") for label in batch.labels}
            if report:
                report.take_part()
        if report:
            report.write()
        _summarize(results, plan)
        if len(statuses) < len(plan.batches):
            return _INTERRUPTED
        if 0 in statuses:  # a batch whose tests Bazel skipped is no failure beside a pass
            statuses = [status for status in statuses if status != _NO_TESTS]
        return max(statuses, key=_severity, default=_NO_TESTS)

    def _ask_for_tests(self) -> tuple[Events, subprocess.CompletedProcess[bytes]]:
        """Bazel applies the user's own filters, from whatever rc file, and reports the rest."""
        say("asking Bazel for the tests and their tags")
        path = self._folder / "suite.json"
        question = [
            flags.run_under_flag(self._host),  # as later, so that the analysis can be reused
            "--nobuild",
            "--build_tests_only",
            "--keep_going",
            "--bes_backend=",
            "--ui_event_filters=+info",  # the default coverage filter is told nowhere else
            *(f"--{option}={self._folder / option}" for option in _REPORTS),
            *(f"--{option}=" for option in _EXECUTION_LOGS),  # Bazel allows only one
            f"--{_EVENTS}={path}",
        ]
        command = [self._bazel, *self._startup, *self._options, *question, "--", *self._tail]
        # It ends with an error even when it worked.
        answer = subprocess.run(command, env=self._environ, capture_output=True, check=False)
        suite = Events(path)
        for word in question:
            if word in suite.options:
                _remove_last(suite.options, word)
        return suite, answer

    def _run_batch(
        self, suite: Events, batch: Batch, number: int, total: int
    ) -> tuple[int, Events]:
        host = self._host
        limit = suite.value("local_test_jobs")
        jobs = host.jobs(batch.ticket, int(limit) if limit.isdecimal() else 0)
        tests = counted(len(batch.labels), "test")
        say(f"batch {number} of {total}: {tests} on {_need(batch)}, {jobs} at a time")

        outputs = {option: suite.value(option) for option in _OUTPUT_FILES if suite.value(option)}
        if total > 1:
            outputs = {option: _suffixed(path, number) for option, path in outputs.items()}
        outputs.setdefault(_EVENTS, str(self._folder / f"{number}.json"))
        users_wrapper = suite.value("run_under")
        users_variables = {entry.partition("=")[0] for entry in suite.values("test_env")}
        added = [
            *(f for f in flags.environment_flags(host) if f.split("=")[1] not in users_variables),
            f"--test_env={RULES_VARIABLE}={batch.rules}",
            f"--local_test_jobs={jobs}",
            *(f"--{option}={path}" for option, path in outputs.items()),
        ]
        ours = flags.is_wrapper(users_wrapper)
        added.append(
            f"--run_under={users_wrapper}" if ours else flags.run_under_flag(host, users_wrapper)
        )
        if not suite.value("jobs"):
            added.append(f"--jobs={max(jobs, cores(host.settings.pool.sysroot))}")
        if number < total:  # the last batch builds whatever else the patterns name
            added.append("--build_tests_only")
        others = [f"-{label}" for label in sorted(suite.tests.keys() - set(batch.labels))]
        status = self._invoke_without(others, suite, added)
        return status, Events(Path(suite.workspace, outputs[_EVENTS]))

    def _invoke_without(self, others: list[str], suite: Events, added: list[str]) -> int:
        """Keep the user's patterns and subtract: a test named outright is treated differently."""
        options = list(self._options)
        unexplained = (Counter(suite.patterns) - Counter(self._tail)).elements()
        for pattern in () if suite.value("target_pattern_file") else list(unexplained):
            if pattern not in options:
                # It is from an rc file. Only a later config can subtract from such patterns.
                rc = self._folder / "bazelrc"
                rc.write_text(pattern_line("accelshard_batch", others))
                config = ["--config=accelshard_batch"] if others else []
                return self._invoke(
                    [f"--bazelrc={rc}", *self._startup], self._options + added + config
                )
            _remove_last(options, pattern)
        file = self._folder / "patterns"
        file.write_text("".join(f"{pattern}\n" for pattern in suite.patterns + others))
        return self._invoke(self._startup, [*options, *added, f"--target_pattern_file={file}"], [])

    def _invoke(self, startup: list[str], options: list[str], tail: list[str] | None = None) -> int:
        command = [self._bazel, *startup, *options, "--", *(self._tail if tail is None else tail)]
        self._relay = relay = Relay()
        if not (pid := relay.fork()):
            launch.become(self._bazel, command, self._environ, None)
        while not (ended := relay.wait(60)):
            pass
        relay.close()
        return ended[pid]


def _remove_last(words: list[str], word: str) -> None:
    del words[max(position for position, each in enumerate(words) if each == word)]


def _severity(status: int) -> int:
    return _MILDEST_FIRST.index(status) if status in _MILDEST_FIRST else len(_MILDEST_FIRST)


def _suffixed(path: str, number: int) -> str:
    folder, name = os.path.split(path)
    stem, dot, extensions = name.partition(".")
    return os.path.join(folder, f"{stem}.{number}{dot}{extensions}")


def _some(labels: list[str]) -> str:
    more = f" and {len(labels) - _LISTED} more" if labels[_LISTED:] else ""
    return " ".join(labels[:_LISTED]) + more


def _need(batch: Batch) -> str:
    count, share = batch.weight
    if not count:
        return "no device"
    return (
        counted(count, "whole device")
        if share == WHOLE
        else f"1/{WHOLE // share} of {counted(count, 'device')}"
    )


def _summarize(results: dict[str, str], plan: Plan) -> None:
    for label, result in results.items():
        if result not in ("PASSED", "SKIPPED", "NO_STATUS"):
            say(f"{result} {label}")
    words = {"NO_STATUS": "not run", "TIMEOUT": "timed out"}
    counts = Counter(words.get(r, r.lower().replace("_", " ")) for r in results.values())
    if left_out := sum(map(len, plan.left_out.values())):
        counts["left out"] = left_out
    parts = ", ".join(f"{count} {result}" for result, count in counts.items())
    say(f"{counted(counts.total(), 'test')}: {parts}")
