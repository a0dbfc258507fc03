"""What an invocation of Bazel says in its build events."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from accelshard.bazel import version
from accelshard.wrapper.plan_file import canonical
from accelshard.wrapper.planned import RETRY_WARNING


def from_bazel(text: str) -> str:
    """Decode text that Bazel, which holds UTF-8 as Latin-1, may have printed as Latin-1."""
    try:
        return text.encode("latin-1").decode()
    except UnicodeError:
        return text


def label_from_bazel(text: str) -> str:
    return canonical(from_bazel(text))


class Events:
    def __init__(self, path: Path) -> None:
        self.is_complete = False
        self.version: tuple[int, ...] = ()  # none: a build from source
        self.workspace = Path()
        self.working_directory = Path()
        self.output_base = Path()
        self.binary = ""  # Bazel itself, behind any launcher
        self.startup_options: list[str] = []
        self.options: list[str] = []  # with rc files and configs expanded
        self.patterns: list[str] = []
        self.targets: list[str] = []  # what the patterns and the filters select
        self.results: dict[str, str] = {}
        self.retried: set[str] = set()  # under --retry-oom, perhaps in the run that was cached
        # An invocation that was refused or interrupted leaves no file, or half a line.
        with suppress(OSError, ValueError), path.open(encoding="utf-8") as lines:
            for line in lines:
                self._note(json.loads(line))

    def _note(self, event: dict[str, Any]) -> None:
        [(kind, subject)] = event["id"].items()
        self.is_complete |= "finished" in event
        if started := event.get("started"):
            self.version = version.parse(started.get("buildToolVersion", ""))
            self.workspace = Path(from_bazel(started.get("workspaceDirectory", "")))
            self.working_directory = Path(from_bazel(started.get("workingDirectory", "")))
        elif command_line := event.get("unstructuredCommandLine"):
            self.binary = _last_value(_texts(command_line, "args"), "binary_path")
        elif parsed := event.get("optionsParsed"):
            self.options = _texts(parsed, "cmdLine")
            self.startup_options = _texts(parsed, "explicitStartupOptions")
            self.output_base = Path(*_values(_texts(parsed, "startupOptions"), "output_base"))
        elif kind == "pattern":
            self.patterns = _texts(subject, "pattern")
            children = [child.get("targetConfigured") for child in event.get("children", [])]
            self.targets = [label_from_bazel(child["label"]) for child in children if child]
        elif kind == "targetCompleted" and event.get("aborted", {}).get("reason") == "SKIPPED":
            self._note_result(subject, "SKIPPED")
        elif any(map(_warns_of_retry, event.get("testResult", {}).get("testActionOutput", ()))):
            self.retried.add(label_from_bazel(subject["label"]))
        elif "testSummary" in event:
            self._note_result(subject, event["testSummary"].get("overallStatus", "NO_STATUS"))

    def _note_result(self, subject: dict[str, str], result: str) -> None:
        if "aspect" not in subject:
            self.results[label_from_bazel(subject["label"])] = result

    def values(self, option: str) -> list[str]:
        return _values(self.options, option)

    def value(self, option: str) -> str:
        return _last_value(self.options, option)

    def is_on(self, switch: str, *, default: bool = False) -> bool:
        given = [word for word in self.options if word in (f"--{switch}", f"--no{switch}")]
        return given[-1] == f"--{switch}" if given else default


def _warns_of_retry(output: dict[str, str]) -> bool:
    """Say whether a test's output warns of a retry. One in a remote cache cannot be read."""
    if output.get("name") == "test.warnings":
        with suppress(OSError):
            path = unquote(from_bazel(output.get("uri", ""))).removeprefix("file://")
            return RETRY_WARNING.encode() in Path(path).read_bytes()
    return False


def _texts(message: dict[str, list[str]], field: str) -> list[str]:
    return [from_bazel(text) for text in message.get(field, [])]


def _values(words: list[str], option: str) -> list[str]:
    prefix = f"--{option}="
    return [word.removeprefix(prefix) for word in words if word.startswith(prefix)]


def _last_value(words: list[str], option: str) -> str:
    values = _values(words, option)
    return values[-1] if values else ""
