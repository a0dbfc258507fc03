"""A sampler for a command that has no front end to start one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from accelshard.base.errors import Error, say
from accelshard.base.run_folder import run_folder
from accelshard.base.statedir import keep_trying
from accelshard.devices import Device
from accelshard.memory.sampling import sampling
from accelshard.memory.trace import now_in
from accelshard.wrapper.settings import Settings

_PATIENCE = 2.0


@contextmanager
def measuring(
    devices: list[Device], settings: Settings, patience: float = _PATIENCE
) -> Iterator[str]:
    """Start a sampler, and give its folder after its first sample, so no short test is missed."""
    with ExitStack() as stack:
        samples = ""
        try:
            folder = stack.enter_context(run_folder())
            samples = stack.enter_context(sampling(devices, settings.pool, folder / "memory"))
        except Error as error:
            say(f"warning: memory is not measured: {error}")
        if samples:
            keep_trying(lambda: bool(now_in(samples)), patience)
        yield samples
