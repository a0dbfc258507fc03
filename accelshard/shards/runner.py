"""Running all of a program's shards at once, each under a lease of its own."""

from __future__ import annotations

import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from accelshard.base import processes
from accelshard.base.errors import FAILED, Error, say
from accelshard.merging.requests import FailureLimit
from accelshard.merging.shard import Shard
from accelshard.results.job import end_job
from accelshard.results.journal import SHARDS, End
from accelshard.wrapper import launch, run_test
from accelshard.wrapper.environment import PYTEST_VARIABLE
from accelshard.wrapper.job_folder import header_for
from accelshard.wrapper.relay import Relay
from accelshard.wrapper.settings import Settings

_FAIL_FAST_FLAGS = {"--gtest_fail_fast", "--gtest_fail_fast=1", "--failfast"}
_FAIL_FAST_VARIABLES = ("TESTBRIDGE_TEST_RUNNER_FAIL_FAST", "GTEST_FAIL_FAST")
# As at Ctrl-C, pytest tears its fixtures down. The seconds are since the stop.
_STOP_STEPS = ((0, signal.SIGINT), (5, signal.SIGTERM), (10, signal.SIGKILL))


def environment_of(shard: Shard, environ: dict[str, str], with_xml: bool) -> dict[str, str]:
    protocol = {
        "SHARD_INDEX": str(shard.index),
        "TOTAL_SHARDS": str(shard.total),
        "SHARD_STATUS_FILE": str(shard.file("status")),
    }
    variables = {f"{p}_{k}": value for p in ("TEST", "GTEST") for k, value in protocol.items()}
    variables["TEST_PREMATURE_EXIT_FILE"] = str(shard.file("unfinished"))
    if with_xml:
        variables["XML_OUTPUT_FILE"] = str(shard.file("xml"))
    return {k: v for k, v in environ.items() if k != PYTEST_VARIABLE} | variables


def settings_of(shard: Shard, settings: Settings) -> Settings:
    return settings.replace(
        shard_index=str(shard.index),
        total_shards=str(shard.total),
        owns_shard=False,
        journals=str(shard.folder),
        is_merged=True,
    )


def end_shard(shard: Shard, writer: str, settings: Settings, status: int | None) -> None:
    """Record how its program ended, or with no status, that it never started."""
    end = None
    if status is not None:
        end = End(
            status=status,
            is_early=shard.file("unfinished").exists(),
            was_stopped=shard.was_stopped,
            ignored_sharding=not shard.file("status").exists(),
        )
    header = header_for(writer, settings_of(shard, settings))
    shard.job = end_job(str(shard.folder), header, end, settings.results_file)


class ShardRunner:
    def __init__(
        self, shards: list[Shard], command: list[str], settings: Settings, environ: dict[str, str]
    ) -> None:
        self.shards = shards
        self.ended: deque[Shard] = deque()  # for the caller to take
        self.on_cancel: Callable[[], None] = lambda: None
        self.failure_to_start: Error | None = None
        self._command, self._settings, self._environ = command, settings, environ
        self._fails_fast = bool(_FAIL_FAST_FLAGS & set(command)) or any(
            environ.get(name) == "1" for name in _FAIL_FAST_VARIABLES
        )
        self._started = time.monotonic()
        self._top = os.getpid()
        self._spared = frozenset(process.pid for process in processes.descendants())
        self._relay = Relay()
        self._by_pid: dict[int, Shard] = {}
        self._stop_flag = shards[0].folder.with_name("stop")
        self._signals_due: dict[int, float] = {}
        self._is_stopping = False

    def start(self, with_xml: bool) -> None:
        """Start every shard's wrapper. Those that find no room wait in the pool's queue."""
        for shard in self.shards:
            try:
                if not (pid := self._relay.fork()):
                    self._become(shard, environment_of(shard, self._environ, with_xml))
                self._by_pid[pid] = shard
            except OSError as error:
                self.failure_to_start = Error(
                    f"cannot start {shard}: {error.strerror}",
                    "run fewer shards, or raise the limit on processes",
                )
                end_shard(shard, SHARDS, self._settings, FAILED)
                self._stop()
                self.handle_event(0)  # signals are held back until the first wait
                return

    @property
    def is_running(self) -> bool:
        return bool(self._relay.running)

    @property
    def cancelled_by(self) -> int:
        return self._relay.stopped_by

    def handle_event(self, timeout: float) -> None:
        """Wait for one event at most, and act on it."""
        was_cancelled = self.cancelled_by
        for pid, status in self._relay.wait(timeout).items():
            shard = self._by_pid[pid]
            shard.seconds = time.monotonic() - self._started
            end_shard(shard, SHARDS, self._settings, status)
            shard.was_stopped = shard.job.was_stopped  # not if it passed in time
            self.ended.append(shard)
            if shard.job.ignored_sharding or (status and self._has_failed_enough()):
                self._stop()
        for number, due in list(self._signals_due.items()):
            if due <= time.monotonic():
                del self._signals_due[number]
                self._signal(number)
        if self.cancelled_by and not was_cancelled:
            self._stop_flag.touch()
            self.on_cancel()

    def close(self) -> None:
        self._relay.close()
        for shard in self.shards:
            if shard.job.status is None:
                end_shard(shard, SHARDS, self._settings, None)

    def _has_failed_enough(self) -> bool:
        """Say whether the program's own option, such as -x or --maxfail, now stops the run."""
        pytests = [pytest for shard in self.shards for pytest in shard.job.pytests[-1:]]
        failures = sum(len(pytest.failures) for pytest in pytests)
        limits = [limit.count for pytest in pytests for limit in pytest.entries(FailureLimit)]
        return self._fails_fast or any(0 < limit <= failures for limit in limits)

    def _stop(self) -> None:
        if self._is_stopping or self.cancelled_by:
            return
        self._is_stopping = True
        self._stop_flag.touch()
        for shard in self.shards:
            shard.was_stopped = shard.job.status is None
        self._signals_due = {number: time.monotonic() + delay for delay, number in _STOP_STEPS}

    def _signal(self, number: int) -> None:
        wrappers = self._relay.running
        for pid in wrappers:
            if not self._by_pid[pid].file("started").exists():
                processes.send(pid, signal.SIGKILL)  # it only waits, and may ignore other signals
        for process in processes.descendants(self._spared):
            if process.pid not in wrappers:
                processes.send(process.pid, number)

    def _become(self, shard: Shard, environ: dict[str, str]) -> NoReturn:
        status = FAILED
        try:
            # Nobody would read the result of a shard that outlived the top process.
            processes.prctl(processes.PR_SET_PDEATHSIG, signal.SIGTERM)
            log = os.open(shard.file("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(log, 1)
            os.dup2(log, 2)
            settings = settings_of(shard, self._settings)
            status = run_test(self._command, settings, environ, lambda: self._admit(shard))
        except Error as error:
            say(str(error))
            status = error.status
        except OSError as error:
            say(f"cannot run {shard}: {error.strerror}")
        except Exception:
            traceback.print_exc()
        finally:
            launch.exit_like(status)

    def _admit(self, shard: Shard) -> None:
        """Mark a shard as started, or raise Error if the run was stopped while it waited."""
        shard.file("started").touch()
        if os.getppid() != self._top or self._stop_flag.exists():
            raise Error(f"{shard} was not started", "the run had been stopped")
