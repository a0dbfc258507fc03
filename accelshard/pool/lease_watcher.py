"""A waiter's open FIFOs: they wake it, and show that a holder lives even if its files are gone."""

from __future__ import annotations

import os

from accelshard.pool.ledger import Entry, Ledger, has_writer

_MAX_OPEN = 200  # descriptors are limited; the heartbeat notices the rest


class LeaseWatcher:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._holders: dict[str, tuple[int, Entry]] = {}

    def remember(self, holders: dict[str, Entry]) -> None:
        new = [name for name in holders if name not in self._holders]
        for name in new[: _MAX_OPEN - len(self._holders)]:
            if (fifo := self._ledger.watch(name)) is not None:
                self._holders[name] = (fifo, holders[name])

    def live_holders(self) -> dict[str, Entry]:
        for name, (fifo, _) in list(self._holders.items()):
            if not has_writer(fifo):
                del self._holders[name]
                os.close(fifo)
        return {name: entry for name, (_, entry) in self._holders.items()}

    def open(self, names: list[str]) -> list[int] | None:
        """Open descriptors that hang up when these entries end, or give None if one has ended."""
        fifos: list[int] = []
        for name in names[:_MAX_OPEN]:
            fifo = self._ledger.watch(name)
            if fifo is None and name in self._holders:
                remembered, _ = self._holders[name]
                fifo = os.dup(remembered)
            if fifo is None:
                for opened in fifos:
                    os.close(opened)
                return None
            fifos.append(fifo)
        return fifos

    def close(self) -> None:
        for fifo, _ in self._holders.values():
            os.close(fifo)
        self._holders.clear()
