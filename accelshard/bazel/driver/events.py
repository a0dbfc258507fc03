"""What an invocation of Bazel says in its build events."""

from __future__ import annotations

import json
import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from accelshard.bazel import version
from accelshard.devices.masks import mask_variables
from accelshard.wrapper.plan_file import canonical

WARNINGS = "test.warnings"
_OUR_VARIABLE = re.compile(rf"=?(ACCELSHARD_\w+|{'|'.join(mask_variables())})\b")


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
        self.typed_options: set[str] = set()  # the explicit ones, each with its value, as typed
        self.patterns: list[str] = []
        self.targets: list[str] = []  # what the patterns and the filters select
        self.results: dict[str, str] = {}
        self.xml_files: dict[tuple[str, int], Path] = {}  # those on this host, by test and shard
        self._exec_root = Path()
        self._output_folders: dict[str, str] = {}  # by configuration
        # By shard and run, the id of the last attempt and the address of its warnings, if any.
        self._warned: dict[str, tuple[dict[str, Any], str]] = {}
        self._summaries: dict[str, dict[str, Any]] = {}
        self._path, self._bytes_read = path, 0
        self.read_on()

    def read_on(self) -> None:
        """Read the events that were added. Bazel may have left no file, or half a line."""
        with suppress(OSError, ValueError), self._path.open("rb") as lines:
            lines.seek(self._bytes_read)
            for line in lines:
                if line.strip():
                    self._note(json.loads(line))
                self._bytes_read += len(line)

    def reported(self, apart_from: Container[str] = ()) -> dict[str, str]:
        results = ((label, word) for label, word in self.results.items() if label not in apart_from)
        return {label: word.lower() for label, word in results if word != "NO_STATUS"}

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
        elif subject.get("commandLineLabel") == "original":
            sections = event.get("structuredCommandLine", {}).get("sections", ())
            listed = [o for each in sections for o in each.get("optionList", {}).get("option", ())]
            self.typed_options = {from_bazel(each.get("combinedForm", "")) for each in listed}
        elif kind == "workspace":
            self._exec_root = Path(
                from_bazel(event.get("workspaceInfo", {}).get("localExecRoot", ""))
            )
        elif kind == "configuration":
            self._output_folders[subject["id"]] = event.get("configuration", {}).get("mnemonic", "")
        elif kind == "pattern" and not (self.patterns and "aborted" in event):  # as a bad one has
            self.patterns = _texts(subject, "pattern")
            children = [child.get("targetConfigured") for child in event.get("children", [])]
            self.targets = [label_from_bazel(child["label"]) for child in children if child]
        elif kind == "targetCompleted" and event.get("aborted", {}).get("reason") == "SKIPPED":
            self._note_result(subject, "SKIPPED")
        elif "testResult" in event:
            outputs = event["testResult"].get("testActionOutput", ())
            key = json.dumps(subject | {"attempt": 0})
            self._warned.pop(key, None)
            for output in outputs:
                if output.get("name") == WARNINGS:
                    self._warned[key] = subject, output.get("uri", "")
                elif output.get("name") == "test.xml" and (file := _local(output.get("uri", ""))):
                    shard = subject.get("shard", 1) - 1
                    self.xml_files[label_from_bazel(subject["label"]), shard] = file
        elif "testSummary" in event:
            self._summaries[subject["label"]] = event["testSummary"]
            self._note_result(subject, event["testSummary"].get("overallStatus", "NO_STATUS"))

    def _note_result(self, subject: dict[str, str], result: str) -> None:
        if "aspect" not in subject:
            self.results[label_from_bazel(subject["label"])] = result

    def read_warnings(self) -> tuple[dict[str, str], set[str]]:
        """Give each test's warnings, cached ones too, and the tests whose file is out of reach."""
        texts: dict[str, str] = {}
        lost = set()
        for result, address in self._warned.values():
            label = label_from_bazel(result["label"])
            try:
                file = _local(address) or self._logs_of(result) / WARNINGS
                texts[label] = f"{texts.get(label, '')}\n{file.read_text(errors='replace')}"
            except OSError:
                lost.add(label)
        return texts, lost

    def _logs_of(self, result: dict[str, Any]) -> Path:
        """Find a result's folder, where the events name its files only by their digests."""
        repository, _, name = label_from_bazel(result["label"]).lstrip("@").partition("//")
        summary, steps = self._summaries.get(result["label"], {}), []
        if shards := summary.get("shardCount", 0):
            steps.append(f"shard_{result['shard']}_of_{shards}")
        if (runs := summary.get("runCount", 1)) > 1:
            steps.append(f"run_{result['run']}_of_{runs}")
        configuration = self._output_folders.get(result["configuration"]["id"], "")
        logs = self._exec_root / "bazel-out" / configuration / "testlogs"
        package = repository and f"external/{repository}", *name.split(":", 1)
        return logs.joinpath(*package, "_".join(steps))

    def values(self, option: str) -> list[str]:
        return _values(self.options, option)

    def value(self, option: str) -> str:
        return _last_value(self.options, option)

    def test_env(self) -> dict[str, str | None]:
        """Give the variables that flags set for tests. None: it is passed on by name."""
        for_all = [each for each in self.values("action_env") if _OUR_VARIABLE.match(each)]
        variables: dict[str, str | None] = {}
        for entry in for_all + self.values("test_env"):
            name, equals, value = entry.partition("=")
            if name:
                variables[name] = value if equals else None
            else:  # `=NAME` takes it back
                variables.pop(value, None)
        return variables

    def is_on(self, switch: str, *, default: bool = False) -> bool:
        given = [word for word in self.options if word in (f"--{switch}", f"--no{switch}")]
        return given[-1] == f"--{switch}" if given else default


def _local(address: str) -> Path | None:
    path = unquote(from_bazel(address))
    return Path(path.removeprefix("file://")) if path.startswith("file://") else None


def _texts(message: dict[str, list[str]], field: str) -> list[str]:
    return [from_bazel(text) for text in message.get(field, [])]


def _values(words: list[str], option: str) -> list[str]:
    prefix = f"--{option}="
    return [word.removeprefix(prefix) for word in words if word.startswith(prefix)]


def _last_value(words: list[str], option: str) -> str:
    values = _values(words, option)
    return values[-1] if values else ""
