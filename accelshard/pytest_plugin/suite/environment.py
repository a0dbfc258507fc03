"""The variables that a worker starts with."""

from __future__ import annotations

import os

from accelshard.needs import Need
from accelshard.pool.held import HeldLease
from accelshard.pytest_driver.worker_defaults import DEFAULTED
from accelshard.pytest_driver.worker_parent import WorkerSettings
from accelshard.pytest_plugin.suite.rendezvous import PLACEHOLDERS
from accelshard.wrapper.environment import lease_variables
from accelshard.wrapper.inherited import InheritedLease
from accelshard.wrapper.launch import original_environment
from accelshard.wrapper.settings import Settings

_TOOLS_PREFIXES = ("PYTEST_", "ACCELSHARD_", "COV_", "COVERAGE_")
Environ = dict[str, str]


def _changed(before: Environ, after: Environ) -> Environ:
    return {name: value for name, value in after.items() if before.get(name) != value}


def _replay(environ: Environ, before: Environ, after: Environ) -> Environ:
    kept = {name: value for name, value in environ.items() if name in after or name not in before}
    return kept | _changed(before, after)


class Environment:
    """A worker gets nothing that a plugin or a conftest set on import, such as a device count.

    It imports them again, with its own devices.
    """

    def __init__(self) -> None:
        self._own = InheritedLease.of(original_environment()) or InheritedLease()
        self._imported = self._before_hooks = dict(os.environ)
        self._declined = [name for name in DEFAULTED if os.environ.get(name) == ""]
        for name in self._declined:
            del os.environ[name]

    def before_conftests(self) -> None:
        self._base = _replay(original_environment(), self._imported, dict(os.environ))

    def before_hooks(self) -> None:
        for name in PLACEHOLDERS.keys() - self._declined:
            os.environ.setdefault(name, PLACEHOLDERS[name])
        self._before_hooks = dict(os.environ)

    def withheld(self) -> set[str]:
        """Name what hooks changed while they saw no device: it may be a fallback to the CPU."""
        changes = set() if self._own.devices else self._before_hooks.items() ^ os.environ.items()
        return {name for name, _ in changes if not name.startswith(_TOOLS_PREFIXES)}

    def for_worker(
        self, need: Need, lease: HeldLease | None, settings: Settings, defaults: Environ
    ) -> tuple[WorkerSettings, Environ]:
        """Give a worker's settings, and the variables to set only if its own hooks do not.

        Those are what hooks may have computed here from a count of devices. The worker also gets
        each of the `defaults` that neither the user nor a hook has set.
        """
        withheld = self.withheld() if lease else set()
        counts = {"true", "false", *map(str, range(len(self._own.devices) + 1))}
        late = {
            name: value
            for name, value in _changed(self._before_hooks, dict(os.environ)).items()
            if counts.issuperset(value.lower().split(",")) and name not in withheld
        }
        withheld |= late.keys()
        before, after = (
            {name: value for name, value in each.items() if name not in withheld}
            for each in (self._before_hooks, os.environ)
        )
        environ = self._own.undo(_replay(self._base, before, after))
        environ = {n: v for n, v in defaults.items() if n not in (*late, *self._declined)} | environ
        environ |= lease_variables(need, lease, settings, environ)
        return WorkerSettings(
            variables=_changed(dict(os.environ), environ),
            unset=tuple(os.environ.keys() - environ.keys()),
            state_dir=settings.pool.state_dir,
            lease=lease.own.name if lease else "",
        ), late
