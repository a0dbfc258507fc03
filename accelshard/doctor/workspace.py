"""Checks of the Bazel workspace around the working directory."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from accelshard.base.errors import Error, counted
from accelshard.bazel import filters, flags, rcfiles, version
from accelshard.bazel.configs import staleness
from accelshard.bazel.configs.querier import Querier
from accelshard.bazel.host import Choices, Host
from accelshard.bazel.rcfiles import Flag
from accelshard.bazel.recipe import Recipe, generated_files
from accelshard.devices import sysfs
from accelshard.doctor import selection
from accelshard.doctor.finding import Finding
from accelshard.pool.capacity import most_at_once
from accelshard.pool.placement import ticket_for
from accelshard.rules import Rules
from accelshard.wrapper.settings import read_settings, read_surroundings

_BAZEL_9_PATH = "/bin:/usr/bin:/usr/local/bin"
_REPLACED_FLAGS = {
    "run_under": "chain it with `accelshard bazelrc --run-under`",
    "test_tag_filters": "move those tags to `tags` in accelshard.toml",
}


def check(options: dict[str, str], environ: dict[str, str]) -> Iterator[Finding]:
    if not (root := rcfiles.workspace_root()):
        return
    found = rcfiles.read_flags(root)
    recipes = generated_files(root)
    theirs = [flag for flag in found if flag.file not in recipes]
    surroundings = read_surroundings(environ, Rules())
    findings = [
        *_pinned_version(root),
        *_sandbox_and_path(theirs, root, surroundings.pool.state_dir),
        *_job_counts(theirs, options, environ),
    ]
    querier = Querier(surroundings.bazel, environ)
    for file, recipe in recipes.items():
        findings += _staleness(file, recipe, environ, querier)
        findings += _place_in_rc_files(file, recipe, found)
        try:
            rcfiles.require_one_import(file)
        except Error as error:
            findings.append(Finding("error", "bazel", error.cause, error.fix))
    has_bazel = shutil.which(surroundings.bazel)
    if not has_bazel:
        fix = "install it, or set ACCELSHARD_BAZEL"
        findings.append(Finding("warning", "bazel", "bazel is not on PATH", fix))
    yield from findings or [
        Finding("ok", "bazel", f"{root}: {counted(len(recipes), 'generated file')}")
    ]
    if has_bazel:
        yield from selection.check(theirs, recipes, options, environ, querier)


def _pinned_version(root: Path) -> Iterator[Finding]:
    try:
        version.require_supported(version.parse(sysfs.read(str(root / ".bazelversion"))))
    except Error as error:  # only a warning, since only Bazelisk and the like read that file
        yield Finding("warning", "bazel", f".bazelversion: {error.cause}", error.fix)


def _sandbox_and_path(found: list[Flag], root: Path, state_dir: str) -> Iterator[Finding]:
    major = sysfs.read(str(root / ".bazelversion")).partition(".")[0]
    passes_path = any(f.name == "test_env" and f.value.split("=")[0] == "PATH" for f in found)
    is_before_9 = major.isdecimal() and int(major) < 9
    path = None if passes_path or is_before_9 else _BAZEL_9_PATH  # None: ours
    for flag in found:
        if flag.name == "sandbox_tmpfs_path" and Path(state_dir).is_relative_to(flag.value):
            text = (
                f"{flag.where} gives each test its own {flag.value}, so none sees another's lease"
            )
            yield Finding("error", "bazel", text, "remove that --sandbox_tmpfs_path")
        if flag.name == "run_under" and flags.is_old_script(flag.value):
            text = f"{flag.where} runs tests under {flag.value}, which takes no lease"
            yield Finding("warning", "bazel", text, "remove that flag; accelshard replaces it")
        if flag.name == "run_under" and flags.is_wrapper(flag.value):
            program = flags.split_words(flag.value)[0]
            if not program.startswith("@") and not shutil.which(program, path=path):
                text = f"{flag.where}: {program} is not found on the PATH that Bazel gives tests"
                yield Finding(
                    "error", "bazel", text, "give its absolute path, as `accelshard bazelrc` does"
                )


def _job_counts(
    found: list[Flag], options: dict[str, str], environ: dict[str, str]
) -> Iterator[Finding]:
    counts = [flag for flag in found if flag.name == "local_test_jobs" and flag.value.isdecimal()]
    if not counts or not (host := Host(Choices(options), environ)).devices:
        return
    for flag in counts:
        entries = [f.value for f in found if f.name == "test_env" and f.config in ("", flag.config)]
        test_env = dict(entry.split("=", 1) for entry in entries if "=" in entry)
        need = read_settings(options, environ | test_env, host.rules).need()
        if not need.count:
            continue
        most = most_at_once(ticket_for(need, host.devices), host.devices)
        if int(flag.value) > most:
            text = f"{flag.where} runs {flag.value} tests at once on {counted(most, 'slot')}"
            fix = f"waiting spends a test's timeout, so lower --local_test_jobs to {most}"
            yield Finding("warning", "bazel", text, fix)


def _place_in_rc_files(file: Path, recipe: Recipe, found: list[Flag]) -> Iterator[Finding]:
    ours = [position for position, flag in enumerate(found) if flag.file == file]
    if not ours:
        fix = f"add `try-import %workspace%/{file.name}` to .bazelrc"
        yield Finding("warning", "bazel", f"no rc file imports {file}", fix)
        return
    names = {recipe.config_name(config) for config in filters.CONFIGS}
    for position, flag in enumerate(found):
        if flag.file == file or flag.name not in _REPLACED_FLAGS:
            continue
        fix = "remove it" if flags.is_old_script(flag.value) else _REPLACED_FLAGS[flag.name]
        if flag.config in names and position > ours[0] and not flag.precedes_test_lines:
            text = f"{flag.where} overrides the --{flag.name} of our config {flag.config}"
            yield Finding("error", "bazel", text, f"{fix}, or rename ours with --prefix")
        elif flag.name != "run_under" or not flags.is_wrapper(flag.value):
            scope = f"config {flag.config}" if flag.config else "every run"
            text = f"{flag.where} sets --{flag.name} for {scope}; Bazel keeps only it or ours"
            yield Finding("warning", "bazel", text, fix)
    yield from _flags_after_patterns(file, found)
    clashes = {f.config: f.where for f in found if f.config in names and f.file != file}
    for config, where in clashes.items():
        text = f"{where} also defines {config}, and Bazel adds the two together"
        yield Finding(
            "warning", "bazel", text, "if that is not meant, use `accelshard bazelrc --prefix`"
        )


def _staleness(
    file: Path, recipe: Recipe, environ: dict[str, str], querier: Querier
) -> Iterator[Finding]:
    text = file.read_text(errors="replace")
    host = Host(recipe.choices, environ)
    wrapper = staleness.wrapper_in(text)
    # The module and an installed command accept each other's files.
    is_accepted = wrapper == flags.LABEL or (host.under_bazel_run and os.access(wrapper, os.X_OK))
    if is_accepted and not recipe.choices.remote:
        host.wrapper = wrapper
    command = recipe.command(flags.program_of(host), str(file))
    if not staleness.is_current(text, recipe, host, querier):
        problem = f"{file} is stale: the hardware, rules, settings or installation have changed"
        yield Finding("error", "bazel", problem, f"run `{command}`")


def _flags_after_patterns(file: Path, found: list[Flag]) -> Iterator[Finding]:
    # A flag with no name is the `--` before our excluded targets.
    endings = [flag for flag in found if flag.file == file and not flag.name]
    ours = {flag.config for flag in endings}
    ended: set[str] = set()
    for flag in found:
        is_read_earlier = flag.config in ours and flag.precedes_test_lines
        if flag.config and flag.config in ended and not is_read_earlier:
            text = f"{flag.where}: --{flag.name} follows our excluded targets, so is read as one"
            yield Finding("error", "bazel", text, "put it before our config, or use --no-patterns")
        if flag in endings or (flag.name == "config" and flag.value in ours):
            ended.add(flag.config)
