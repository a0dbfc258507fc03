"""Pretend devices, from a spec such as `2xh100,1xl4`."""

from accelshard.devices import MIB, Device
from accelshard.devices.vendors import vendor, vendor_names

MAX_DEVICES = 256


def simulate(spec: str) -> list[Device]:
    """Make the devices of a spec. Raises ValueError, with the fix, for a bad one."""
    makers = {model: name for name in vendor_names() for model in vendor(name).MODELS}
    devices: list[Device] = []
    for term in "".join(spec.lower().split()).split(","):
        count, _, model = term.partition("x") if term[:1].isdecimal() else ("1", "", term)
        if model not in makers or not count.isdecimal():
            raise ValueError(f"write COUNTxMODEL, as in 4xh100, with one of {', '.join(makers)}")
        if len(count) > 9 or not 0 < int(count) <= MAX_DEVICES - len(devices):
            raise ValueError(f"simulate from 1 to {MAX_DEVICES} devices")
        maker = vendor(makers[model])
        name, arch, mebibytes = maker.MODELS[model]
        first = sum(device.vendor == makers[model] for device in devices)
        for index in range(first, first + int(count)):
            device = Device(
                vendor=makers[model],
                index=index,
                name=name,
                arch=arch,
                memory_bytes=mebibytes * MIB,
                simulated=True,
            )
            # Hex digits that differ early, for masks with short prefixes.
            serial = f"{index:02x}{model.encode().hex():0<14.14}"
            devices.append(maker.simulate(device, serial))
    return devices
