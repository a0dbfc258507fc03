"""`doctor --verify`: whether each lease shows the vendor's runtime just its own devices.

It asks the system's runtime, not a copy that a framework bundles, and outside Bazel's sandbox.
"""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Iterator

from accelshard import __version__
from accelshard.base import children
from accelshard.base.errors import Error, counted
from accelshard.devices import Device, sysfs
from accelshard.devices.masks import describe_masks, mask_variables
from accelshard.doctor import runtimes
from accelshard.doctor.finding import Finding
from accelshard.doctor.runtimes import RUNTIMES, RuntimeReport, identity
from accelshard.needs import Need
from accelshard.pool import Pool
from accelshard.pool.held import HeldLease
from accelshard.pool.placement import widest
from accelshard.wrapper.environment import lease_variables
from accelshard.wrapper.settings import Settings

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


class _NotAskableError(Error):
    """None of a vendor's remaining leases can be checked."""


class _Verifier:
    def __init__(self, settings: Settings, environ: dict[str, str]) -> None:
        self._settings, self._environ = settings, environ
        self._pool = Pool(settings.pool)
        self.devices = self._pool.devices()
        self._tally: Counter[str] = Counter()
        self._hung: set[str] = set()  # vendors

    def check_vendor(self, devices: list[Device]) -> Iterator[Finding]:
        trials = [(device.title, 1, [device]) for device in devices]
        if widest(devices) > 1:
            trials.append((f"a pair of {devices[0].vendor} devices", 2, devices))
        titles = [title for title, _, _ in trials]
        for done, (title, count, candidates) in enumerate(trials):
            try:
                yield self._try(title, count, candidates)
            except _NotAskableError as error:
                yield self._not_checked(titles[done:], error.cause, error.fix)
                return
            except Error as error:  # such as a mask that cannot be written
                yield self._failed(f"no lease on {title}: {error.cause}", error.fix)

    def summary(self) -> Finding:
        tally = self._tally
        parts = [f"{tally['verified']} of {counted(tally.total(), 'lease')} verified"]
        parts += [f"{tally[word]} {word}" for word in ("failed", "not checked") if tally[word]]
        text = ", ".join(parts)
        if tally["failed"]:
            return Finding("error", "verify", text, "paste all of this output into a bug report")
        if tally["not checked"]:
            return Finding("warning", "verify", text, "see the lines above")
        return Finding("ok", "verify", text)

    def _try(self, title: str, count: int, candidates: list[Device]) -> Finding:
        self._refuse_if_not_askable(candidates[0])
        need = Need(gpus=count, slots_per_device=self._settings.need().slots_per_device)
        # The others stay in the list, since the scheduler weighs the waiters that want them.
        offered = [d if d in candidates else d.replace(reason="not its turn") for d in self.devices]
        if not (lease := self._pool.lease_if_free(need, _LABEL, offered)):
            return self._not_checked([title], "busy", "run it again when there is a free slot")
        try:
            environ = self._environ | lease_variables(need, lease, self._settings, self._environ)
            return self._judge(title, lease, self._ask(candidates[0].vendor, environ))
        finally:
            lease.own.close()  # no test ran, so history has no use for it

    def _refuse_if_not_askable(self, device: Device) -> None:
        if device.simulated:
            raise _NotAskableError("no runtime sees a simulated device", "run it on real ones")
        if device.assumed:
            raise _NotAskableError("only the scripts' variables say that they exist", _BY_HAND)
        if device.vendor not in RUNTIMES:
            raise _NotAskableError("their runtime answers only through a framework", _BY_HAND)
        if device.vendor in self._hung:
            raise _NotAskableError("the runtime has hung once", "mend that first")

    def _ask(self, vendor: str, environ: dict[str, str]) -> RuntimeReport:
        try:
            report = RuntimeReport.decode(
                children.run(runtimes.ask_runtime, vendor, environ=environ)
            )
        except TimeoutError:
            self._hung.add(vendor)
            return RuntimeReport(failure=f"no answer in {children.TIME_LIMIT} s")
        except children.CrashError as crash:
            return RuntimeReport(failure=crash.description)
        if report.absence:
            raise _NotAskableError(
                f"there is no {RUNTIMES[vendor].title} to ask ({report.absence})",
                "install it, or put its directory on LD_LIBRARY_PATH",
            )
        return report

    def _judge(self, title: str, lease: HeldLease, report: RuntimeReport) -> Finding:
        leased = lease.shown
        runtime = f"{RUNTIMES[leased[0].vendor].title} {report.version}".strip()
        masks = self._settings.pool.masks | lease.mask
        under = f"under {describe_masks(tuple(mask_variables()), masks)}"
        expected = " and ".join(map(_described, leased))
        if report.failure:
            text = f"{runtime} failed in a lease on {expected}, {under}: {report.failure}"
            return self._failed(text, "tests would fail too; see what the vendor's own tool says")
        seen = [identities.split("|") for identities in report.devices]
        if len(seen) == len(leased) and all(map(report.may_be, leased, seen)):
            if doubt := _doubt(leased, report):
                return self._not_checked([title], doubt, _BY_HAND)
            self._tally["verified"] += 1
            return Finding("ok", "verify", f"{runtime} sees just {expected}, {under}")
        shown = " and ".join(map(self._name_of, seen)) or "no device"
        text = f"mismatch: the lease is on {expected}, but {runtime} sees {shown}, {under}"
        if not seen:
            return self._failed(text, "see whether a program finds the device without accelshard")
        if _could_use_uuids(lease):
            return self._failed(text, "try ACCELSHARD_IDS=uuid, and keep it if this then passes")
        return self._failed(text, "run one test at a time on this host until it is mended")

    def _name_of(self, identities: list[str]) -> str:
        known = (device for device in self.devices if identity(device) in identities)
        return next(map(_described, known), f"an unknown device ({identities[0]})")

    def _failed(self, text: str, fix: str) -> Finding:
        self._tally["failed"] += 1
        return Finding("error", "verify", text, fix)

    def _not_checked(self, titles: list[str], why: str, fix: str) -> Finding:
        self._tally["not checked"] += len(titles)
        return Finding("warning", "verify", f"{', '.join(titles)} not checked: {why}", fix)


def _doubt(leased: list[Device], report: RuntimeReport) -> str:
    """Say why the runtime's devices cannot be told from others for certain, or give ""."""
    if not all(map(identity, leased)):
        return "the driver gives neither a UUID nor an address"
    are_partitions = any(device.card or not device.address.endswith(".0") for device in leased)
    if report.confuses_partitions and are_partitions:
        return "before 6.2, HIP gives all partitions of a GPU one address"
    return ""


def _could_use_uuids(lease: HeldLease) -> bool:
    first = lease.shown[0]
    has_own_uuid = first.alias.startswith("GPU-") and not first.card
    return has_own_uuid and not any(first.alias in value for value in lease.mask.values())


def _described(device: Device) -> str:
    if device.slice_of:  # its title is its UUID
        return device.title
    uuid = device.alias if device.vendor == "nvidia" else ""
    return f"{device.title} ({uuid or device.address or device.id})"
