"""The generated bazelrc, with the configs single_gpu, multi_gpu, mixed_gpu and cpu."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from accelshard.base import files
from accelshard.base.errors import Error
from accelshard.bazel import filters, flags, resources
from accelshard.bazel.configs import checks
from accelshard.bazel.configs.exclusions import negative_patterns
from accelshard.bazel.configs.querier import Querier
from accelshard.bazel.host import Host, architectures
from accelshard.bazel.rcfiles import pattern_line, quote
from accelshard.bazel.recipe import HEADER, Recipe
from accelshard.devices import MIB, Device
from accelshard.needs import ALL, Need
from accelshard.pool.capacity import cores
from accelshard.pool.placement import Ticket
from accelshard.rules import RULES_VARIABLE, Rules, encode_rules


def render(recipe: Recipe, host: Host, querier: Querier) -> str:
    if not re.fullmatch(r"[\w.-]*", recipe.prefix, re.ASCII):
        raise Error(f"--prefix: {recipe.prefix!r} is not valid", "use letters, digits and _")
    if host.choices.remote:  # the workers' description may have come from the environment
        settings = host.choices.settings | {"simulate": host.settings.pool.simulate}
        described = {key: text for key, text in settings.items() if text}
        recipe = replace(recipe, choices=replace(recipe.choices, settings=described))
    lines = [HEADER + recipe.encode()]
    served = [config for config in filters.CONFIGS if not filters.obstacle(host, config)]
    jobs = {} if host.choices.remote else {config: _jobs(host, config) for config in served}
    threads = [n + resources.SPARE_JOBS * (config == "mixed_gpu") for config, n in jobs.items()]
    if (most := max(threads, default=0)) > cores(host.settings.pool.sysroot):
        lines += ["", *_default_jobs_lines(recipe.config_name(resources.JOBS_CONFIG), most)]
    negated = cache(lambda targets: negative_patterns(targets, querier))
    for config in filters.CONFIGS:
        targets = tuple(host.excluded_targets(host.devices_for(config)))
        patterns = negated(targets) if recipe.patterns else []
        lines += ["", *_config_lines(recipe, host, config, jobs.get(config, 0), patterns)]
        if patterns:
            lines.append(pattern_line(recipe.config_name(config), patterns))
    return "\n".join(lines) + "\n"


def write(path: Path, text: str) -> None:
    def replacement() -> bytes:
        existing = path.read_text(errors="replace") if path.is_file() else ""
        if existing.strip() and not existing.startswith(HEADER):
            raise Error(
                f"{path} was not written by accelshard", "name a new file and try-import it"
            )
        return text.encode()

    files.rewrite(path, replacement)


def _default_jobs_lines(name: str, jobs: int) -> list[str]:
    """Give lines that set a default --jobs. Inside a test config it would replace the user's.

    Bazel reads `always` lines before all others, so a number from anywhere else wins. The
    config is there because `always --jobs` would break the commands that lack that flag.
    """
    return [f"always --config={name}", f"common:{name} --jobs={jobs}"]


def _config_lines(
    recipe: Recipe, host: Host, config: str, jobs: int, patterns: list[str]
) -> list[str]:
    name = recipe.config_name(config)
    if reason := filters.obstacle(host, config):
        # An rc file cannot raise an error, but Bazel quotes the name of a config that it lacks.
        return [f"build:{name} --config=" + re.sub(r"\W+", "_", f"accelshard {config} {reason}")]
    devices = host.devices_for(config)
    run_under = flags.run_under_flag(host, recipe.run_under)
    environment = flags.environment_flags(host)
    rules = _rules_for(host, config)
    if recipe.has_cpu_workers and rules.implied.gpus == 1:
        rules = rules.replace(cpu_workers=True)
    # Bazel discards its analysis when these differ between one command and the next.
    for_all = [
        run_under,
        *(flag for flag in environment if flag.startswith("--test_env=")),
        f"--test_env={RULES_VARIABLE}={encode_rules(rules)}",
        *_for_starlark(host, devices),
        *checks.build_flags(recipe, host, config),
        f"--define={flags.PATTERNS_DEFINE}={' '.join(patterns)}",
    ]
    for_tests = [
        run_under,  # again, or an earlier `test:` line of a config of this name would win
        *(flag for flag in environment if flag not in for_all),
        *checks.test_flags(host, config),
        f"--test_tag_filters={','.join(filters.config_filter(host, config))}",
        "--build_tests_only",  # --build_tag_filters would replace the user's
        *_resource_flags(host, config, jobs),
    ]
    return [
        *(f"build:{name} {quote(flag)}" for flag in for_all),
        f"run:{name} {checks.aspect_flag(host, config, 'counts')}",
        # cquery reads `test` lines, but no tag filter keeps it from the tests that are refused.
        f"cquery:{name} --test_env={flags.CONFIG_VARIABLE}=",
        *(f"test:{name} {quote(flag)}" for flag in for_tests),
    ]


def _resource_flags(host: Host, config: str, jobs: int) -> list[str]:
    weights = resources.unlimited_flags()
    if not jobs:  # the remote service decides how many tests run
        return weights
    if config == "mixed_gpu":
        weights = resources.weight_flags(host, _ticket(host, config), jobs)
    return ["--local_test_jobs=auto", *resources.job_flags(jobs), *weights]


def _ticket(host: Host, config: str) -> Ticket | None:
    """Give the ticket of a test that states no need."""
    need = host.settings.replace(rules=_rules_for(host, config)).need()
    return host.ticket(need, host.devices_for(config))


def _jobs(host: Host, config: str) -> int:
    presets = host.preset.multi_gpu_jobs if config == "multi_gpu" else 0
    return host.jobs(_ticket(host, config), min(presets, host.rules.jobs or presets))


def _rules_for(host: Host, config: str) -> Rules:
    devices = host.devices_for(config)
    implied = Need(gpus=1 if devices else 0)
    if config == "multi_gpu":
        implied = host.multi_gpu_need()
    rules = host.rules_for_tests.replace(implied=implied, masks=host.masks_for_tests)
    if host.is_described:
        return rules.replace(workers=architectures(devices))
    # The count stays out of a single-GPU run's cache key, unless some need may depend on it.
    needs = [implied, host.settings.need(), *(rule.need for rule in rules.needs)]
    says_all = config == "mixed_gpu" or any(need.gpus == ALL for need in needs)
    return rules.replace(archs=architectures(devices), all=host.width if says_all else 0)


def _for_starlark(host: Host, devices: list[Device]) -> list[str]:
    """Describe each device as VENDOR/CAPABILITY/MIB, which //bazel/private:fit.bzl reads."""
    described = [
        f"{device.vendor}/{host.capability or device.capability}/{device.memory_bytes // MIB}"
        for device in devices
    ]
    defines = [f"--define=accelshard_devices={','.join(described) or 'none'}"]
    if not all(device.capability for device in devices):  # which tells an NVIDIA GPU's
        defines.append(f"--define=accelshard_archs={','.join(device.kind for device in devices)}")
    return defines
