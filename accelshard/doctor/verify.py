"""`doctor --verify`: whether each lease shows the vendor's runtime just its own devices."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Iterator

from accelshard import __version__
from accelshard.devices import child, sysfs
from accelshard.devices.device import Device
from accelshard.devices.masks import describe_masks, mask_variables
from accelshard.doctor import runtimes
from accelshard.doctor.finding import Finding
from accelshard.doctor.runtimes import RUNTIMES, Sight, identity
from accelshard.errors import Error, counted
from accelshard.needs.need import Need
from accelshard.pool.placement import widest
from accelshard.pool.pool import HeldLease, Pool
from accelshard.run.environment import lease_variables
from accelshard.run.settings import Settings

_LABEL = "accelshard doctor --verify"
_KERNEL_MODULES = ("nvidia", "amdgpu", "xe", "i915")
_BY_HAND = "compare what your framework sees under `accelshard exec` with the lease"


def check(settings: Settings, environ: dict[str, str]) -> Iterator[Finding]:
    yield Finding("ok", "verify", _versions(settings.pool.sysroot))
    try:
        verifier = _Verifier(settings, environ)
    except Error as error:
        raise Error(f"not checked: {error.cause}", error.fix) from None
    usable = [device for device in verifier.devices if device.usable]
    if not usable:
        text = "not checked: there is no usable device"
        yield Finding("warning", "verify", text, "run it on a host with an accelerator")
        return
    for vendor in dict.fromkeys(device.vendor for device in usable):
        yield from verifier.check_vendor([device for device in usable if device.vendor == vendor])
    yield verifier.summary()


def _versions(sysroot: str) -> str:
    parts = [
        f"accelshard {__version__}",
        f"Python {platform.python_version()}",
        f"Linux {platform.release()} on {platform.machine()}",
    ]
    for module in _KERNEL_MODULES:
        if version := sysfs.read(f"{sysroot}/sys/module/{module}/version"):
            parts.append(f"{module} {version}")
    return ", ".join(parts)


class _Verifier:
    def __init__(self, settings: Settings, environ: dict[str, str]) -> None:
        self._settings, self._environ = settings, environ
        self._pool = Pool(settings.pool)
        self.devices = self._pool.devices()
        self._tally: Counter[str] = Counter()
        self._obstacle: tuple[str, str] | None = None  # to the rest of a vendor's leases; its fix

    def check_vendor(self, devices: list[Device]) -> Iterator[Finding]:
        trials = [(device.title, 1, [device]) for device in devices]
        if widest(devices) > 1:
            trials.append((f"a pair of {devices[0].vendor} devices", 2, devices))
        self._obstacle = _obstacle_to(devices[0])
        skipped = []
        for title, count, candidates in trials:
            if self._obstacle or not (finding := self._try(title, count, candidates)):
                skipped.append(title)
            else:
                yield finding
        if skipped and self._obstacle:
            yield self._not_checked(skipped, *self._obstacle)

    def summary(self) -> Finding:
        right, wrong, unchecked = (self._tally[key] for key in ("right", "wrong", "not checked"))
        text = f"{right} of {counted(self._tally.total(), 'lease')} verified"
        text += f", {wrong} failed" * bool(wrong) + f", {unchecked} not checked" * bool(unchecked)
        if wrong:
            return Finding("error", "verify", text, "paste all of this output into a bug report")
        if unchecked:
            return Finding("warning", "verify", text, "see the lines above")
        return Finding("ok", "verify", text)

    def _try(self, title: str, count: int, candidates: list[Device]) -> Finding | None:
        """None if there turns out to be no runtime."""
        need = Need(gpus=count, slots_per_device=self._settings.need().slots_per_device)
        offered = [d if d in candidates else d.replace(reason="not now") for d in self.devices]
        if not (lease := self._pool.lease_if_free(need, _LABEL, offered)):
            return self._not_checked([title], "busy", "run it again when there is a free slot")
        try:
            environ = self._environ | lease_variables(need, lease, self._settings, self._environ)
            reply = child.ask(runtimes.look, candidates[0].vendor, environ=environ)
        finally:
            lease.own.close()  # no test ran, so history has no use for it
        runtime = RUNTIMES[candidates[0].vendor].title
        if reply is None:
            self._obstacle = f"{runtime} hung before", "mend that first"
            return self._judge(lease, Sight(failure=f"no answer in {child.TIME_LIMIT} s"))
        sight = Sight(failure=reply.crash) if reply.crash else Sight.decode(reply.line)
        if sight.absence:
            fix = "install it, or put its directory on LD_LIBRARY_PATH"
            self._obstacle = f"there is no {runtime} to ask ({sight.absence})", fix
            return None
        return self._judge(lease, sight)

    def _judge(self, lease: HeldLease, sight: Sight) -> Finding:
        leased = lease.shown
        runtime = f"{RUNTIMES[leased[0].vendor].title} {sight.version}".strip()
        masks = self._settings.pool.masks | lease.mask
        under = f"under {describe_masks(tuple(mask_variables()), masks)}"
        expected = " and ".join(map(_described, leased))
        if sight.failure:
            text = f"{runtime} failed in a lease on {expected}, {under}: {sight.failure}"
            return self._wrong(text, "tests would fail too; see what the vendor's own tool says")
        seen = [identities.split("|") for identities in sight.devices]
        if len(seen) == len(leased):
            if doubt := _doubt(leased, sight):
                return self._not_checked([" and ".join(d.title for d in leased)], doubt, _BY_HAND)
            if all(identity(device) in names for device, names in zip(leased, seen, strict=True)):
                self._tally["right"] += 1
                return Finding("ok", "verify", f"{runtime} sees just {expected}, {under}")
        shown = " and ".join(map(self._name_of, seen)) or "no device"
        text = f"mismatch: the lease is on {expected}, but {runtime} sees {shown}, {under}"
        if not seen:
            return self._wrong(text, "see whether a program finds the device without accelshard")
        if _could_use_uuids(lease):
            return self._wrong(text, "try ACCELSHARD_IDS=uuid, and keep it set if this then passes")
        return self._wrong(text, "run one test at a time on this host until it is mended")

    def _name_of(self, identities: list[str]) -> str:
        known = (device for device in self.devices if identity(device) in identities)
        return next(map(_described, known), f"an unknown device ({identities[0]})")

    def _wrong(self, text: str, fix: str) -> Finding:
        self._tally["wrong"] += 1
        return Finding("error", "verify", text, fix)

    def _not_checked(self, titles: list[str], why: str, fix: str) -> Finding:
        self._tally["not checked"] += len(titles)
        return Finding("warning", "verify", f"{', '.join(titles)} not checked: {why}", fix)


def _obstacle_to(device: Device) -> tuple[str, str] | None:
    if device.simulated:
        return "no runtime sees a simulated device", "run it on real ones"
    if device.assumed:
        return "only the scripts' variables say that they exist", _BY_HAND
    if device.vendor not in RUNTIMES:
        return "their runtime answers only through a framework", _BY_HAND
    return None


def _doubt(leased: list[Device], sight: Sight) -> str:
    """Why identities cannot be compared, or ""."""
    if not all(map(identity, leased)):
        return "the driver gives neither a UUID nor an address"
    if sight.confuses_partitions and any(device.card for device in leased):
        return "before 6.2, HIP gives all partitions of a GPU one address"
    return ""


def _could_use_uuids(lease: HeldLease) -> bool:
    first = lease.shown[0]
    has_own_uuid = first.alias.startswith("GPU-") and not first.card
    return has_own_uuid and not any(first.alias in value for value in lease.mask.values())


def _described(device: Device) -> str:
    if device.slice_of:  # its title is its UUID
        return device.title
    is_uuid = device.vendor == "nvidia" and device.alias
    return f"{device.title} ({device.alias if is_uuid else device.address or device.id})"
