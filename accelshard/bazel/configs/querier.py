"""Questions about a workspace's targets, for commands that have no Bazel arguments to go by."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from accelshard.base.run_folder import run_folder
from accelshard.bazel.driver import targets
from accelshard.bazel.driver.cancel import cancellable
from accelshard.bazel.driver.client import Client
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.targets import Target

INCOMPLETE = "some packages do not load, so their tests were not judged"


class Querier:
    """Asks Bazel about a workspace's targets: each question once, and only when it is needed."""

    def __init__(self, bazel: str, environ: dict[str, str]) -> None:
        self._bazel, self._environ = bazel, environ
        self._kinds: dict[str, dict[str, str]] = {}
        self._tests: list[Target] | None = None
        self.is_complete = True  # no package has failed to load

    def kinds(self, expression: str) -> dict[str, str]:
        if expression not in self._kinds:
            with self._client() as (client, request):
                self._kinds[expression] = targets.kinds_of(client, request, expression)
        return self._kinds[expression]

    def tests(self) -> list[Target]:
        """List the tests that `bazel test //...` would run."""
        if self._tests is None:
            with self._client() as (client, request):
                self._tests, self.is_complete = targets.every_test(client, request)
        return self._tests

    @contextmanager
    def _client(self) -> Iterator[tuple[Client, Events]]:
        with cancellable(), run_folder() as folder:
            yield Client(self._bazel, ["test"], self._environ, folder), Events(folder / "none")
