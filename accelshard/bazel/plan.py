"""Sorting a suite into batches of tests with one need each.

Bazel picks the order within an invocation, and a test that queues there spends its timeout. So
each need gets an invocation of its own, with as many jobs as the devices hold, widest first.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from accelshard.bazel import filters
from accelshard.bazel.host import Host, architectures
from accelshard.devices.device import Device
from accelshard.errors import Error
from accelshard.needs.need import ALL, Need
from accelshard.needs.resolver import resolve
from accelshard.needs.tags import MULTI_GPU_TAGS, implied_need, macro_need, meaning_of
from accelshard.pool.placement import Ticket, ticket_for
from accelshard.rules.rules import NeedRule, Rules, encode_rules


class _LeftOutError(Exception):
    pass


@dataclass
class Batch:
    rules: str  # as the wrapper gets them
    ticket: Ticket | None  # None: no lease
    labels: list[str] = field(default_factory=list)

    @property
    def weight(self) -> tuple[int, int]:
        return (self.ticket.count, max(self.ticket.acceptable.values())) if self.ticket else (0, 0)


class Plan:
    def __init__(self, host: Host, tests: dict[str, list[str]]) -> None:
        self._host = host
        self._batches: dict[str, Batch] = {}
        self._known: dict[tuple[tuple[str, ...], Need], Batch] = {}
        self._preset_filters = [
            filters.hardware_filter(host, config)
            for config in (filters.CONFIGS[:2] if host.devices else ["cpu"])
            if host.choices.preset and not filters.obstacle(host, config)
        ]
        self.left_out: dict[str, list[str]] = {}  # by reason
        for label, tags in sorted(tests.items()):
            try:
                self._batch_for(label, tags).labels.append(label)
            except _LeftOutError as reason:
                self.left_out.setdefault(str(reason), []).append(label)
        batches = [batch for batch in self._batches.values() if batch.labels]
        self.batches = sorted(batches, key=lambda batch: batch.weight, reverse=True)

    def _batch_for(self, label: str, tags: list[str]) -> Batch:
        host = self._host
        if not filters.passes(tags, host.tags):
            raise _LeftOutError(f"filtered by the project's tags {','.join(host.tags)}")
        if host.choices.preset and not any(filters.passes(tags, f) for f in self._preset_filters):
            raise _LeftOutError(f"not selected on this host by --preset {host.choices.preset}")
        kind = (tuple(tags), host.rules.need_of(label))
        if kind not in self._known:
            self._known[kind] = self._new_batch(label, tags)
        batch = self._known[kind]
        candidates = batch.ticket.candidates(host.devices) if batch.ticket else []
        for rule in host.rules.exclusions_for(label, candidates):
            if not rule.cases:
                raise _LeftOutError(f"excluded: {rule.reason}")
        return batch

    def _new_batch(self, label: str, tags: list[str]) -> Batch:
        host = self._host
        macro = macro_need(tags)
        declared = resolve(
            marker=macro,
            file=host.rules.need_of(label),
            tag=implied_need(tags, host.multi_gpu_need()),
        )
        # As the wrapper will see it: the macro sets the target's variables, which beat the run's.
        need = host.settings.replace(
            variable=macro.over(host.settings.variable), rules=self._rules_stating(declared)
        ).need()
        if need.count == 0 or not (host.devices or need.is_mandatory):
            return self._batch(Need(gpus=0), None)
        try:
            ticket = ticket_for(need, self._devices_meeting(tags))
        except Error as error:
            raise _LeftOutError(error.cause) from None
        if ticket.count < 2 and declared.gpus == ALL and set(tags) & set(MULTI_GPU_TAGS):
            raise _LeftOutError(
                "the test needs several devices, and this host or ACCELSHARD_GPUS gives 1"
            )
        # A GPU is mandatory from here on, in case the driver vanishes.
        return self._batch(declared.replace(gpus=declared.count), ticket, need.gpus == ALL)

    def _devices_meeting(self, tags: list[str]) -> list[Device]:
        host = self._host
        devices = host.devices
        for tag in tags:
            if meaning := meaning_of(tag):
                devices = [device for device in devices if host.admits(meaning, device)]
                if not devices and (meaning.gpus or host.devices):
                    raise _LeftOutError(f"no device here meets the tag {tag}")
        return devices

    def _rules_stating(self, need: Need) -> Rules:
        return self._host.rules.replace(needs=(NeedRule(need=need),))

    def _batch(self, declared: Need, ticket: Ticket | None, says_all: bool = False) -> Batch:
        rules = self._rules_stating(declared)
        if ticket:
            archs = architectures(ticket.candidates(self._host.devices))
            rules = rules.replace(archs=archs, all=ticket.count if says_all else 0)
        encoded = encode_rules(rules)
        return self._batches.setdefault(encoded, Batch(encoded, ticket))
