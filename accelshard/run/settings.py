"""Precedence: from every source of settings to one request."""

from __future__ import annotations

from accelshard.errors import Error
from accelshard.pool.request import ALL, SETTINGS, Request, parse_count, parse_setting, variable_for
from accelshard.rules.rules import RULES_VARIABLE, Rules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The scripts' variables, with the Request field and the default TF memory limit of each.
SCRIPT_VARIABLES = {
    "TF_GPU_COUNT": ("pool_size", "4096"),
    "TF_TESTS_PER_GPU": ("slots_per_device", "4096"),
    "JAX_ACCELERATOR_COUNT": ("pool_size", "2048"),
    "JAX_TESTS_PER_ACCELERATOR": ("slots_per_device", "2048"),
}


def resolve(options: dict[str, str], environ: dict[str, str], rules: Rules) -> Request:
    stated = _parsed(rules.need_of(environ.get("TEST_TARGET", "")), RULES_VARIABLE)
    for variable, (field, _) in SCRIPT_VARIABLES.items():
        if text := environ.get(variable, "").strip():
            stated[field] = parse_count(text, variable)
    for setting in SETTINGS:
        variable = variable_for(setting)
        if setting in options:
            stated |= parse_setting(setting, options[setting], f"--{setting}")
        elif environ.get(variable, "").strip():
            stated |= parse_setting(setting, environ[variable], variable)

    context = rules.context
    fallback = _parsed(context.fallback, RULES_VARIABLE)
    if stated.keys() & {"gpus", "memory_bytes"}:
        fallback.pop("exclusive", None)  # whole devices are only for tests that state no need
    if stated.get("mandatory") and fallback.get("gpus") == 0:
        del fallback["gpus"]  # a test that names a vendor or capability cannot pass on the CPU
    fields = _parsed(context.defaults, RULES_VARIABLE) | _bazel_wait(environ) | fallback | stated
    if context.archs:
        fields["archs"] = context.archs
    if fields.get("gpus") == ALL and context.all:
        fields["gpus"] = context.all
    return Request(**fields)


def _parsed(settings: dict[str, str], source: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for setting, text in settings.items():
        if setting not in SETTINGS:
            raise Error(f"{source}: {setting} is unknown to this release", "regenerate the bazelrc")
        fields |= parse_setting(setting, text, f"{source}: {setting}")
    return fields


def _bazel_wait(environ: dict[str, str]) -> dict[str, Any]:
    """Waiting uses up the timeout: give up, and say why, while there is time to."""
    timeout = environ.get("TEST_TIMEOUT", "")
    return {"wait": float(timeout) / 2} if timeout.isdecimal() else {}
