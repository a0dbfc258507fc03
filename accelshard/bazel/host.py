"""The machine that Bazel's tests will run on, and the project's wishes for it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from accelshard.bazel.presets import PRESETS, Preset
from accelshard.bazel.vocabulary import Requirement
from accelshard.devices.device import Device
from accelshard.devices.inventory import sysroot
from accelshard.devices.masks import mask_variables
from accelshard.devices.simulation import simulate
from accelshard.errors import Error
from accelshard.pool.jobs import job_count
from accelshard.pool.placement import Demand, widest
from accelshard.pool.pool import Pool
from accelshard.pool.request import SETTINGS, Request, parse_setting, variable_for
from accelshard.rules.file import parse_tags
from accelshard.rules.rules import Rules, project_rules
from accelshard.run.settings import SCRIPT_VARIABLES, resolve


@dataclass(frozen=True)
class Choices:
    """The options that `tags`, `bazelrc` and `bazel` share."""

    settings: dict[str, str] = field(default_factory=dict)
    preset: str | None = None
    capability: str | None = None
    tags: tuple[str, ...] = ()
    remote: bool = False


class Host:
    def __init__(self, choices: Choices, environ: dict[str, str]) -> None:
        self.choices = choices
        self.rules: Rules = project_rules()
        self.rules.encode()  # refuse oversized rules before anything is printed
        self.preset = PRESETS[choices.preset] if choices.preset else Preset()
        self.tags = self.rules.tags + parse_tags(list(choices.tags), "--tags")
        self.request = resolve(choices.settings, environ, self.rules)
        given = {variable_for(setting): text for setting, text in choices.settings.items()}
        self.environ = given if choices.remote else environ | given
        self.capability = 0
        if choices.capability is not None:
            parsed = parse_setting("min-capability", choices.capability, "--capability")
            self.capability = parsed["min_capability"]
        self.devices = self._usable_devices()
        self.is_described = bool(self.capability) and not self.devices
        if self.is_described:
            self.devices = [Device(id="worker", vendor="nvidia", arch=f"sm{self.capability}")]
        if self.capability and not any(device.capability for device in self.devices):
            raise Error("--capability: these devices have no compute capability", "leave it out")

    def _usable_devices(self) -> list[Device]:
        if self.choices.remote:
            if not (self.request.simulate or self.capability):
                raise Error(
                    "--remote: the workers are unknown",
                    "describe the workers, as in --simulate 4xh100",
                )
            return simulate(self.request.simulate) if self.request.simulate else []
        devices = Pool(self.request, self.environ).devices(fresh=True)
        if any(device.faulty for device in devices):
            Demand(Request(), devices)  # with every device bad, say why; it is no CPU host
        return [device for device in devices if device.usable]

    def as_tests_see_it(self, test_env: dict[str, str]) -> Host:
        """With the masks and settings among the user's own --test_env."""
        known = {*mask_variables(), *SCRIPT_VARIABLES, *map(variable_for, SETTINGS)}
        if changes := {name: value for name, value in test_env.items() if name in known}:
            return Host(replace(self.choices, settings={}), self.environ | changes)
        return self

    @property
    def main_devices(self) -> list[Device]:
        """One vendor's. A config has one filter, and the wrapper sees no tags to tell by."""
        groups = [[d for d in self.devices if d.vendor == one.vendor] for one in self.devices]
        return max(groups, key=len, default=[])

    @property
    def width(self) -> int:
        return widest(self.devices)

    def admits(self, requirement: Requirement, device: Device) -> bool:
        if self.capability and device.capability:
            device = device.replace(arch=f"sm{self.capability}")
        if self.preset.only_means_at_least:
            requirement = replace(requirement, exactly=False)
        return requirement.admits(device)

    def jobs(self, demand: Demand | None, limit: int = 0) -> int:
        seats = demand.seats() if demand else None
        return job_count(seats, limit or self.rules.jobs, sysroot(self.environ))

    def multi_gpu_need(self) -> dict[str, str]:
        """For a multi-GPU test that does not say how many devices it needs."""
        return {"gpus": "all", "exclusive": str(int(not self.preset.multi_gpu_shares_devices))}

    def excluded_patterns(self, devices: list[Device]) -> list[str]:
        rules = [
            rule for rule in self.rules.exclusions if not rule.cases and rule.holds_on(devices)
        ]
        return list(dict.fromkeys(f"-{pattern}" for rule in rules for pattern in rule.targets))


def architectures(devices: list[Device]) -> tuple[str, ...]:
    return tuple(sorted({device.arch or device.vendor for device in devices}))
