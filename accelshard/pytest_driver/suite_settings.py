"""What `accelshard pytest` and the plugin in the pytest that it starts tell each other."""

from __future__ import annotations

from accelshard.base import values
from accelshard.base.record import Record
from accelshard.wrapper.settings import Settings, read_settings, variable_for

SUITE_VARIABLE = "ACCELSHARD_SUITE"


class SuiteSettings(Record):
    options: dict[str, str] = {}  # as typed
    has_separator: bool | None = None  # the command line has `--`
    only_plans: bool | None = None  # for `accelshard plan`
    results_file: str = ""
    folder: str = ""  # the run folder
    estimates: str = ""
    run: str = ""  # its name in history
    began: float = 0.0  # when pytest was started, on the host's clock
    first_lease: str = ""  # the name of the lease that pytest starts under, if it has one

    def settings(self, environ: dict[str, str], root: str = "") -> Settings:
        """`root` is pytest's root directory, once it is known."""
        settings = read_settings(self.options, environ).for_pytest(root)
        typed, source = self.options.get("max-gpus"), "--max-gpus"
        if typed is None:
            source = variable_for("max-gpus")
            typed = environ.get(source, "").strip() or "all"
        is_all = typed.strip().lower() == "all"
        if (timeout := self.options.get("case-timeout")) is not None:
            seconds = values.parse(values.seconds, timeout, "--case-timeout")
            settings = settings.replace(case_timeout=seconds)
        return settings.replace(
            max_gpus=0 if is_all else values.parse(values.count, typed, source),
            pool=settings.pool.replace(run=self.run),
            # Inside a shard, the shard's wrapper reads the journal too.
            journals=settings.journals or self.folder,
            results_file=self.results_file or settings.results_file,
        )
