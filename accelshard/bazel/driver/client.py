"""Calling Bazel with the user's own arguments: to ask what they select, to query, and to test."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from accelshard.base import processes
from accelshard.base.errors import FAILED, Error
from accelshard.bazel import flags, version
from accelshard.bazel.driver.cancel import Cancelled
from accelshard.bazel.driver.command_line import CommandLine
from accelshard.bazel.driver.events import Events
from accelshard.bazel.rcfiles import pattern_line
from accelshard.wrapper import launch
from accelshard.wrapper.relay import Relay

CALLER_VARIABLE = "ACCELSHARD_CALLS_BAZEL"  # set for Bazel, whose tools/bazel may call us again
BUILD_FAILED, BAD_COMMAND_LINE, PARTIAL_ANSWER, NO_TESTS = 1, 2, 3, 4
MIXED = "mixed_gpu"
_EVENTS = "build_event_json_file"
# Bazel uploads the files that an event file names, even to a cache that is only to be read.
_NO_UPLOADS = f"--no{_EVENTS}_path_conversion"
_UPLOAD_MODE, _WAIT = f"{_EVENTS}_upload_mode", "wait_for_upload_complete"
_WHOLE_FILE = f"--{_UPLOAD_MODE}={_WAIT}"
_OTHER_EVENTS = ("bes_backend", "build_event_binary_file", "build_event_text_file")
_EXECUTION_LOGS = tuple(f"execution_log_{kind}_file" for kind in ("binary", "compact", "json"))
_CONFIG = "accelshard_own"
_OWN_MIXED = f"--default_override=0:test:{MIXED}=--test_env={flags.CONFIG_VARIABLE}={MIXED}"
# Bazel has expanded the first two already, and the last could hide the answer.
_NOT_FOR_QUERIES = ("--config=", "--flag_alias=", "--ui_event_filters=")
_TICK = 0.25

Answer = subprocess.CompletedProcess[bytes]


class RefusedError(Error):
    """Bazel refused a question. Its own error output has been shown."""

    def __init__(self, answer: Answer, question: str) -> None:
        show_errors(answer)
        status = answer.returncode if answer.returncode > 0 else FAILED
        super().__init__(f"Bazel did not say {question}, so no test was run", "see above", status)


def show_errors(answer: Answer) -> None:
    sys.stderr.buffer.write(answer.stderr)
    sys.stderr.flush()


def find_bazel(name: str, environ: dict[str, str]) -> str:
    try:
        return launch.find_program(name, environ)
    except Error as error:
        raise Error(error.cause, "install Bazel, or set ACCELSHARD_BAZEL", error.status) from None


class Client:
    def __init__(
        self, bazel: str, arguments: list[str], environ: dict[str, str], folder: Path
    ) -> None:
        self._line = CommandLine.of(arguments)
        self._bazel = find_bazel(bazel, environ)
        self._environ = environ | {CALLER_VARIABLE: "1"}
        self._folder = folder
        self._querier = [self._bazel, *self._line.startup]

    def append(self, flag: str) -> None:
        """Add a flag after the user's."""
        self._line = replace(self._line, command=[*self._line.command, flag])

    def ask(self, more_patterns: Sequence[str] = ()) -> Events:
        """Ask Bazel for its options, with rc files expanded, and the tests that they select."""
        question = ["--noanalyze", "--nobuild", "--build_tests_only", "--keep_going"]
        question += [*self._unreported(), f"--explain={self._folder / 'explain'}"]
        question += [f"--{option}=" for option in _EXECUTION_LOGS]  # Bazel allows only one
        startup, command = self._line.startup, self._line.command
        if more_patterns:
            startup, command = self._followed_by([*more_patterns], command)
        answer = self._call([self._bazel, *startup, *command, *question, *self._line.tail])
        if f"Config value '{MIXED}' is not defined".encode() in answer.stderr and (
            _OWN_MIXED not in command
        ):
            self.append(_OWN_MIXED)  # a planned run needs nothing of a generated file
            return self.ask(more_patterns)
        request = Events(self._folder / _EVENTS)
        if answer.returncode == BAD_COMMAND_LINE:  # an old release does not know our flags
            version.require_supported(self._version())
        version.require_supported(request.version)
        # With --noanalyze, Bazel ends with an error even when it worked.
        if not request.is_complete or answer.returncode not in (0, BUILD_FAILED, NO_TESTS):
            raise RefusedError(answer, "which tests its arguments select")
        for word in question:
            if word in request.options:
                _remove_last(request.options, word)
        return request

    def query(self, request: Events, expression: str, output: list[str]) -> Answer:
        """Run `bazel query`. A broken package or an unmatched pattern gives a partial answer."""
        file = self._folder / "query"
        file.write_bytes(os.fsencode(expression))
        words = ["query", *_loading_options(request), *self._unreported(), *output]
        words += ["--keep_going", "--consistent_labels", "--ui_event_filters=+stdout"]
        words.append(f"--query_file={file}")
        answer = self._call([*self._querier, *words])
        if answer.returncode == BAD_COMMAND_LINE and os.access(request.binary, os.X_OK):
            # A launcher may append flags that only `test` knows.
            self._querier = [request.binary, "--ignore_all_rc_files", *request.startup_options]
            answer = self._call([*self._querier, *words])
        if answer.returncode not in (0, PARTIAL_ANSWER):
            raise RefusedError(answer, "what tags the tests have")
        return answer

    def test(
        self,
        request: Events,
        added: list[str],
        labels: list[str],
        follow: Callable[[Events], None] | None = None,
    ) -> tuple[int, Events]:
        """Run the user's command on these targets alone, in order. `follow` sees events early."""
        startup, command = self._selecting(request, labels)
        users = request.value(_EVENTS)
        file = request.workspace / users
        is_stream = file.is_relative_to("/dev") or (file.exists() and not file.is_file())
        # We wait for the file, so an upload that the user would not wait for could fail the run.
        is_awaited = users and request.value(_UPLOAD_MODE).lower() in ("", _WAIT)
        added = [*added, _WHOLE_FILE] if is_awaited else [*added, _WHOLE_FILE, _NO_UPLOADS]
        if not users or is_stream:  # which cannot be read back
            file = self._folder / "results"
            added.append(f"--{_EVENTS}={file}")
        tick = follow and _following(file, follow)
        status, _ = self._run([self._bazel, *startup, *command, *added], tick=tick)
        if users and is_stream and file.exists():
            (request.workspace / users).write_bytes(file.read_bytes())
        return status, Events(file)

    def _selecting(self, request: Events, labels: list[str]) -> tuple[list[str], list[str]]:
        """Give the startup options and the command, with `labels` for the user's patterns."""
        startup, command, lasting = self._line.startup, self._line.command, list[str]()
        if not request.value("target_pattern_file"):
            # Those that are `lasting` come from an rc file or a launcher.
            command, lasting = self._line.without_patterns(request.patterns, request.typed_options)
        # Each pattern is still given, and taken back at once, so that Bazel reports a bad one.
        listed = set(labels)
        patterns = []
        for pattern in request.patterns:
            if pattern not in listed:
                patterns += [pattern] if pattern.startswith("-") else [pattern, f"-{pattern}"]
        patterns += labels
        file = self._folder / "patterns"
        if not lasting and all("#" not in word and word == word.strip() for word in patterns):
            file.write_bytes(os.fsencode("".join(f"{pattern}\n" for pattern in patterns)))
            return startup, [*command, f"--target_pattern_file={file}"]
        # A pattern file cannot hold a # or join other patterns. A later config can do both.
        undone = [f"-{pattern}" for pattern in lasting if not pattern.startswith("-")]
        return self._followed_by(undone + patterns, command)

    def _followed_by(self, patterns: list[str], command: list[str]) -> tuple[list[str], list[str]]:
        """Give the startup options and the command, with patterns after those of any config."""
        file = self._folder / "patterns"
        file.write_bytes(os.fsencode(pattern_line(_CONFIG, patterns)))
        command = [*command, "--target_pattern_file=", f"--config={_CONFIG}"]
        return [f"--bazelrc={file}", *self._line.startup], command

    def _unreported(self) -> list[str]:
        """Give flags that keep a helper invocation out of the user's event files and services."""
        own = [f"--{option}={self._folder / option}" for option in (_EVENTS, "profile")]
        own += [f"--invocation_id={uuid.uuid4()}", _NO_UPLOADS, _WHOLE_FILE]
        return [*own, *(f"--{option}=" for option in _OTHER_EVENTS)]

    def _version(self) -> tuple[int, ...]:
        output = self._call([self._bazel, *self._line.startup, "version"]).stdout
        return version.parse(os.fsdecode(output).partition("Build label: ")[2])

    def _call(self, command: list[str]) -> Answer:
        streams = [self._folder / name for name in ("stdout", "stderr")]
        with streams[0].open("wb") as output, streams[1].open("wb") as errors:
            status, was_cancelled = self._run(command, [output.fileno(), errors.fileno()])
        if was_cancelled:
            raise Cancelled
        return subprocess.CompletedProcess(command, status, *map(Path.read_bytes, streams))

    def _run(
        self,
        command: list[str],
        streams: Sequence[int] = (),
        tick: Callable[[], None] | None = None,
    ) -> tuple[int, bool]:
        """Run Bazel to its end, passing signals on. Give its status, and if we were cancelled."""
        relay = Relay()
        if not (pid := relay.fork()):
            processes.prctl(processes.PR_SET_PDEATHSIG, signal.SIGTERM)  # in case we are killed
            for number, descriptor in enumerate(streams, 1):
                os.dup2(descriptor, number)
            launch.become(command[0], command, self._environ, None)
        while not (ended := relay.wait(_TICK if tick else 60)):
            if tick:
                tick()
        relay.close()
        return ended[pid], bool(relay.stopped_by)


