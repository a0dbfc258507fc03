"""What each release stored still opens whole."""

import json
import os
import re
import shlex
import shutil
from contextlib import ExitStack

import pytest

from support import suites
from support.samples import SAMPLES, assert_includes, each_release_with
from support.suites import cases_in

SECOND = SAMPLES / "0.2.0"
# The user is the files' owner, and the review's wording may change.
MAY_DIFFER = ("user", "limit", "remedy", "changes")


def variable(path):
    return path.read_text().strip()


def document(path):
    return json.loads(path.read_text())


@pytest.fixture
def ledger(machine, release):
    """The sample entries, alive. The first lease has all of the first device."""
    machine.simulate("2xh100").state.mkdir()
    with ExitStack() as writers:
        for info in (release / "ledger").iterdir():
            shutil.copy(info, machine.state)
            os.mkfifo(fifo := machine.state / info.stem)
            writers.enter_context(fifo.open("r+b", buffering=0))
        yield


@each_release_with("ledger")
def test_ledger_entries(machine, release, ledger):
    assert_includes(machine.status(), document(release / "status.json"))
    assert machine.is_full(CUDA_VISIBLE_DEVICES="0")


@each_release_with("ledger")
def test_a_run_inside_its_lease(machine, release, ledger):
    lease = variable(release / "ACCELSHARD_LEASE")
    inside = {"ACCELSHARD_LEASE": lease, "CUDA_VISIBLE_DEVICES": "0"}
    assert machine.mask("--memory", "25%", "--wait", "0", **inside) == "0"
    case = "def test_it(accelerators): assert accelerators[0].arch == 'sm90'"
    assert "1 passed" in machine.call("pytest", machine.write("test_it.py", case), **inside).stdout


@pytest.mark.parametrize("release", [SECOND], ids=[SECOND.name])
def test_its_nested_lease_takes_from_the_outer_share_and_offers_its_own(machine, release, ledger):
    outer, inner = (
        {"ACCELSHARD_LEASE": variable(release / name), "CUDA_VISIBLE_DEVICES": "0"}
        for name in ("ACCELSHARD_LEASE", "ACCELSHARD_LEASE.nested")
    )
    assert machine.is_full("--memory", "50%", **outer)
    seen = machine.environment("--memory", "75%", "--wait", "0", "--min-devices", "2", **inner)
    assert seen["ACCELSHARD_SLOT"] == "4"  # its four leases have the lower ones


@each_release_with("state")
@pytest.mark.parametrize("suffix", ["", ".old"])
def test_history(machine, release, suffix):
    machine.state.mkdir()
    for file in (release / "state").iterdir():
        shutil.copy(file, machine.state / f"{file.name}{suffix}")
    report = json.loads(machine.ok("report", "--format", "json"))
    assert_includes(report, document(release / "report.json"), MAY_DIFFER)


@each_release_with("results")
def test_its_results_folder(machine, release):
    result = machine.run("merge", "--junit-xml=all.xml", release / "results")
    counts = "2 passed, 1 left out for lack of hardware, 1 passed on a later attempt"
    assert (result.returncode, counts in result.stderr) == (0, True), result.stderr
    assert "<flakyFailure" in (machine.cwd / "all.xml").read_text()
    report = json.loads(machine.ok("report", "--format", "json", release / "results"))
    assert_includes(report, document(release / "results-report.json"), MAY_DIFFER)


def test_the_review_in_its_history(machine):
    shutil.copytree(SECOND / "state", machine.state)
    review = json.loads(machine.ok("report", "--format", "json", "--run", "2b78a261"))["review"]
    assert_includes(review, {"run": "2b78a261", "seconds": 26.348, "lower_bound_seconds": 2.034})
    assert "test_it.py::test_wide" in review["limit"]
    assert 'write memory = "7GiB"' in review["changes"][0]


def test_its_estimates_are_used_and_kept(machine):
    file = shutil.copy(SECOND / "estimates.json", machine.folder)
    machine.simulate("1xh100").write("test_it.py", "def test_large(): pass")
    machine.ok("pytest", "-n1", ACCELSHARD_ESTIMATES=file)
    [run] = [run for run in machine.runs() if run["cases"]]
    *others, large = document(SECOND / "estimates.json")["estimates"]
    assert run["leased_memory_bytes"] >= large["peak_bytes"]  # over two slots
    kept = document(machine.folder / "estimates.json")["estimates"]
    assert [entry for entry in kept if entry["test"] != large["test"]] == others


def rules_of(release, config):
    text = (release / "remote.bazelrc").read_text()
    [flag] = shlex.split(re.search(rf':{config} (".*ACCELSHARD_RULES.*)', text)[1])
    return flag.removeprefix("--test_env=ACCELSHARD_RULES=")


