"""What a wrapper adds to its job's results file, for a program that keeps no journal itself."""

from __future__ import annotations

from accelshard.base.statedir import host_time
from accelshard.devices import Device
from accelshard.needs import Need
from accelshard.pool.fit import lack_of_accelerator
from accelshard.pool.held import HeldLease
from accelshard.results.journal import add_to_results
from accelshard.results.origin import Hardware
from accelshard.results.outcome import Outcome, placed

ON_THE_CPU = f"it ran on the CPU, with {lack_of_accelerator([])}"


def hardware_of(need: Need, devices: list[Device]) -> Hardware:
    return Hardware.of(devices).replace(lack=ON_THE_CPU if need.count and not devices else "")


def keep_attempt(results_file: str, need: Need, lease: HeldLease | None, began: float) -> None:
    """Say where and when the program ran, as an outcome with no name."""
    now = host_time()
    attempt = placed(Outcome(is_case=False, seconds=round(now - began, 3), ended=now), lease)
    add_to_results(results_file, hardware_of(need, lease.devices if lease else []), attempt)
