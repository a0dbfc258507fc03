"""The errors that spoil a GPU context, so that only a new process can use the device again."""

import re

# The errors after which CUDA's header says that the process must be relaunched, and the two for
# failed hardware. Frameworks quote either the runtime's words, which HIP copies, or the name.
_STICKY = (
    "illegal memory access|launch timed out and was terminated|device-side assert triggered"
    "|hardware stack error|illegal instruction was encountered|misaligned address"
    "|not supported on global/shared address space|invalid program counter"
    "|unspecified launch failure|tensor memory not completely freed"
    "|Invalid access of peer GPU memory|MPS client has been terminated"
    "|uncorrectable (ECC|NVLink) error"
    "|(cuda|hip)_?error_?(illegal_?(address|instruction)|launch_?(timeout|fail)|assert|contained"
    "|hardware_?stack|misaligned_?address|invalid_?(address_?space|pc)|tensor_?memory_?leak"
    "|mps_?client_?terminated|external_?device|(ecc|nvlink)_?(un|not)correctable)"
)


def sticky_error_in(text: str) -> str:
    found = re.search(_STICKY, text, re.IGNORECASE)
    return found[0] if found else ""
