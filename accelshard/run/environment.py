"""The variables that a lease gives a test."""

from __future__ import annotations

import accelshard
from accelshard.devices.device import MIB, Device
from accelshard.devices.masks import write_masks
from accelshard.needs.need import WHOLE, Need
from accelshard.pool.pool import HeldLease
from accelshard.run.inherited import LEASE_VARIABLE, InheritedLease
from accelshard.run.settings import Settings

PYTEST_VARIABLE = "ACCELSHARD_PYTEST"  # set inside a pytest whose plugin is active
SHARD_VARIABLE = "ACCELSHARD_SHARD"  # the folder in which a shard's pytests keep their journals


def lease_variables(
    need: Need, lease: HeldLease | None, settings: Settings, environ: dict[str, str]
) -> dict[str, str]:
    """What to add to `environ`, which the test inherits."""
    pool = settings.pool
    if lease:
        memory = _memory_variables(need, lease.devices, settings.scripts_memory_limit)
        if environ.get("XLA_CLIENT_MEM_FRACTION"):  # having both names is an error in JAX
            memory.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
        variables = lease.mask | {k: v for k, v in memory.items() if k not in environ}
        variables["ACCELSHARD_SLOT"] = str(lease.own.entry.slot)
    else:
        variables = {} if need.count else write_masks([], [], pool.masks, pool.ids)
    if pool.simulate:
        variables["ACCELSHARD_SIMULATE"] = pool.simulate
    replaced = {name: environ[name] for name in [*variables, LEASE_VARIABLE] if name in environ}
    if outer := InheritedLease.of(environ):
        # Held whole, the variable would double in length at each depth.
        replaced[LEASE_VARIABLE] = outer.replace(added=(), replaced={}).encode()
    inherited = InheritedLease(
        root=lease.within[-1] if lease else "",
        within=lease.within if lease else (),
        request=InheritedLease.describe_request(need, pool),
        label=settings.label,
        min_devices_met=max(pool.min_devices, pool.min_devices_met),
        interpreter=accelshard.interpreter,
        library_path=accelshard.library_path,
        devices=tuple(device.encode() for device in lease.shown) if lease else (),
        added=tuple(name for name in [*variables, LEASE_VARIABLE] if name not in environ),
        replaced=replaced,
    )
    return variables | {LEASE_VARIABLE: inherited.encode()}


def _memory_variables(need: Need, devices: list[Device], scripts_limit: str) -> dict[str, str]:
    if need.exclusive:
        return {}
    variables = {"TF_PER_DEVICE_MEMORY_LIMIT_MB": scripts_limit} if scripts_limit else {}
    share = min(need.share(device) for device in devices)
    if share < WHOLE or need.states_memory:
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        variables["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    if need.states_memory:
        smallest = min(device.memory_bytes for device in devices)
        size = need.memory_bytes or smallest * need.memory_share // WHOLE
        fraction = need.memory_share / WHOLE or size / smallest
        variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{fraction:.4g}"
        if size:
            variables["TF_PER_DEVICE_MEMORY_LIMIT_MB"] = str(max(1, size // MIB))
            variables["CUPY_GPU_MEMORY_LIMIT"] = str(size)
    return variables


def for_shard(argument: str, index: int | str) -> str:
    """With the shard's number for each {shard}. ${shard} is a shell's."""
    pieces = argument.split("${shard}")
    return "${shard}".join(piece.replace("{shard}", str(index)) for piece in pieces)
