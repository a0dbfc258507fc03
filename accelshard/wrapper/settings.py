"""Reads options and variables, once, into typed values."""

from __future__ import annotations

import os

from accelshard.base import values
from accelshard.base.errors import Error
from accelshard.base.record import Record
from accelshard.base.statedir import DEFAULT_PATH
from accelshard.devices.inventory import LOADER_VARIABLES
from accelshard.devices.masks import implied_masks, masks_in
from accelshard.needs import ALL, UNSTATED, Need, resolve
from accelshard.needs.spelling import NEED_READERS, parse_need
from accelshard.pool import PoolSettings
from accelshard.results import history
from accelshard.rules import RULES_VARIABLE, Rules, decode_rules, project_rules
from accelshard.wrapper.inherited import InheritedLease

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

MAX_LABEL = 200


def _simulation(text: str) -> str:
    from accelshard.devices.simulation import simulate

    simulate(text)
    return text


def variable_for(setting: str) -> str:
    return "ACCELSHARD_" + setting.upper().replace("-", "_")


_POOL_READERS: dict[str, Callable[[str], object]] = {
    "wait": values.seconds,
    "simulate": _simulation,
    "ids": lambda text: values.choice(text, ("auto", "uuid", "index")),
    "min-devices": lambda text: values.count(text, least=0),
}
# The scripts' variables for the devices and the slots, by the TF memory limit that each exports.
_SCRIPTS = {
    "4096": ("TF_GPU_COUNT", "TF_TESTS_PER_GPU"),
    "2048": ("JAX_ACCELERATOR_COUNT", "JAX_TESTS_PER_ACCELERATOR"),
}
_STRICT_MEMORY = "ACCELSHARD_STRICT_MEMORY"
SETTING_VARIABLES = (
    *map(variable_for, (*NEED_READERS, *_POOL_READERS, "state-dir", "sysroot")),
    _STRICT_MEMORY,
    *(variable for variables in _SCRIPTS.values() for variable in variables),
)


class Settings(Record):
    option: Need = UNSTATED
    variable: Need = UNSTATED
    rules: Rules = Rules()
    pool: PoolSettings = PoolSettings()
    as_typed: dict[str, str] = {}  # options too, by their variables, for passing on to Bazel
    scripts_memory_limit: str = ""
    bazel: str = "bazel"
    label: str = ""  # the user's name for the test
    require_all: bool = False
    max_gpus: int = 0  # under `accelshard pytest`; 0: no limit
    case_timeout: float | None = None  # likewise; None: pytest-timeout's
    retry_oom: bool = False
    strict_memory: bool = False
    measure: bool = False
    samples: str | None = None  # the folder of the run's sampler, if the run has tried to start one
    estimates: str = ""  # the file, if not the default one
    journals: str = ""  # the folder in which the test's pytests keep theirs, once there is one
    is_merged: bool = False  # it is a shard's folder, whose owner also merges the report files
    results_file: str = ""  # the job's, under --results
    shard_words: tuple[str, ...] = ()  # likewise: its arguments that have {shard}, as typed
    # What Bazel, or our own shards, say of the test.
    under_bazel: bool = False
    target: str = ""
    shard_index: str = ""
    total_shards: str = ""
    shard_status_file: str = ""
    owns_shard: bool = False  # the shard is Bazel's, and no accelshard around this one manages it
    xml_file: str = ""
    test_tmpdir: str = ""
    test_srcdir: str = ""
    test_binary: str = ""
    premature_exit_file: str = ""
    warnings_file: str = ""

    def need(self) -> Need:
        rules, file = self.rules, self.rules.need_of(self.target)
        stated = self.option.over(self.variable).over(file)
        need = resolve(
            option=self.option,
            variable=self.variable,
            file=file,
            tag=UNSTATED if rules.cpu_workers and not stated.states_size else rules.implied,
            default=rules.default.replace(archs=rules.archs),
        )
        return need.replace(gpus=rules.all) if need.gpus == ALL and rules.all else need

    @property
    def shard(self) -> str:
        return self.total_shards and f"{self.shard_index}/{self.total_shards}"

    def for_pytest(self, root: str) -> Settings:
        """Take the rules of the project at pytest's `root`. An outer accelshard's name no cases."""
        rules = Rules() if self.under_bazel else project_rules(root)
        return self.replace(rules=rules) if rules.path else self

    def is_strict_with(self, need: Need) -> bool:
        return self.strict_memory and need.states_memory

    def measures(self, need: Need) -> bool:
        return self.measure or self.is_strict_with(need)


def read_settings(
    options: dict[str, str], environ: dict[str, str], rules: Rules | None = None
) -> Settings:
    """Read the settings from options and variables. With no `rules`, use those a test would get."""
    settings = read_surroundings(environ, rules)
    overridden = environ | {variable_for(setting): text for setting, text in options.items()}
    typed = {name: text for name in SETTING_VARIABLES if (text := overridden.get(name, "").strip())}
    # A variable that an option replaces is not even parsed.
    variables = {
        setting: typed[variable_for(setting)]
        for setting in (*NEED_READERS, *_POOL_READERS)
        if variable_for(setting) in typed and setting not in options
    }
    pool_size, slots = _scripts_counts(typed)
    pool = settings.pool.replace(pool_size=pool_size)
    if (timeout := environ.get("TEST_TIMEOUT", "")).isdecimal():
        pool = pool.replace(wait=float(timeout) / 2)  # give up, and say why, while there is time
    pool = pool.replace(
        **_pool_fields(variables, variable_for), **_pool_fields(options, _option_for)
    )
    if strict_memory := is_on("strict-memory", options, environ):
        typed[_STRICT_MEMORY] = "1"  # one spelling, since it is in Bazel's cache key
    else:
        typed.pop(_STRICT_MEMORY, None)
    option = parse_need(options, _option_for)
    variable = parse_need(variables, variable_for).over(Need(slots_per_device=slots))
    if option.over(variable).gpus == 0 and not pool.min_devices:
        pool = pool.replace(does_without_driver=True)
    return settings.replace(
        option=option,
        variable=variable,
        pool=pool,
        as_typed=typed,
        label=_label(options["label"]) if "label" in options else "",
        require_all=settings.require_all or is_on("require-all", options, environ),
        retry_oom="retry-oom" in options,
        strict_memory=strict_memory,
        measure=is_on("measure", options, environ),
    )