def _following(file: Path, follow: Callable[[Events], None]) -> Callable[[], None]:
    """Give a function that passes new events to `follow`, ignoring those of an earlier run."""
    earlier, events = file.exists() and file.stat().st_mtime_ns, None

    def tick() -> None:
        nonlocal events
        if events or (file.exists() and file.stat().st_mtime_ns != earlier):
            events = events or Events(file)
            events.read_on()
            follow(events)

    return tick


def _loading_options(request: Events) -> list[str]:
    """Give a query the test's options, so that Bazel need not fetch and load again."""
    options = [word for word in request.options if not word.startswith(_NOT_FOR_QUERIES)]
    variables = []
    # Before Bazel 9, repository rules see --action_env, which a query does not take.
    is_recent = not request.version or request.version >= (9,)
    if not request.is_on("incompatible_repo_env_ignores_action_env", default=is_recent):
        variables = [entry for entry in request.values("action_env") if "=" in entry[1:]]
        if request.version[:1] != (7,):
            options = [f"--repo_env={entry}" for entry in variables] + options
    # This is how the client passes an rc line on. Of `common` lines, a command takes what it knows.
    lines = [f"--default_override=0:common:{_CONFIG}={word}" for word in ["--color=no", *options]]
    return [*lines, f"--config={_CONFIG}", *(f"--client_env={entry}" for entry in variables)]


def _remove_last(words: list[str], word: str) -> None:
    del words[max(position for position, each in enumerate(words) if each == word)]
