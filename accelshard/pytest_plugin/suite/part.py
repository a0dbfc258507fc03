"""Which of the suite's cases a run is to run: those of its shard, less those that have passed."""

from __future__ import annotations

import os
from collections import Counter

from accelshard.base.errors import counted
from accelshard.pytest_driver.first_lease import collection_need
from accelshard.pytest_plugin.cases import parameters
from accelshard.pytest_plugin.cases.keep_together import is_only_for_xdist
from accelshard.pytest_plugin.suite.collection import Collection, node_id_of, shards_of
from accelshard.pytest_plugin.suite.run import Run
from accelshard.results import folder
from accelshard.results.journal import Retried
from accelshard.results.origin import Hardware
from accelshard.results.reuse import Reuse
from accelshard.results.sessions import Collected
from accelshard.shards.split import blocks_of


class Part:
    def __init__(self, run: Run, recorded: dict[str, float]) -> None:
        self._run, self._recorded, self._reuse = run, recorded, None
        if not run.keeping:
            return
        devices = run.groups.devices if run.settings.need().count else []
        count = collection_need(run.settings, run.pool, devices).count
        hardware = Hardware.of([device for device in devices if device.usable][:count])
        run.journaling.add(hardware)
        if run.resumes:
            own = run.settings.results_file
            earlier = [path for path in folder.journal_files(os.path.dirname(own)) if path != own]
            position = run.runner.shard_index, run.runner.total_shards
            self._reuse = Reuse(folder.read_jobs(earlier), run.keeping.origin, hardware, position)
            for remark in self._reuse.remarks():
                run.say(remark)

    def names_in(self, collection: Collection) -> set[str]:
        own = self._of_shard(collection, self._shards_of(collection))
        return own - self._done(collection, own)

    def adopt(self, collection: Collection, is_final: bool) -> set[str]:
        """Give the names of its cases, and tell the journal and the user of them."""
        run, shards = self._run, self._shards_of(collection)
        own = self._of_shard(collection, shards)
        done = self._done(collection, own)
        cases = [each for each in collection.cases if not each.is_dropped]
        if run.keeping and is_final:
            texts = {each.case.name: each.fingerprint or "" for each in cases}
            run.journaling.add(
                Collected.of(map(node_id_of, texts)), *parameters.entries(texts.__getitem__, shards)
            )
        if self._reuse and is_final:
            left = (own - done).intersection(texts)
            failed = sorted(self._reuse.failures.intersection(map(node_id_of, left)))
            run.journaling.add(Retried(tests=tuple(failed)))
            start = f"resumes after {counted(len(done), 'case')}" if done else "starts afresh"
            failing = f", of which {len(failed)} failed before" if failed else ""
            run.say(f"--resume {start}: {len(left)} to run{failing}")
        return own - done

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

    def _done(self, collection: Collection, own: set[str]) -> set[str]:
        if not self._reuse:
            return set()
        namesakes = Counter(node_id_of(each.case.name) for each in collection.cases)
        done = {
            name
            for each in collection.cases
            if (name := each.case.name) in own
            and namesakes[name] == 1
            and each.fingerprint is not None
            and self._reuse.is_done(name, each.fingerprint)
        }
        return done - _with_tied(collection, own - done)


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
