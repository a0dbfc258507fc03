"""Each release's commands, options, variables, marker, fixture and JSON still exist.

The JSON of `status` and `report` is in test_stored_data.py, beside the files that it shows.
"""

import json
import re
import shutil

import pytest

from support.machine import assert_refused
from support.samples import RELEASES, assert_includes, each_release_with

VARIABLES = {
    "0.1.0": "GPUS SLOTS_PER_DEVICE MEMORY EXCLUSIVE WAIT SIMULATE IDS VENDOR MIN_CAPABILITY "
    "STATE_DIR SYSROOT RULES",
    "0.2.0": "MEASURE MIN_DEVICES REQUIRE_ALL STRICT_MEMORY",
}
SCRIPTS_VARIABLES = "TF_GPU_COUNT TF_TESTS_PER_GPU JAX_ACCELERATOR_COUNT JAX_TESTS_PER_ACCELERATOR"
GIVEN_TO_A_TEST = """ACCELSHARD_SIMULATE ACCELSHARD_SLOT CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER
    XLA_PYTHON_CLIENT_PREALLOCATE XLA_PYTHON_CLIENT_MEM_FRACTION TF_FORCE_GPU_ALLOW_GROWTH
    TF_PER_DEVICE_MEMORY_LIMIT_MB CUPY_GPU_MEMORY_LIMIT PYTORCH_ALLOC_CONF"""
PYTESTS_OPTIONS = {
    "0.1.0": "--accelshard --accelshard-store-durations --accelshard-durations",
    "0.2.0": "--accelshard-shard-by auto file class case",
}


def options_by_command():
    """A line of options.txt has a command, its options, and the words that they take."""
    options = {}
    for release in RELEASES:
        for command, *words in map(str.split, (release / "options.txt").read_text().splitlines()):
            options.setdefault(command, set()).update(words)
    return options


def listed_in(help_text):
    """The words of its first column, since a description may mention any option."""
    column = re.findall(r"^  (-.*?)(?:  |$)", help_text, re.MULTILINE)
    return set(re.findall(r"[\w-]+", " ".join(column)))


def words_of(by_release):
    return " ".join(by_release.values()).split()


@pytest.mark.parametrize("command", options_by_command())
def test_options(machine, command):
    listed = listed_in(machine.ok(command, "--help").partition("Options:")[2])
    assert options_by_command()[command] <= listed


def test_pytests_options(machine):
    group = machine.call("pytest", "--help").stdout.partition("\naccelshard:\n")[2]
    assert set(words_of(PYTESTS_OPTIONS)) <= listed_in(group.partition("\n\n")[0])


@pytest.mark.parametrize(
    "variable",
    [*(f"ACCELSHARD_{name}" for name in words_of(VARIABLES)), *SCRIPTS_VARIABLES.split()],
)
def test_variables_are_read(machine, variable):
    assert_refused(machine.run("/bin/echo", **{variable: "nonsense"}), variable)


def test_the_variable_that_names_bazel_is_read(machine):
    result = machine.run("bazel", "test", "//...", ACCELSHARD_BAZEL="nonsense")
    assert_refused(result, "nonsense", status=127)


def test_the_variables_that_a_test_is_given(machine):
    seen = machine.environment("--simulate=1xh100", "--memory=1GiB", "--strict-memory")
    assert set(GIVEN_TO_A_TEST.split()) <= seen.keys()


def test_the_markers_keys_and_the_fixtures_fields(machine):
    machine.simulate("1xl4,2xh100").write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.accelerator(
            gpus=2, memory="1GiB", exclusive=False, vendor="nvidia", min_capability="9.0"
        )
        def test_it(accelerators):
            it = accelerators[1]
            assert (it.id[:6], it.vendor, it.index, it.arch) == ("GPU-02", "nvidia", 2, "sm90")
            assert (it.name, it.memory_bytes) == ("NVIDIA H100 80GB HBM3", 85520809984)
        """,
    )
    assert "1 passed" in machine.ok("pytest", "-n1", "--strict-markers")


@each_release_with("devices.json")
@pytest.mark.parametrize("command", ["devices", "exclusions"])
def test_json(machine, release, command):
    shutil.copy(release / "accelshard.toml", machine.cwd)
    document = json.loads(machine.simulate("1xl4,2xh100").ok(command, "--json"))
    assert_includes(document, json.loads((release / f"{command}.json").read_text()))
