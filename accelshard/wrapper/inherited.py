"""ACCELSHARD_LEASE: how nested runs and the pytest plugin learn of the lease around them.

Its reader may be of another release than its writer, so fields keep their names.
"""

from __future__ import annotations

from accelshard.base.record import Record
from accelshard.devices import Device
from accelshard.needs import Need
from accelshard.pool import PoolSettings

LEASE_VARIABLE = "ACCELSHARD_LEASE"


class InheritedLease(Record):
    root: str = ""  # the ledger entry that holds the capacity; "" on the CPU
    within: tuple[str, ...] = ()  # the entries with a share to offer, from the innermost to `root`
    request: str = ""  # the fields of the need, and the pool's settings that are the run's own
    label: str = ""  # as the user gave it
    min_devices_met: int = 0
    strict_memory: bool | None = None
    require_all: bool | None = None
    widest: int = 0  # under `require_all`, the most devices that the lease might have had
    journals: str = ""  # these four are as in the settings
    is_merged: bool | None = None
    results_file: str = ""
    shard_words: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    added: tuple[str, ...] = ()  # variables
    replaced: dict[str, str] = {}
    interpreter: str = ""
    library_path: tuple[str, ...] = ()

    @staticmethod
    def of(environ: dict[str, str]) -> InheritedLease | None:
        try:
            lease = InheritedLease.decode(environ[LEASE_VARIABLE])
        except (KeyError, ValueError):
            return None
        # Release 0.1.0 passes on only the root. A run that drew on the root, past a nested lease
        # that it is inside, would wait for that lease for ever.
        if lease.root and not lease.within:
            outer = InheritedLease.of(lease.replaced)
            within = outer.within if outer and outer.root == lease.root else (lease.root,)
            lease = lease.replace(within=within)
        return lease if lease.request and "/" not in "".join(lease.within) else None

    @staticmethod
    def describe_request(need: Need, pool: PoolSettings) -> str:
        chosen = PoolSettings(
            takes_share=pool.takes_share,
            simulate=pool.simulate,
            ids=pool.ids,
            pool_size=pool.pool_size,
            run=pool.run,
            place=pool.place,
        )
        return ";".join(filter(None, [need.encode(), chosen.encode()]))

    def need(self) -> Need:
        return Need.decode(self.request)

    def pool_settings(self, surroundings: PoolSettings) -> PoolSettings:
        return surroundings.replace(**vars(PoolSettings.decode(self.request)))

    def leased_devices(self) -> list[Device]:
        return [Device.decode(line) for line in self.devices]

    def undo(self, environ: dict[str, str]) -> dict[str, str]:
        """Give the environment as it was before this lease."""
        return {k: v for k, v in environ.items() if k not in self.added} | self.replaced
