"""Sorting a suite into batches of tests with one need each.

Bazel picks the order within an invocation, and a test that queues there spends its timeout. So
each need gets an invocation of its own, with as many jobs as the devices hold, widest first.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from accelshard.bazel import filters
from accelshard.bazel.host import Host, architectures
from accelshard.bazel.vocabulary import CPU_TAGS, MULTI_GPU_TAGS, requirement_of
from accelshard.errors import Error
from accelshard.pool.placement import Demand
from accelshard.pool.request import ALL, variable_for
from accelshard.rules.file import NEED_SETTINGS
from accelshard.rules.rules import Need, Rules
from accelshard.run.settings import resolve

_MACRO_TAG = "accelshard:"  # accelerator_test repeats its settings as accelshard:gpus=2


class _LeftOutError(Exception):
    pass


@dataclass
class Batch:
    rules: str  # as the wrapper gets them
    demand: Demand | None  # None: no lease
    labels: list[str] = field(default_factory=list)

    @property
    def weight(self) -> tuple[int, int]:
        return (self.demand.count, max(self.demand.shares.values())) if self.demand else (0, 0)


class Plan:
    def __init__(self, host: Host, tests: dict[str, list[str]]) -> None:
        self._host = host
        self._batches: dict[str, Batch] = {}
        self._known: dict[object, Batch] = {}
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
        need = host.rules.need_of(label)
        kind = (tuple(tags), tuple(need.items()))
        if kind not in self._known:
            self._known[kind] = self._new_batch(tags, need)
        batch = self._known[kind]
        for rule in host.rules.exclusions_for(
            label, batch.demand.candidates if batch.demand else []
        ):
            if not rule.cases:
                raise _LeftOutError(f"excluded: {rule.reason}")
        return batch

    def _new_batch(self, tags: list[str], configured: dict[str, str]) -> Batch:
        host = self._host
        pairs = [tag.removeprefix(_MACRO_TAG).partition("=") for tag in tags if _MACRO_TAG in tag]
        macro = {key: value for key, _, value in pairs if key in NEED_SETTINGS}
        stated = configured | macro
        need = self._need_from_tags(tags, stated) | stated
        rules = Rules()
        rules.context, rules.needs = host.rules.context, [Need(settings=need)]
        environ = host.environ | {variable_for(key): value for key, value in macro.items()}
        request = resolve({}, environ, rules)
        if request.gpus == 0 or not (host.devices or request.mandatory):
            return self._batch(need | {"gpus": "0"}, None)
        devices = host.devices
        for tag in tags:
            if requirement := requirement_of(tag):
                devices = [device for device in devices if host.admits(requirement, device)]
                if not devices and requirement.gpus + len(host.devices):
                    raise _LeftOutError(f"no device here meets the tag {tag}")
        try:
            demand = Demand(request, devices)
        except Error as error:
            raise _LeftOutError(error.cause) from None
        if demand.count < 2 and set(tags) & set(MULTI_GPU_TAGS) and need.get("gpus") == "all":
            raise _LeftOutError(
                "the test needs several devices, and this host or ACCELSHARD_GPUS gives 1"
            )
        context: dict[str, object] = {"archs": architectures(demand.candidates)}
        if request.gpus == ALL:
            context["all"] = demand.count
        # A GPU is mandatory from here on, in case the driver vanishes.
        return self._batch({"gpus": "1"} | need, demand, **context)

    def _need_from_tags(self, tags: list[str], stated: dict[str, str]) -> dict[str, str]:
        if "gpus" in stated:
            return {}
        counts = [
            r.gpus for tag in tags if tag not in MULTI_GPU_TAGS and (r := requirement_of(tag))
        ]
        count = max(counts, default=0)
        if set(tags) & set(CPU_TAGS) and not count:
            return {"gpus": "0"}
        if count > 1 or set(tags) & set(MULTI_GPU_TAGS):
            need = self._host.multi_gpu_need() | ({"gpus": str(count)} if count > 1 else {})
            return {"gpus": need["gpus"]} if "memory" in stated else need
        return {"gpus": "1"} if count else {}

    def _batch(self, need: dict[str, str], demand: Demand | None, **context: object) -> Batch:
        # One spelling a need, so that equal needs share a batch and a cache key.
        spelled = {key: {"true": "1", "false": "0"}.get(text, text) for key, text in need.items()}
        settings = {
            k: text for k, text in sorted(spelled.items()) if (k, text) != ("exclusive", "0")
        }
        rules = self._host.rules.encode([Need(settings=settings)], **context)
        return self._batches.setdefault(rules, Batch(rules, demand))
