"""The pytest plugin. It is loaded into every pytest run, and does nothing until it is active."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from accelshard.pytest_plugin.reporting import reported

if TYPE_CHECKING:
    from accelshard.devices import Device

_LEASE_VARIABLE = "ACCELSHARD_LEASE"
WORKER_INPUT = "accelshard_worker"  # in a worker's input, under `accelshard pytest`
EXIT_FILE = "accelshard_exit_file"  # in a worker's input: where it says how it ended
# Every pytest imports this file, so nothing here may need a recent one.
_VERSION = getattr(pytest, "version_tuple", ())[:3]
_IS_TOO_OLD = not _VERSION  # before 7.0


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("accelshard")
    group.addoption(
        "--accelshard",
        action="store_true",
        help="lease accelerators as `accelshard exec -- pytest` does",
    )
    group.addoption(
        "--accelshard-store-durations",
        action="store_true",
        help="record how long each case takes, to balance later shards",
    )
    group.addoption(
        "--accelshard-durations",
        metavar="PATH",
        help="the durations file (default: .accelshard-durations.json)",
    )
    group.addoption(
        "--accelshard-shard-by",
        type=lambda text: text.strip().lower(),
        choices=("auto", "file", "class", "case"),
        default="auto",
        help="what a shard keeps together (default: auto, whole files where balance allows)",
    )


def _is_outermost() -> bool:
    """Say whether no other active pytest started this one. Sharding again would drop cases."""
    return "ACCELSHARD_PYTEST" not in os.environ


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    # Around the other plugins: before a conftest can start CUDA, and before output is captured.
    is_fresh = f"{__name__}.session" not in sys.modules
    if is_fresh and os.environ.get("ACCELSHARD_PYTEST") == str(os.getpid()):
        del os.environ["ACCELSHARD_PYTEST"]  # a conftest has replaced the outermost pytest by exec
    in_suite = "ACCELSHARD_SUITE" in os.environ
    has_lease = _LEASE_VARIABLE in os.environ and _is_outermost()
    options = early_config.known_args_namespace
    if _IS_TOO_OLD or (in_suite and _VERSION < (7, 3, 2)):
        if in_suite or has_lease or options.accelshard or options.accelshard_store_durations:
            from accelshard.pytest_plugin.old_pytest import refuse_or_warn

            refuse_or_warn(in_suite, is_asked_for=in_suite or not has_lease)
    elif in_suite:
        from accelshard.pytest_plugin.suite.takeover import take_over

        take_over(early_config)
    elif has_lease or (options.accelshard and _is_outermost()):
        from accelshard.pytest_plugin.session import begin

        with reported():
            if not has_lease:
                from accelshard.pytest_plugin.own_lease import lease_for_session
                from accelshard.wrapper.settings import read_settings

                lease_for_session(early_config, read_settings({}, dict(os.environ)))
            begin(early_config)
    yield


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, None]:
    if not (exit_file := getattr(config, "workerinput", {}).get(EXIT_FILE)):
        yield
        return
    from accelshard.pytest_plugin.worker_exit import note

    result = yield
    note(exit_file, result, getattr(config, "workeroutput", {}).get("exitstatus"))


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers() -> int | None:
    if (
        _LEASE_VARIABLE in os.environ
        and _is_outermost()
        and not _IS_TOO_OLD
        and "PYTEST_XDIST_AUTO_NUM_WORKERS" not in os.environ
    ):
        from accelshard.pytest_plugin.leases import worker_count

        with reported():
            return worker_count()
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "accelerator(gpus=1, memory=None, exclusive=False, vendor=None, min_capability=None, "
        "arch=None, fresh_process=False): the devices that `accelshard pytest` gives this case",
    )
    if hasattr(config, "workerinput"):
        active = config.workerinput.get("accelshard", False)
    else:
        active = _is_outermost() and (
            _LEASE_VARIABLE in os.environ or config.option.accelshard_store_durations
        )
    if active and not _IS_TOO_OLD:
        from accelshard.pytest_plugin.session import activate

        worker_input = getattr(config, "workerinput", {})
        with reported():
            activate(config, is_suites_worker=WORKER_INPUT in worker_input)
        if WORKER_INPUT in worker_input:
            from accelshard.pytest_plugin.suite.worker_loop import register

            register(config, worker_input[WORKER_INPUT], worker_input["workerid"])


@pytest.fixture(scope="session")
def accelerators() -> list[Device]:
    """The leased devices, each with id, vendor, index, name, arch and memory_bytes."""
    from accelshard.wrapper.inherited import InheritedLease

    lease = InheritedLease.of(dict(os.environ))
    return lease.leased_devices() if lease else []
