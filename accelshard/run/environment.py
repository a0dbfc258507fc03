"""The variables that a lease gives a test."""

from __future__ import annotations

import os

import accelshard
from accelshard.devices.device import MIB, Device
from accelshard.devices.masks import write_masks
from accelshard.pool.pool import Lease
from accelshard.pool.request import WHOLE, Request
from accelshard.record import Record
from accelshard.run.settings import SCRIPT_VARIABLES

LEASE_VARIABLE = "ACCELSHARD_LEASE"
PYTEST_VARIABLE = "ACCELSHARD_PYTEST"  # set inside a pytest whose plugin is active
_PLUGIN_PATH = os.path.join(os.path.dirname(os.path.dirname(__file__)), "pytest_plugin", "site")


class Grant(Record):
    """What a test's environment says of its lease, for nested runs and the pytest plugin."""

    root: str = ""  # the ledger entry; "" on the CPU
    request: str = ""
    devices: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    replaced: dict[str, str] = {}
    library_path: tuple[str, ...] = ()

    @staticmethod
    def inherited(environ: dict[str, str]) -> Grant | None:
        try:
            grant = Grant.decode(environ[LEASE_VARIABLE])
        except (KeyError, ValueError):
            return None
        return grant if grant.request and "/" not in grant.root else None

    def leased_devices(self) -> list[Device]:
        return [Device.decode(line) for line in self.devices]

    def undo(self, environ: dict[str, str]) -> dict[str, str]:
        """The environment as it was before this lease."""
        return {k: v for k, v in environ.items() if k not in self.added} | self.replaced


def lease_variables(
    request: Request, lease: Lease | None, environ: dict[str, str]
) -> dict[str, str]:
    if lease:
        variables = lease.mask | _memory_variables(request, lease.devices, environ)
    else:
        variables = {} if request.gpus else write_masks([], [], environ, request.ids)
    if request.simulate:
        variables["ACCELSHARD_SIMULATE"] = request.simulate
    grant = Grant(
        root=lease.root if lease else "",
        request=request.replace(gpus=request.gpus).encode(),  # never empty, even if all is default
        library_path=accelshard.library_path,
        devices=tuple(device.encode() for device in lease.devices) if lease else (),
        added=tuple(name for name in [*variables, LEASE_VARIABLE] if name not in environ),
        replaced={name: environ[name] for name in [*variables, LEASE_VARIABLE] if name in environ},
    )
    return variables | {LEASE_VARIABLE: grant.encode()}


def _memory_variables(
    request: Request, devices: list[Device], environ: dict[str, str]
) -> dict[str, str]:
    if request.exclusive:
        return {}
    variables = {}
    for variable, (_, limit) in SCRIPT_VARIABLES.items():
        if environ.get(variable, "").strip():
            variables["TF_PER_DEVICE_MEMORY_LIMIT_MB"] = limit
    share = min(request.share(device) for device in devices)
    if share < WHOLE or request.states_memory:
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        variables["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    if request.states_memory:
        smallest = min(device.memory_bytes for device in devices)
        size = request.memory_bytes or smallest * request.memory_share // WHOLE
        fraction = request.memory_share / WHOLE or size / smallest
        if not environ.get("XLA_CLIENT_MEM_FRACTION"):  # having both names is an error in JAX
            variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{fraction:.4g}"
        if size:
            variables["TF_PER_DEVICE_MEMORY_LIMIT_MB"] = str(max(1, size // MIB))
            variables["CUPY_GPU_MEMORY_LIMIT"] = str(size)
    return {name: value for name, value in variables.items() if name not in environ}


def plugin_variables(
    command: list[str], environ: dict[str, str], excluding: bool
) -> dict[str, str]:
    """Offer the pytest plugin to a Python that lacks it, wherever pytest may need it."""
    words = {os.path.basename(word) for argument in command for word in argument.split()}
    wanted = (
        excluding
        or words & {"pytest", "py.test", "-mpytest"}
        or environ.keys() & {"TEST_TOTAL_SHARDS", "TESTBRIDGE_TEST_ONLY"}
    )
    paths = environ["PYTHONPATH"].split(":") if environ.get("PYTHONPATH") else []
    if not wanted or _PLUGIN_PATH in paths:
        return {}
    return {"PYTHONPATH": ":".join([*paths, _PLUGIN_PATH])}
