"""What Bazel, or `accelshard exec --shards`, asks of this pytest through its variables."""

from __future__ import annotations

from dataclasses import dataclass

from accelshard.errors import Error


@dataclass(frozen=True)
class Runner:
    shard_index: int
    total_shards: int
    status_file: str
    test_filter: str
    fails_fast: bool
    xml_file: str
    premature_exit_file: str
    outputs_folder: str

    @staticmethod
    def of(environ: dict[str, str]) -> Runner:
        index = environ.get("TEST_SHARD_INDEX", "0")
        total = environ.get("TEST_TOTAL_SHARDS") or "1"
        if not (index.isdecimal() and total.isdecimal() and int(index) < int(total)):
            raise Error(
                f"TEST_SHARD_INDEX={index} is not a shard of TEST_TOTAL_SHARDS={total}",
                "count the shards from 0",
            )
        return Runner(
            shard_index=int(index),
            total_shards=int(total),
            status_file=environ.get("TEST_SHARD_STATUS_FILE", ""),
            test_filter=environ.get("TESTBRIDGE_TEST_ONLY", "").strip(),
            fails_fast=environ.get("TESTBRIDGE_TEST_RUNNER_FAIL_FAST") == "1",
            xml_file=environ.get("XML_OUTPUT_FILE", ""),
            premature_exit_file=environ.get("TEST_PREMATURE_EXIT_FILE", ""),
            outputs_folder=environ.get("TEST_UNDECLARED_OUTPUTS_DIR", ""),
        )
