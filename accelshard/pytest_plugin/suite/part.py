"""Which of the suite's cases a run is to run: those of its shard, less those that have passed."""

from __future__ import annotations

import os
from collections import Counter

import pytest

from accelshard.base.errors import counted
from accelshard.pytest_driver.first_lease import collection_need
from accelshard.pytest_plugin.cases import parameters
from accelshard.pytest_plugin.cases.keep_together import is_only_for_xdist
from accelshard.pytest_plugin.suite.collection import Collection, node_id_of, shards_of
from accelshard.pytest_plugin.suite.run import Run
from accelshard.pytest_plugin.warning_count import warning_limit
from accelshard.results import folder
from accelshard.results.generated_ids import without_generated
from accelshard.results.journal import Retried
from accelshard.results.origin import Hardware
from accelshard.results.reuse import Reuse
from accelshard.results.sessions import Collected, Result
from accelshard.shards.split import blocks_of


class Part:
    def __init__(self, run: Run, recorded: dict[str, float]) -> None:
        self._run, self._recorded, self._reuse = run, recorded, None
        if not run.provenance:
            return
        devices = run.groups.devices if run.settings.need().count else []
        count = collection_need(run.settings, run.pool, devices).count
        hardware = Hardware.of([device for device in devices if device.usable][:count])
        run.journaling.add(hardware)
        if run.resumes:
            own = run.settings.results_file
            earlier = [path for path in folder.journal_files(os.path.dirname(own)) if path != own]
            position = run.runner.shard_index, run.runner.total_shards
            self._reuse = Reuse(
                folder.read_jobs(earlier), run.provenance.origin, hardware, position
            )
            if _has_coverage_threshold(run.config):
                run.say("--resume reuses nothing, since --cov-fail-under judges the whole run")
            for remark in self._reuse.remarks():
                run.say(remark)

    def names_in(self, collection: Collection) -> set[str]:
        own = self._of_shard(collection, self._shards_of(collection))
        return own.difference(self._done(collection, own))

    def adopt(self, collection: Collection, is_final: bool) -> set[str]:
        """Give the names of its cases, and tell the journal and the user of them."""
        run, shards = self._run, self._shards_of(collection)
        own = self._of_shard(collection, shards)
        done = self._done(collection, own)
        cases = [each for each in collection.cases if not each.is_dropped]
        if run.provenance and is_final:
            texts = {each.case.name: each.fingerprint or "" for each in cases}
            run.journaling.add(
                Collected.of(map(node_id_of, texts)), *parameters.entries(texts.__getitem__, shards)
            )
        left = own.difference(done)
        if self._reuse and is_final:
            self._announce(self._reuse, done, left.intersection(texts))
        return left

    def _announce(self, reuse: Reuse, done: dict[str, Result], left: set[str]) -> None:
        run, failed = self._run, reuse.must_pass
        if run.is_shard:
            failed = failed & reuse.selected_before.union(map(node_id_of, left))
        # One whose id is generated has another now, which only a merge can pair with it.
        failed = {name for name in failed if name in left or without_generated(name) == name}
        run.journaling.add(Retried(tests=tuple(sorted(failed))))
        if not done:
            run.say(f"--resume starts afresh: {len(left)} to run")
            return
        run.say(
            f"--resume goes on after {counted(len(done), 'case')}: {len(left)} to run, and only "
            "those are in this run's reports; `accelshard merge` has them all"
        )
        if warned := sum(result.session.warnings[name] for name, result in done.items()):
            run.say(f"their {counted(warned, 'warning')} are taken off --max-warnings")
            run.config.option.max_warnings = (warning_limit(run.config) or 0) - warned

    def _shards_of(self, collection: Collection) -> dict[str, int]:
        run = self._run
        if not run.is_shard or collection.is_retry:  # of failures that no other shard knows
            return {}
        total, unit = run.runner.total_shards, run.config.option.accelshard_shard_by
        return shards_of(collection, self._recorded, run.settings, total, unit)

    def _of_shard(self, collection: Collection, shards: dict[str, int]) -> set[str]:
        names = {each.case.name for each in collection.cases}
        if not self._run.is_shard or collection.is_retry:
            return names
        own = {name for name in names if shards.get(name, 0) == self._run.runner.shard_index}
        if self._reuse and (before := names & self._reuse.selected_before - own):
            own |= _with_tied(collection, before)
        return own

    def _done(self, collection: Collection, own: set[str]) -> dict[str, Result]:
        if not self._reuse or _has_coverage_threshold(self._run.config):
            return {}
        namesakes = Counter(node_id_of(each.case.name) for each in collection.cases)
        done = {
            name: result
            for each in collection.cases
            if (name := each.case.name) in own
            and namesakes[name] == 1
            and each.fingerprint is not None
            and (result := self._reuse.result_for(name, each.fingerprint, each.case.uses_snapshots))
        }
        again = _with_tied(collection, own.difference(done))
        return {name: result for name, result in done.items() if name not in again}


def _has_coverage_threshold(config: pytest.Config) -> bool:
    options = getattr(config.pluginmanager.get_plugin("_cov"), "options", None)
    return bool(options and options.cov_fail_under and not options.no_cov)


def _with_tied(collection: Collection, names: set[str]) -> set[str]:
    """Add the cases that these depend on, or share a file of snapshots with."""
    with_snapshots = {each.case.file for each in collection.cases if each.case.uses_snapshots}
    tied = []
    for case in (each.case for each in collection.cases):
        keys = [key for key in case.keep_together if not is_only_for_xdist(key)]
        if keys := keys + [case.file] * (case.file in with_snapshots):
            tied.append(case._replace(keep_together=tuple(keys)))
    blocks = ({case.name for case in block} for block in blocks_of(tied, "case"))
    return names.union(*(block for block in blocks if not names.isdisjoint(block)))
