"""How many tests the generated configs run at once."""

import json
import re

import pytest

from support import sysfs

SINGLE = "--config=single_gpu"


@pytest.fixture
def one_core(machine):
    sysfs.put(machine.sysroot / "sys/fs/cgroup/cpu.max", "100000 100000")


def test_job_counts_follow_slots_cores_memory_and_cgroups(machine):
    def jobs(config="single_gpu", *options):
        text = machine.ok("bazelrc", *options)
        return int(re.search(rf"{config} --local_resources=\w+=(\d+)", text)[1])

    machine.simulate("2xh100", slots=3)
    for file, limit in (("cpu.max", "100000 100000"), ("memory.max", 7 << 30)):
        sysfs.put(path := machine.sysroot / "sys/fs/cgroup" / file, limit)
        assert jobs() == 1
        path.unlink()
    machine.write("accelshard.toml", "jobs = 32")
    assert (jobs(), jobs("cpu"), jobs("multi_gpu")) == (6, 32, 1)
    assert jobs("multi_gpu", "--preset", "jax") == 3


def test_only_jobs_and_slots_lower_jaxs_multi_gpu_count(machine, one_core):
    for configuration, jobs in (("", 8), ("jobs = 32", 8), ("jobs = 5", 5)):
        machine.write("accelshard.toml", configuration)
        text = machine.ok("bazelrc", "--simulate=2xh100", "--preset=jax")
        assert f"multi_gpu --local_resources=accelshard_tests={jobs}\n" in text


@pytest.mark.every_bazel
@pytest.mark.parametrize(
    ("configuration", "options", "config"),
    [("jobs = 8", [], SINGLE), ("", ["--preset=jax"], "--config=multi_gpu")],
    ids=["jobs", "jax"],
)
def test_eight_run_at_once_on_any_cores(workspace, machine, configuration, options, config):
    shared = machine.state.parent
    together = f"""mktemp {shared}/began.XXXXXX
        until test $(ls {shared}/began.* | wc -l) -ge 8; do sleep 0.05; done"""
    tags = ["multiaccelerator"] if options else []
    workspace.build_file(f'[test("t%d" % n, tags = {tags}) for n in range(8)]', together)
    machine.write("accelshard.toml", configuration)
    workspace.generate("--simulate=2xh100", *options)
    earlier = "--local_test_jobs=1"
    assert len(workspace.passes(earlier, config, "--test_timeout=60", "//...")) == 8


@pytest.mark.every_bazel
@pytest.mark.parametrize(("jobs", "tags"), [(1, []), (4, ["resources:board:2"])])
def test_the_count_and_resource_tags_make_tests_take_turns(workspace, machine, jobs, tags):
    busy = machine.state.parent / "busy"
    # No event says that Bazel has chosen not to start a test.
    alone = f"mkdir {busy} && sleep 1 && rmdir {busy}"
    workspace.build_file(f'[test("t%d" % n, tags = {tags}) for n in range(3)]', alone)
    machine.write("accelshard.toml", f"jobs = {jobs}")
    workspace.generate("--simulate=1xh100")
    assert len(workspace.passes("--local_resources=board=3", "--jobs=4", SINGLE, "//...")) == 3


@pytest.mark.every_bazel
def test_the_users_own_jobs_always_win(workspace, machine, one_core):
    workspace.build_file('test("t")')
    machine.write("accelshard.toml", "jobs = 8")
    workspace.generate("--simulate=1xh100")

    def jobs(rc, *arguments):
        machine.write(".bazelrc", f"{rc}\nimport accelshard.bazelrc")
        workspace.passes(*arguments, "--build_event_json_file=events", "//:t")
        events = map(json.loads, (workspace.path / "events").read_text().splitlines())
        [line] = [e["optionsParsed"]["cmdLine"] for e in events if "optionsParsed" in e]
        return [word for word in line if word.startswith("--jobs=")][-1]

    assert jobs("", SINGLE) == "--jobs=108"  # with spare ones, for the tests that mixed_gpu holds
    for rc, *arguments in (
        ("", "--jobs=50", SINGLE),
        ("", SINGLE, "-j", "50"),
        ("common --jobs=50", SINGLE),
        ("build --jobs=50", SINGLE),
        ("build:mine --jobs=50", "--config=mine", SINGLE),
        ("common --config=mine\ncommon:mine --jobs=50", SINGLE),
        ("common --enable_platform_specific_config\nbuild:linux --jobs=50", SINGLE),
    ):
        assert jobs(rc, *arguments) == "--jobs=50", (rc, arguments)
    assert workspace.bazel("query", "//:t").status == 0
    machine.write(".bazelrc", "import accelshard.bazelrc")
    assert "WARNING" not in workspace.bazel("test", SINGLE, "//:t").output
