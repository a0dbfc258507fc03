"""Files of JAX's own tests, under its ci/run_pytest_rocm.sh and under `accelshard pytest`.

JAX is its CPU build, and is given as many devices as the mask names.
"""

import argparse
import json
import re
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

from harness import ACCELSHARD, host, row

DEVICES = 4
FILES = ("aot", "array", "custom_partitioning", "multi_device", "random", "stax", "tree_util")
SCRIPT = "ci/run_pytest_rocm.sh"
RECIPE = re.search(
    r"```sh\n(export JAX_SKIP_SLOW_TESTS.*?)```",
    (Path(__file__).parents[1] / "docs/migration.md").read_text(),
    re.DOTALL,
)[1]
PLUGIN = f"""
import os

def pytest_collection():
    mask = os.environ.get("ROCR_VISIBLE_DEVICES")
    os.environ["JAX_NUM_CPU_DEVICES"] = str({DEVICES} if mask is None else mask.count(",") + 1)
    from jax._src import test_util
    test_util.request_cpu_devices = lambda count: None  # or a test file would ask for 8

def pytest_json_runtest_metadata(call):
    import jax
    return {{"devices": jax.device_count()}}
"""
# What the script calls before it runs any test.
STAND_INS = {
    "bin/rocminfo": f"#!/bin/sh\nyes 'Device Type: GPU' | head -{DEVICES}",
    "bin/rocm-smi": f"#!/bin/sh\necho 'VRAM Total Memory (B): {64 << 30}'",
    "ci/envs/default.env": "JAXCI_PYTHON=python JAXCI_ENABLE_X64=0",
    "ci/utilities/install_wheels_locally.sh": "",
    "plugins/uv.py": "",
    "plugins/devices_by_mask.py": PLUGIN,
}


def outcomes(machine, title, *command):
    """Each case's outcome, with the number of devices that it saw."""
    shutil.rmtree(machine.cwd / "logs", ignore_errors=True)
    started = time.perf_counter()
    result = machine.call(*command)
    seconds = time.perf_counter() - started
    reports = [json.loads(path.read_text()) for path in machine.cwd.glob("logs/*.json")]
    if not reports:
        sys.exit(result.stdout + result.stderr)
    cases = {
        test["nodeid"]: (test["outcome"], test.get("metadata", {}).get("devices"))
        for report in reports
        for test in report["tests"]
    }
    row(title, f"exit {result.returncode} after {seconds:.0f} s")
    for (outcome, devices), count in sorted(Counter(cases.values()).items(), key=str):
        row(f"  {outcome} with {devices} devices", str(count))
    return cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of JAX, at the release that is installed")
    parser.add_argument("bin", type=Path, help="with that JAX's python and pytest")
    arguments = parser.parse_args()
    with host(0) as machine:
        for name in [
            SCRIPT,
            "conftest.py",
            "pyproject.toml",
            *(f"tests/{f}_test.py" for f in FILES),
        ]:
            (machine.cwd / name).parent.mkdir(exist_ok=True)
            shutil.copy(arguments.checkout / name, machine.cwd / name)
        for name, text in STAND_INS.items():
            machine.write(name, text, 0o755)
        (machine.cwd / "bin/accelshard").symlink_to(ACCELSHARD)
        machine.simulate(f"{DEVICES}xmi210").env |= {
            "PATH": f"{machine.cwd}/bin:{arguments.bin.absolute()}:/usr/bin:/bin",
            "PYTHONPATH": str(machine.cwd / "plugins"),
            "PYTEST_PLUGINS": "devices_by_mask",
        }
        theirs = outcomes(machine, "the script", "bash", SCRIPT)
        ours = outcomes(machine, "accelshard pytest", "bash", "-c", RECIPE)
    unlike = {case for case, _ in theirs.items() ^ ours.items()}
    # The script leaves a case skipped on one device, where we try it again on all.
    retried = {case for case in unlike & ours.keys() if theirs.get(case) == ("skipped", 1)}
    row("cases that only we ran", str(sum(ours[case][0] == "passed" for case in retried)))
    unlike = sorted(unlike - retried)
    row("cases that differ", f"{len(unlike)} of {len(theirs)}", "0", not unlike)
    for case in unlike[:20]:
        print(case, theirs.get(case), ours.get(case))


if __name__ == "__main__":
    main()
