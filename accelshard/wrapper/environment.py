"""The variables that a lease gives a test."""

from __future__ import annotations

import os

import accelshard
from accelshard.devices import MIB, Device, sysfs
from accelshard.devices.masks import write_masks
from accelshard.needs import WHOLE, Need
from accelshard.pool.held import HeldLease
from accelshard.pool.placement import widest
from accelshard.wrapper.inherited import LEASE_VARIABLE, InheritedLease
from accelshard.wrapper.settings import Settings

PYTEST_VARIABLE = "ACCELSHARD_PYTEST"  # set inside a pytest whose plugin is active
_TORCH_SETTINGS, _TORCH_FRACTION = "PYTORCH_ALLOC_CONF", "per_process_memory_fraction"


def lease_variables(
    need: Need, lease: HeldLease | None, settings: Settings, environ: dict[str, str]
) -> dict[str, str]:
    """Give the variables to add to `environ`, which the test inherits.

    They follow the need, even if an estimate or a retry has raised the lease's share. So on whole
    devices too, JAX does not preallocate, which would hide the test's true peak.
    """
    pool = settings.pool
    if lease:
        is_strict = settings.is_strict_with(need)
        is_capped = is_strict or not need.exclusive
        memory = _memory_variables(need, lease.devices, settings) if is_capped else {}
        if environ.get("XLA_CLIENT_MEM_FRACTION"):  # having both names is an error in JAX
            memory.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
        variables = lease.mask | {k: v for k, v in memory.items() if k not in environ}
        if is_strict and not rival_of_torch_cap(environ):
            variables |= _torch_cap(need, lease.devices, environ.get(_TORCH_SETTINGS, ""))
        variables["ACCELSHARD_SLOT"] = str(lease.own.entry.slot)
    else:
        # On WSL2 there may be a GPU that discovery cannot see, and it must not be used unleased.
        must_hide = not need.count or os.path.exists(pool.sysroot + sysfs.WSL_NODE)
        variables = write_masks([], [], pool.masks, pool.ids) if must_hide else {}
    if pool.simulate:
        variables["ACCELSHARD_SIMULATE"] = pool.simulate
    replaced = {name: environ[name] for name in [*variables, LEASE_VARIABLE] if name in environ}
    if outer := InheritedLease.of(environ):
        # Drop its undo fields, or the variable would double in length at each depth.
        replaced[LEASE_VARIABLE] = outer.replace(added=(), replaced={}).encode()
    inherited = InheritedLease(
        root=lease.within[-1] if lease else "",
        within=lease.within if lease else (),
        request=InheritedLease.describe_request(need, pool),
        label=settings.label,
        min_devices_met=max(pool.min_devices, pool.min_devices_met),
        strict_memory=settings.strict_memory or None,
        require_all=settings.require_all or None,
        widest=widest(lease.candidates) if lease and settings.require_all else 0,
        journals=settings.journals,
        is_merged=settings.is_merged or None,
        results_file=settings.results_file,
        shard_words=settings.shard_words,
        interpreter=accelshard.interpreter,
        library_path=accelshard.library_path,
        devices=tuple(device.encode() for device in lease.shown) if lease else (),
        added=tuple(name for name in [*variables, LEASE_VARIABLE] if name not in environ),
        replaced=replaced,
    )
    return variables | {LEASE_VARIABLE: inherited.encode()}


def _memory_variables(need: Need, devices: list[Device], settings: Settings) -> dict[str, str]:
    scripts_limit = settings.scripts_memory_limit
    variables = {"TF_PER_DEVICE_MEMORY_LIMIT_MB": scripts_limit} if scripts_limit else {}
    share = min(need.share(device) for device in devices)
    if share < WHOLE or need.states_memory:
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        variables["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    if need.states_memory:
        variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = _stated_fraction(need, devices)
        if size := need.stated_bytes(devices):
            variables["TF_PER_DEVICE_MEMORY_LIMIT_MB"] = str(max(1, size // MIB))
            variables["CUPY_GPU_MEMORY_LIMIT"] = str(size)
    return variables


def _stated_fraction(need: Need, devices: list[Device]) -> str:
    if need.memory_share:
        return f"{need.memory_share / WHOLE:.4g}"
    smallest = min(device.memory_bytes for device in devices)
    return f"{need.memory_bytes / smallest:.4g}"


def _torch_cap(need: Need, devices: list[Device], users: str) -> dict[str, str]:
    if _TORCH_FRACTION in users:
        return {}
    cap = f"{_TORCH_FRACTION}:{_stated_fraction(need, devices)}"
    return {_TORCH_SETTINGS: ",".join(filter(None, [users.strip().rstrip(", "), cap]))}


def rival_of_torch_cap(environ: dict[str, str]) -> str:
    """Give a warning if another variable would override PyTorch's cap, or "".

    PyTorch reads only one variable, and before 2.10 refuses a cap in these.
    """
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"):
        if name in environ:
            return f"PyTorch gets no cap, since {name} is set; rename it to {_TORCH_SETTINGS}"
    return ""
