"""Options that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from accelshard.wrapper.settings import Settings, read_settings

if TYPE_CHECKING:
    from accelshard.bazel.host import Choices

Command = TypeVar("Command", bound=Callable[..., Any])

_SETTINGS = {
    "gpus": ("N|all", "Devices that the test needs; 0 takes no lease. [default: 1]"),
    "slots-per-device": ("N", "Tests per device. [default: one per 2 GiB, at most 32]"),
    "memory": ("SIZE", "Memory needed on each device: 10GiB, 512M or 25%."),
    "exclusive": (None, "Take whole devices."),
    "strict-memory": (None, "Fail a test that uses more memory than it states."),
    "wait": ("TIME", "Longest wait: 90, 5m or 1h. [default: none; half of Bazel's timeout]"),
    "simulate": ("SPEC", "Pretend devices, as in 4xh100 or 2xh100,1xl4."),
    "ids": ("auto|uuid|index", "How the mask names devices. [default: auto]"),
    "min-devices": ("N", "Exit 125 unless the pool has this many usable devices."),
    "label": ("TEXT", "The test's name in `status` and reports."),
}
RUN_SETTINGS = tuple(_SETTINGS)
_SETTINGS["require-all"] = (None, "Fail if a test is left out for lack of hardware.")
_SETTINGS["retry-oom"] = (None, "Run once more, alone, what ran out of memory while sharing.")
_SETTINGS["max-gpus"] = ("N", "Most devices for collection, and for a case that states no count.")
_SETTINGS["case-timeout"] = ("TIME", "End a case that runs longer. [default: pytest-timeout's]")
_SETTINGS["measure"] = (None, "Record the peak of device memory.")
_SETTINGS["results"] = ("DIR", "Keep the run's journal in this folder, for `accelshard merge`.")
_SETTINGS["resume"] = (None, "Run only what the journals in --results do not show as passed.")

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def settings(*names: str) -> Callable[[Command], Command]:
    """Add options that are passed on as text, to be parsed just as their variables are."""

    def decorate(command: Command) -> Command:
        for name in reversed(names):
            metavar, text = _SETTINGS[name]
            option = click.option(
                f"--{name}", metavar=metavar, is_flag=None if metavar else True, help=text
            )
            command = option(command)
        return command

    return decorate


def given(values: dict[str, Any]) -> dict[str, str]:
    return {k.replace("_", "-"): str(v) for k, v in values.items() if v not in (None, False)}


def settings_for(values: dict[str, Any]) -> Settings:
    return read_settings(given(values), dict(os.environ))


def selection(command: Command) -> Command:
    """Add the options that say which tests suit which hardware."""
    for option in (
        click.option(
            "--tags", multiple=True, metavar="LIST", help="More tag filters: --tags=-no_oss,gpu."
        ),
        click.option("--capability", metavar="X.Y", help="Select as if the GPUs had this one."),
        click.option(
            "--preset",
            type=click.Choice(["xla", "jax"], case_sensitive=False),
            help="Select the tests that this project's own CI does.",
        ),
        settings("simulate", "min-devices"),
    ):
        command = option(command)
    return command


def choices(
    preset: str | None,
    capability: str | None,
    tags: tuple[str, ...],
    remote: bool = False,
    **values: Any,
) -> Choices:
    from accelshard.bazel.host import Choices  # `exec` has no use for it

    return Choices(given(values), preset, capability, tags, remote)
