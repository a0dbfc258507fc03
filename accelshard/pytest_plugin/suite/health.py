"""Asking the driver, after a failure or a skip, whether the run's devices still work.

A check takes a process of its own. So one serves all who have asked since the last began, and the
main loop goes on meanwhile.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

from accelshard.base.token_bucket import TokenBucket
from accelshard.devices import Device
from accelshard.pool import Pool
from accelshard.pool.held import HeldLease
from accelshard.pytest_plugin.suite.run import Run

_TIME_FOR_WAITING, _BURST_OF_WAITING = 0.1, 10.0  # a part of the time; seconds
_REST = 10  # after a check, as a multiple of its time, unless a worker waits for the next
_WAS_OUT = "it could not be used when the run began"


@dataclass
class _Check:
    began: float
    actions: list[Callable[[], None]]
    result: list[Device] | str | None = None  # or why there is none


class Health:
    def __init__(self, run: Run, wake: Callable[[], None]) -> None:
        self.problems: dict[str, None] = {}
        self._run, self._wake = run, wake
        self._lost: dict[str, str] = {}  # by device, the reason
        self._actions: list[Callable[[], None]] = []  # that await the next check
        self._check: _Check | None = None
        self._is_awaited = False
        self.was_used = False  # a worker has collected, or run a case, since the last check began
        self._seconds = self._rest_until = 0.0
        self._for_waiting = TokenBucket(_TIME_FOR_WAITING, _BURST_OF_WAITING)

    @property
    def is_busy(self) -> bool:
        return bool(self._actions or self._check)

    @staticmethod
    def can_check(lease: HeldLease | None) -> bool:
        return bool(lease and not (lease.devices[0].simulated or lease.devices[0].assumed))

    def has_lost(self, lease: HeldLease | None) -> bool:
        return bool(self._lost and lease and any(d.id in self._lost for d in lease.devices))

    def after_check(self, action: Callable[[], None] = lambda: None) -> None:
        self._actions.append(action)

    def hurry(self) -> bool:
        """Say whether a worker may wait for a check. Where most cases fail, that would be slow."""
        if not (self._is_awaited or self._for_waiting.pause()):
            self._is_awaited = True
            self._for_waiting.spend(self._seconds)
        return self._is_awaited

    def review(self, now: float, is_idle: bool) -> None:
        if (check := self._check) and check.result is not None:
            self._check, self._seconds = None, now - check.began
            self._rest_until = now + _REST * self._seconds
            if isinstance(check.result, str):
                self._fail(f"the devices could not be checked: {check.result}")
            else:
                self.without_lost(check.result)
            for action in check.actions:
                action()
        if (
            self._actions
            and not self._check
            and (self._is_awaited or is_idle or now > self._rest_until)
        ):
            self._check, self._actions, self._is_awaited = _Check(now, self._actions), [], False
            self.was_used = False
            threading.Thread(target=self._ask, args=[self._check], daemon=True).start()

    def _ask(self, check: _Check) -> None:
        try:
            check.result = Pool(self._run.settings.pool).devices_now()
        except Exception as error:  # whatever it was, the main thread must hear of it
            check.result = str(error)
        self._wake()

    def without_lost(self, devices: list[Device]) -> list[Device]:
        """Take note of any loss that a listing shows. A device that was ever out stays out."""
        usable = {device.id for device in devices if device.usable}
        for device in self._run.groups.devices:
            if device.usable and device.id not in usable:
                # A lost GPU may no longer know its own id.
                same = (
                    d
                    for d in devices
                    if d.id == device.id or (d.faulty and d.title == device.title)
                )
                reason = next((d.reason for d in same), "the driver no longer lists it")
                self._lost[device.id] = reason
                self._run.groups.lose(device, reason)
                self._fail(f"{self._run.describe([device])} was lost during the run: {reason}")
        back = usable - {device.id for device in self._run.groups.devices if device.usable}
        return [
            d.with_fault(self._lost.get(d.id, _WAS_OUT)) if d.id in back else d for d in devices
        ]

    def _fail(self, text: str) -> None:
        self._run.say(text)
        self.problems[text] = None

    def close(self) -> None:
        """Do without the checks that have not ended."""
        for action in [*(self._check.actions if self._check else ()), *self._actions]:
            action()
        self._check, self._actions = None, []
