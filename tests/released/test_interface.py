"""The commands, options, variables and JSON keys of release 701dc07 still exist."""

import json
import re

import pytest

from support.machine import assert_refused

SELECTION = "--simulate --preset --capability --tags"
OPTIONS = {
    "exec": "--gpus --slots-per-device --memory --exclusive --wait --simulate --ids --shards "
    "--shard --junit-xml",
    "devices": "--json --simulate --slots-per-device",
    "status": "--json --watch --simulate",
    "doctor": "--simulate",
    "tags": f"--config {SELECTION}",
    "exclusions": "--json --patterns --simulate",
    "bazelrc": f"-o --output --prefix --remote --run-under --no-patterns {SELECTION} "
    "--slots-per-device --ids",
    "bazel": f"{SELECTION} --slots-per-device --ids",
    "report": "--format --since",
    "merge-durations": "-o --output",
}
VARIABLES = """GPUS SLOTS_PER_DEVICE MEMORY EXCLUSIVE WAIT SIMULATE IDS VENDOR MIN_CAPABILITY
    STATE_DIR SYSROOT RULES"""
ENTRY = "label user pid since gpus devices share simulated"
RUN = "label started seconds waited_seconds status leaks devices simulated"
DOCUMENTS = {
    "devices --json": {
        "devices": "id vendor index name arch memory_bytes slots usable reason simulated"
    },
    "status --json": {"leases": ENTRY, "waiting": ENTRY},
    "exclusions --json": {"exclusions": "targets cases reason"},
    "report --format json": {
        "devices": "id name runs failures busy_seconds leased_seconds",
        "runs": RUN,
        "slowest": RUN,
        "leaking": RUN,
    },
}


@pytest.mark.parametrize("command", OPTIONS)
def test_options(machine, command):
    listed = machine.ok(command, "--help").partition("Options:")[2]
    assert set(OPTIONS[command].split()) <= set(re.findall(r"(?<= )--?[a-z-]+", listed))


def test_pytests_options(machine):
    listed = set(re.findall(r"--accelshard[a-z-]*", machine.call("pytest", "--help").stdout))
    assert {"--accelshard", "--accelshard-store-durations", "--accelshard-durations"} <= listed


@pytest.mark.parametrize("name", VARIABLES.split())
def test_variables_are_read(machine, name):
    variable = f"ACCELSHARD_{name}"
    assert_refused(machine.run("/bin/echo", **{variable: "nonsense"}), variable)


def test_json_keys(machine):
    machine.write("accelshard.toml", "[[exclude]]\ncases = 'A.b'\nreason = 'r'")
    machine.simulate("1xh100", slots=1).ok("/bin/sh", "-c", "sleep 600 > /dev/null &")
    machine.hold()
    machine.request().queued()
    for command, lists in DOCUMENTS.items():
        document = json.loads(machine.ok(*command.split()))
        assert document["version"] == 1
        for name, keys in lists.items():
            assert set(keys.split()) <= document[name][0].keys(), (command, name)
    assert {"start", "end", "failures", "waited_seconds", "longest_waiting"} <= document.keys()