@each_release_with("remote.bazelrc")
@pytest.mark.parametrize(
    ("config", "target", "lease"),
    [
        ("single_gpu", "//tests:plain", "leased 1/8 of nvidia:1 ("),
        ("single_gpu", "//tests:big_one", "leased 12.6% of nvidia:1 ("),
        ("single_gpu", "//tests/collective:t", "leased all of nvidia:1, nvidia:2 ("),
        ("multi_gpu", "//tests:plain", "leased 1/8 of nvidia:1, nvidia:2, nvidia:3, nvidia:4 ("),
        ("cpu", "//tests:big_one", "leased 12.6% of nvidia:0 ("),
    ],
)
def test_the_needs_in_its_rules(machine, release, config, target, lease):
    machine.simulate("1xh100" if config == "cpu" else "1xl4,5xh100")
    rules = rules_of(release, config)
    result = machine.run("/bin/true", ACCELSHARD_RULES=rules, TEST_TARGET=target)
    assert (result.returncode, lease in result.stderr) == (0, True), result.stderr


@each_release_with("remote.bazelrc")
def test_the_exclusions_and_masks_in_its_rules(machine, release):
    rules = rules_of(release, "single_gpu").replace("|", r";masks=CUDA_VISIBLE_DEVICES=2\x2c3|", 1)
    result = machine.simulate("4xh100").run("/usr/bin/env", ACCELSHARD_RULES=rules)
    assert {"CUDA_VISIBLE_DEVICES=2", "GTEST_FILTER=*-SortingTest.*"} <= set(result.stdout.split())
    assert "(radix sort; a|b, c)" in result.stderr
    assert machine.mask(ACCELSHARD_RULES=rules_of(release, "cpu")) == ""


def test_its_packed_rules(machine):
    rules = variable(SECOND / "ACCELSHARD_RULES.packed")
    machine.simulate("4xh100")
    assert machine.mask(ACCELSHARD_RULES=rules, TEST_TARGET="//tests:last") == "0,1,2"


def test_the_needs_and_exclusions_for_cases_in_its_configuration(machine):
    shutil.copy(SECOND / "accelshard.toml", machine.cwd)
    machine.simulate("2xh100").write(
        "test_it.py",
        """
        import os, pytest

        @pytest.mark.gpu_2
        def test_by_marker(accelerators): assert len(accelerators) == 2

        @pytest.mark.large
        def test_by_id(): assert os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.25"

        @pytest.mark.parametrize("number", [1])
        def test_excluded(number): assert False
        """,
    )
    assert "2 passed, 1 skipped" in machine.ok("pytest", "-n1")


def workspace_with(machine, bazelrc):
    for file in (bazelrc, bazelrc.with_name("accelshard.toml")):
        shutil.copy(file, machine.cwd)
    machine.write("MODULE.bazel", "")
    machine.write(".bazelrc", f"try-import %workspace%/{bazelrc.name}")
    machine.env["ACCELSHARD_BAZEL"] = "true"


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("0.1.0/remote.bazelrc", "--remote --preset=jax --simulate=4xh100"),
        ("0.2.0/remote.bazelrc", "--remote --preset=jax --simulate=4xh100"),
        ("0.2.0/described.bazelrc", "--remote --no-patterns --capability=8.0 --prefix=gpu_"),
        ("0.2.0/local.bazelrc.in", "--preset=jax"),
    ],
)
def test_doctor_gives_the_command_that_regenerates_its_bazelrc(machine, file, options):
    """Those releases' files lack the checks, so they can let a test pass on too few devices."""
    workspace_with(machine.simulate("1xl4,2xh100"), SAMPLES / file)
    [command] = re.findall(r"is stale.*\n.*run `(.*)`", machine.run("doctor").stdout)
    assert f"{file.partition('/')[2]} {options}" in command
    assert machine.call(*shlex.split(command)).returncode == 0
    assert "1 generated file" in machine.ok("doctor")


@each_release_with("durations.json")
def test_its_durations_are_merged(machine, release):
    file = machine.cwd / ".accelshard-durations.json"
    shutil.copy(release / "durations.json", file)
    part = machine.write(f"{file.name}.1-of-2.accelshard-part", '{\n "b.py::test_b": 2.0\n}\n')
    machine.ok("merge-durations")
    assert document(file) == document(release / "durations.json") | {"b.py::test_b": 2}
    assert not part.exists()


def test_its_durations_balance_shards(machine):
    machine.write("test_suite.py", suites.PYTEST_SUITE)
    durations = (SAMPLES / "0.1.0/durations.json").read_text()
    durations = durations.replace("gone.py::test_a", "test_suite.py::test_plain[1]")
    machine.write(".accelshard-durations.json", durations)
    first = cases_in(machine.ok("exec", "--shard", "0/7", "--", "pytest", "-s"))
    assert first == ["test_plain[0]"]
