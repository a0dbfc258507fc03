"""The machine that Bazel's tests will run on, and the project's settings for it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from accelshard.base.errors import Error
from accelshard.bazel.presets import PRESETS, Preset
from accelshard.bazel.rcfiles import workspace_root
from accelshard.bazel.repositories import with_module_names
from accelshard.devices import Device, DriverError
from accelshard.devices.masks import mask_variables
from accelshard.devices.simulation import simulate
from accelshard.needs import ALL, UNSTATED, Need
from accelshard.needs.spelling import parse_need
from accelshard.needs.tags import TagMeaning
from accelshard.pool import Pool, check_min_devices
from accelshard.pool.capacity import job_count, most_at_once
from accelshard.pool.placement import Ticket, grouped, ticket_for, widest
from accelshard.rules import Exclusion, Rules, encode_rules, project_rules
from accelshard.rules.file import parse_tags
from accelshard.wrapper.settings import SETTING_VARIABLES, read_settings, variable_for


@dataclass(frozen=True)
class Choices:
    """The options that `tags`, `bazelrc` and `bazel` share, as typed."""

    settings: dict[str, str] = field(default_factory=dict)
    preset: str | None = None
    capability: str | None = None
    tags: tuple[str, ...] = ()
    remote: bool = False


class Host:
    def __init__(self, choices: Choices, environ: dict[str, str]) -> None:
        self.choices = choices
        self.rules = project_rules()
        # Refuse oversized rules before anything is printed. Needs travel only in a bazelrc.
        encode_rules(self.rules.replace(needs=()))
        self.preset = PRESETS[choices.preset] if choices.preset else Preset()
        self.tags = [*self.rules.tags, *parse_tags(list(choices.tags), "--tags")]
        self.settings = read_settings(choices.settings, environ, self.rules)
        self.under_bazel_run = "BUILD_WORKSPACE_DIRECTORY" in environ
        self.wrapper = ""  # in place of this installation's, to judge a file that another wrote
        self._environ = environ
        self.capability = 0
        if choices.capability is not None:
            stated = parse_need({"min-capability": choices.capability}, lambda _: "--capability")
            self.capability = stated.min_capability
        self.driver_fault = ""  # one that ACCELSHARD_GPUS=0 let pass
        self.found = found = self._find_devices()
        self.devices = [device for device in found if device.usable]
        self.is_described = bool(self.capability) and not self.devices
        if self.is_described:
            self.devices = [Device(id="worker", vendor="nvidia", arch=f"sm{self.capability}")]
        check_min_devices(self.settings.pool, self.devices if self.choices.remote else found)
        if self.capability and not any(device.capability for device in self.devices):
            raise Error("--capability: these devices have no compute capability", "leave it out")

    def _find_devices(self) -> list[Device]:
        pool = self.settings.pool
        if self.choices.remote:
            if not (pool.simulate or self.capability):
                raise Error(
                    "--remote: the workers are unknown",
                    "describe the workers, as in --simulate 4xh100",
                )
            return simulate(pool.simulate) if pool.simulate else []
        try:
            devices = Pool(pool).devices(fresh=True)
        except DriverError as error:
            if not pool.does_without_driver:
                raise
            self.driver_fault = error.cause
            return []
        if any(device.faulty for device in devices) and not pool.does_without_driver:
            ticket_for(UNSTATED, devices)  # with every device bad, say why; it is no CPU host
        return devices

    @cached_property
    def rules_for_tests(self) -> Rules:
        """The rules, less other hardware's exclusions, which must not change the cache key."""
        rules = self.rules.replace(exclusions=tuple(filter(self._may_hold, self.rules.exclusions)))
        return with_module_names(rules, root) if (root := workspace_root()) else rules

    def _may_hold(self, exclusion: Exclusion) -> bool:
        if self.is_described:  # the workers may be any NVIDIA GPU
            archs = [arch for arch in exclusion.archs if arch.startswith("sm")]
            return exclusion.holds_on([self.devices[0].replace(arch=a) for a in ["", *archs]])
        return exclusion.holds_on(self.devices)

    @property
    def variables_for_tests(self) -> dict[str, str]:
        """The settings to pass on. Remote workers get none of this host's own."""
        names = set(self.settings.as_typed)
        if self.choices.remote:
            names = set(map(variable_for, self.choices.settings)) - {"ACCELSHARD_SIMULATE"}
        names.discard("ACCELSHARD_MIN_DEVICES")  # checked here, and kept out of the cache key
        return {name: text for name, text in self.settings.as_typed.items() if name in names}

    @property
    def runs_count(self) -> int | None:
        """The number of devices that is set for the whole run, if any is."""
        return self.settings.variable.gpus

    def inherited(self, names: list[str]) -> dict[str, str]:
        return {name: self._environ[name] for name in names if name in self._environ}

    def is_hidden_by(self, masks: dict[str, str]) -> bool:
        """Say whether a test's own variables would hide every device from it."""
        if not self.devices:  # then only a mask that would hide them on any host counts
            given = {masks[name] for name in mask_variables() if name in masks}
            return "CUDA_VISIBLE_DEVICES" in masks and given <= {"", "-1", "NoDevFiles"}
        pool = self.settings.pool
        return bool(masks) and Pool(pool.replace(masks=pool.masks | masks)).is_hidden()

    @property
    def masks_for_tests(self) -> dict[str, str]:
        masks = {} if self.choices.remote else self.settings.pool.masks
        return {name: masks[name] for name in mask_variables() if name in masks}

    def choosing(self, choices: Choices) -> Host:
        return Host(choices, self._environ)

    def as_tests_see_it(self, test_env: dict[str, str]) -> Host:
        """Give this host with the masks and settings of the user's own --test_env applied."""
        # Paths there are those of the tests' sandbox or worker.
        known = {*mask_variables(), *SETTING_VARIABLES}
        known -= {"ACCELSHARD_STATE_DIR", "ACCELSHARD_SYSROOT"}
        if changes := {name: value for name, value in test_env.items() if name in known}:
            environ = self._environ | self.settings.as_typed | changes
            own = {k: v for k, v in self.choices.settings.items() if variable_for(k) not in known}
            return Host(replace(self.choices, settings=own), environ)
        return self

    @property
    def main_devices(self) -> list[Device]:
        """The commonest vendor's devices: a config has one filter, and the wrapper sees no tags."""
        return max(grouped(self.devices, "vendor"), key=len, default=[])

    def devices_for(self, config: str | None) -> list[Device]:
        return [] if config == "cpu" else self.main_devices

    @property
    def width(self) -> int:
        return widest(self.devices)

    def admits(self, meaning: TagMeaning, device: Device) -> bool:
        if self.capability and device.capability:
            device = device.replace(arch=f"sm{self.capability}")
        if self.preset.only_means_at_least:
            meaning = replace(meaning, exactly=False)
        return meaning.admits(device)

    def ticket(self, need: Need, devices: list[Device]) -> Ticket | None:
        return ticket_for(need, devices) if devices and need.count else None

    def jobs(self, ticket: Ticket | None, limit: int) -> int:
        most = most_at_once(ticket, self.devices) if ticket else None
        return job_count(most, limit or self.rules.jobs, self.settings.pool.sysroot)

    def multi_gpu_need(self) -> Need:
        """Give the need of a multi-GPU test that does not say how many devices it takes."""
        return Need(gpus=ALL, exclusive=not self.preset.multi_gpu_shares_devices)

    def excluded_targets(self, devices: list[Device]) -> list[str]:
        rules = [
            rule for rule in self.rules.exclusions if not rule.cases and rule.holds_on(devices)
        ]
        return list(dict.fromkeys(pattern for rule in rules for pattern in rule.targets))


def architectures(devices: list[Device]) -> tuple[str, ...]:
    return tuple(sorted({device.kind for device in devices}))
