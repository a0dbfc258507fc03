"""What Bazel, or `accelshard exec --shards`, asks of this pytest through its variables."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from accelshard.base.errors import Error
from accelshard.merging.shard import TOGETHER
from accelshard.wrapper.inherited import InheritedLease

_SHARD_VARIABLES = (
    "TEST_TOTAL_SHARDS",
    "TEST_SHARD_STATUS_FILE",
    "GTEST_SHARD_INDEX",
    "GTEST_TOTAL_SHARDS",
    "GTEST_SHARD_STATUS_FILE",
    "XML_OUTPUT_FILE",
)


@dataclass(frozen=True)
class Runner:
    """The test runner's variables, read once into typed values."""

    shard_index: int
    total_shards: int
    status_file: str
    is_taken: bool  # another framework follows the protocol, and has started this pytest
    shard_folder: str  # if a wrapper will merge this shard's reports
    has_siblings: bool  # which one top process runs, and whose files it merges
    keeps_results: bool  # in a results folder
    test_filter: str
    fails_fast: bool
    xml_file: str
    outputs_folder: str
    tmpdir: str

    @staticmethod
    def of(environ: dict[str, str]) -> Runner:
        index, total = "0", "1"
        if environ.get("TEST_TOTAL_SHARDS"):
            index, total = environ.get("TEST_SHARD_INDEX", "0"), environ["TEST_TOTAL_SHARDS"]
        if not (index.isdecimal() and total.isdecimal() and int(index) < int(total)):
            raise Error(
                f"TEST_SHARD_INDEX={index} is not a shard of TEST_TOTAL_SHARDS={total}",
                "count the shards from 0",
            )
        status_file = environ.get("TEST_SHARD_STATUS_FILE", "")
        is_taken = os.path.isfile(status_file) and not os.path.getsize(status_file)  # never by us
        lease = InheritedLease.of(environ)
        folder = lease.journals if lease and lease.is_merged and not is_taken else ""
        return Runner(
            shard_index=int(index),
            total_shards=int(total),
            status_file=status_file,
            is_taken=is_taken,
            shard_folder=folder,
            has_siblings=bool(folder) and os.path.exists(os.path.join(folder, TOGETHER)),
            keeps_results=bool(lease and lease.results_file),
            test_filter=environ.get("TESTBRIDGE_TEST_ONLY", "").strip(),
            fails_fast=environ.get("TESTBRIDGE_TEST_RUNNER_FAIL_FAST") == "1",
            xml_file=environ.get("XML_OUTPUT_FILE", ""),
            outputs_folder=environ.get("TEST_UNDECLARED_OUTPUTS_DIR", ""),
            tmpdir=environ.get("TEST_TMPDIR", ""),
        )

    def has_to_itself(self, path: str) -> bool:
        """Say whether the user, or Bazel, seems to have given this shard a path of its own."""
        folders = filter(None, [self.outputs_folder, self.tmpdir])
        if any(path.startswith(f"{folder}/") for folder in folders):
            return True
        # The start of an absolute path often holds a job's or a runner's number.
        steps = Path(path).parts[-2:] if os.path.isabs(path) else Path(path).parts
        return bool(re.search(rf"(?<!\d){self.shard_index}(?!\d)", "/".join(steps)))

    def hide_from_children(self, config: pytest.Config) -> None:
        """Hide the runner's variables from any suite that a case starts: it would drop cases."""
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        patch.delenv("TEST_PREMATURE_EXIT_FILE", raising=False)  # googletest would remove the file
        if self.test_filter:
            patch.delenv("TESTBRIDGE_TEST_ONLY")
            # The wrapper joins the filter to the exclusions, which do hold for children.
            selected, _, dropped = os.environ.get("GTEST_FILTER", "").partition("-")
            if selected == self.test_filter.partition("-")[0] and dropped:
                patch.setenv("GTEST_FILTER", f"*-{dropped}")
        if "TEST_TOTAL_SHARDS" in os.environ:
            for name in _SHARD_VARIABLES:
                patch.delenv(name, raising=False)
            self.show_index_to_cases(config)

    def show_index_to_cases(self, config: pytest.Config) -> None:
        """Put the shard's index in os.environ, but not in the environment that a child inherits."""
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        patch.setenv("TEST_SHARD_INDEX", str(self.shard_index))
        os.unsetenv("TEST_SHARD_INDEX")
