"""What an invocation of Bazel says in its build events."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any


class Events:
    def __init__(self, path: Path) -> None:
        self.workspace = ""
        self.execution_root = ""
        self.is_complete = False
        self.options: list[str] = []  # with rc files and configs expanded
        self.patterns: list[str] = []
        self.tests: dict[str, list[str]] = {}  # each with its tags
        self.results: dict[str, str] = {}
        # An invocation that was refused or interrupted leaves no file, or half a line.
        with suppress(FileNotFoundError, ValueError), path.open(encoding="utf-8") as lines:
            for line in lines:
                self._note(json.loads(line))

    def _note(self, event: dict[str, Any]) -> None:
        [(kind, subject)] = event["id"].items()
        self.is_complete |= "finished" in event
        if "started" in event:
            self.workspace = event["started"].get("workspaceDirectory", "")
        elif "workspaceInfo" in event:
            self.execution_root = event["workspaceInfo"].get("localExecRoot", "")
        elif "optionsParsed" in event:
            self.options = event["optionsParsed"].get("cmdLine", [])
        elif kind == "pattern":
            self.patterns = subject.get("pattern", [])
        elif "testSize" in event.get("configured", {}) and "aspect" not in subject:
            self.tests[subject["label"]] = event["configured"].get("tag", [])
        elif kind == "targetCompleted" and event.get("aborted", {}).get("reason") == "SKIPPED":
            self.results[subject["label"]] = "SKIPPED"
        elif "testSummary" in event:
            self.results[subject["label"]] = event["testSummary"].get("overallStatus", "NO_STATUS")

    def values(self, option: str) -> list[str]:
        prefix = f"--{option}="
        return [word.removeprefix(prefix) for word in self.options if word.startswith(prefix)]

    def value(self, option: str) -> str:
        return ["", *self.values(option)][-1]
