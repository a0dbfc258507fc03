"""Our errors, shown as pytest shows its own: one line and no traceback."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from accelshard.base.errors import Error, printable, say


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise pytest.UsageError(f"accelshard: {error}") from None


def say_in(config: pytest.Config, text: str) -> None:
    """Print a message in its place among pytest's own output."""
    if not (terminal := config.pluginmanager.get_plugin("terminalreporter")):
        say(text)
        return
    terminal.ensure_newline()
    if config.get_terminal_writer().width_of_current_line:  # the dots of -q
        terminal.write_line("")
    terminal.write_line(f"accelshard: {printable(text)}")
    terminal.flush()