def read_surroundings(environ: dict[str, str], rules: Rules | None = None) -> Settings:
    """Read only the settings that say where this process runs, and none of what it asks for."""
    under_bazel = "BAZEL_TEST" in environ or "TEST_SRCDIR" in environ
    if rules is None and (encoded := environ.get(RULES_VARIABLE)):
        rules = decode_rules(encoded)
    elif rules is None:
        rules = Rules() if under_bazel else project_rules()
    around = InheritedLease.of(environ)
    shards_folder = around.journals if around and around.is_merged and _is_shard(environ) else ""
    memory_limit = ""
    for limit, variables in _SCRIPTS.items():
        if any(environ.get(variable, "").strip() for variable in variables):
            memory_limit = limit
    state_dir = environ.get("ACCELSHARD_STATE_DIR", "").strip() or DEFAULT_PATH
    sysroot = os.path.abspath(environ.get("ACCELSHARD_SYSROOT", "").strip() or "/").rstrip("/")
    pool = PoolSettings(
        state_dir=os.path.normpath(state_dir),
        sysroot=sysroot,
        loader={name: environ[name] for name in LOADER_VARIABLES if name in environ},
        masks=implied_masks(sysroot) | rules.masks | masks_in(environ),
        within=around.within if around else (),
        min_devices_met=around.min_devices_met if around else 0,
        # Bazel tells a test nothing of the invocation that it is part of.
        run="" if under_bazel else history.new_run_name(),
        place="" if under_bazel else history.current_place(),
    )
    return Settings(
        rules=rules,
        pool=pool,
        scripts_memory_limit=memory_limit,
        bazel=environ.get("ACCELSHARD_BAZEL") or "bazel",
        estimates=environ.get("ACCELSHARD_ESTIMATES", "").strip(),
        require_all=bool(around and around.require_all),
        journals=shards_folder,
        is_merged=bool(shards_folder),
        results_file=around.results_file if around and shards_folder else "",
        shard_words=around.shard_words if around and shards_folder else (),
        under_bazel=under_bazel,
        target=environ.get("TEST_TARGET", ""),
        shard_index=environ.get("TEST_SHARD_INDEX", ""),
        total_shards=environ.get("TEST_TOTAL_SHARDS", ""),
        shard_status_file=environ.get("TEST_SHARD_STATUS_FILE", ""),
        owns_shard=not around and _is_shard(environ),
        xml_file=environ.get("XML_OUTPUT_FILE", ""),
        test_tmpdir=environ.get("TEST_TMPDIR", ""),
        test_srcdir=environ.get("TEST_SRCDIR", ""),
        test_binary=environ.get("TEST_BINARY", ""),
        premature_exit_file=environ.get("TEST_PREMATURE_EXIT_FILE", "") if under_bazel else "",
        warnings_file=environ.get("TEST_WARNINGS_OUTPUT_FILE", ""),
    )


def _is_shard(environ: dict[str, str]) -> bool:
    numbers = (environ.get(name, "") for name in ("TEST_SHARD_INDEX", "TEST_TOTAL_SHARDS"))
    return bool(environ.get("TEST_SHARD_STATUS_FILE")) and all(map(str.isdecimal, numbers))


def _scripts_counts(typed: dict[str, str]) -> tuple[int, int]:
    """Give the counts of devices and slots from the JAX and TensorFlow scripts' variables, or 0."""
    pool_size = slots = 0
    for devices_name, slots_name in _SCRIPTS.values():
        if devices_name in typed:
            pool_size = values.parse(values.count, typed[devices_name], devices_name)
        if slots_name in typed:
            slots = values.parse(values.count, typed[slots_name], slots_name)
    return pool_size, slots


def _pool_fields(texts: dict[str, str], source_of: Callable[[str], str]) -> dict[str, object]:
    return {
        setting.replace("-", "_"): values.parse(reader, texts[setting], source_of(setting))
        for setting, reader in _POOL_READERS.items()
        if setting in texts
    }


def is_on(switch: str, options: dict[str, str], environ: dict[str, str]) -> bool:
    variable = variable_for(switch)
    typed = "1" if switch in options else environ.get(variable, "").strip()
    return bool(typed) and values.parse(values.switch, typed, variable)


def _label(typed: str) -> str:
    """Validate --label. Unlike other values, it keeps its letter case."""
    if not 0 < len(label := typed.strip()) <= MAX_LABEL:
        raise Error(f"--label: {typed[:80]!r} is not valid", f"give 1 to {MAX_LABEL} characters")
    return label


def _option_for(setting: str) -> str:
    return f"--{setting}"
