"""The wrapper under real Bazel, in its sandbox."""

import re
import shutil
import sys

import pytest

from support import pythons, suites
from support.machine import ACCELSHARD, PATIENCE, eventually
from support.suites import cases_in


def wrapped(machine):
    """Flags that bring the test's own pool and driver into the sandbox, and change nothing else."""
    names = [name for name in machine.env if name.startswith(("ACCELSHARD_", "LD_"))]
    return [f"--run_under={ACCELSHARD}", *(f"--test_env={name}" for name in names)]


@pytest.fixture
def shared(machine):
    """A folder that every sandbox sees, which now holds the machine's driver."""
    folder = machine.state.parent
    machine.driver = folder / "driver"
    machine.env["ACCELSHARD_SYSROOT"] = str(folder)
    return folder


def occupying(shared):
    """Fails if its device is taken, and stays until all four have been taken at once."""
    return f"""
        mkdir {shared}/busy$CUDA_VISIBLE_DEVICES || exit 1
        echo "mask=$CUDA_VISIBLE_DEVICES pid1=$(cat /proc/1/comm)"
        until test -e {shared}/full; do
            test $(ls -d {shared}/busy* | wc -l) = 4 && touch {shared}/full; sleep 0.05
        done
        rmdir {shared}/busy$CUDA_VISIBLE_DEVICES"""


EIGHT_TESTS = '[test("t%d" % n) for n in range(8)]'
SIX_JOBS = ["--jobs=6", "--local_test_jobs=6", "//..."]


@pytest.mark.every_bazel
def test_eight_tests_share_four_gpus_without_overlap(workspace, machine, shared):
    machine.nvidia({}, {}, {}, {})
    machine.env["ACCELSHARD_SLOTS_PER_DEVICE"] = "1"
    workspace.build_file(EIGHT_TESTS, occupying(shared))
    assert len(workspace.passes(*wrapped(machine), *SIX_JOBS)) == 8
    seen = {workspace.mask(f"t{n}") for n in range(8)}
    assert seen == {f"{n} pid1=linux-sandbox" for n in range(4)}


def test_two_servers_and_a_plain_run_draw_on_one_pool(bazel_servers, machine, shared):
    machine.nvidia({}, {}, {}, {})
    machine.env["ACCELSHARD_SLOTS_PER_DEVICE"] = "1"
    script = f"until test -e {shared}/go; do sleep 0.05; done; {occupying(shared)}"
    processes = [machine.start("exec", "--", "sh", "-c", script)]
    for name in ("main", "second"):
        workspace = bazel_servers.workspace(machine, name)
        workspace.build_file(EIGHT_TESTS, script)
        processes.append(machine.spawn(workspace.launcher, "test", *wrapped(machine), *SIX_JOBS))
    eventually(lambda: len(machine.status()["waiting"]) == 1 + 6 + 6 - 4)
    (shared / "go").touch()
    assert [process.wait(PATIENCE) for process in processes] == [0, 0, 0]
    runs = machine.runs()
    assert (len(runs), len({run["devices"][0] for run in runs})) == (17, 4)


@pytest.mark.every_bazel
def test_retries_timeouts_and_coverage_behave_as_unwrapped(workspace, machine, shared):
    machine.simulate("1xh100")
    workspace.build_file(
        'test("flaky")\ntest("slow")\ntest("covered")\nfilegroup(name = "x", srcs = ["test.sh"])',
        f"""case $TEST_TARGET in
            *flaky) mkdir {shared}/tried && exit 1; rmdir {shared}/tried;;
            *slow) trap 'echo got TERM; exit 1' TERM; sleep 600 & wait;;
            *) echo "cwd=${{PWD##*/}} $COVERAGE";;
        esac""",
    )
    reports = [f"--coverage_{kind}_generator=//:x" for kind in ("report", "output")]
    observed = []
    for flags in ([], wrapped(machine)):
        flaky = workspace.bazel("test", *flags, "--flaky_test_attempts=2", "//:flaky")
        slow = workspace.bazel("test", *flags, "--test_timeout=5", "//:slow")
        covered = workspace.bazel(
            "coverage", *flags, *reports, "--combined_report=none", "//:covered"
        )
        observed.append(
            (
                (flaky.status, flaky.named("FLAKY")),
                (slow.status, slow.named("TIMEOUT"), workspace.log("slow").count("got TERM")),
                (covered.status, re.findall("cwd=.+", workspace.log("covered"))),
                (workspace.path / "bazel-testlogs/covered/coverage.dat").read_text(),
            )
        )
    assert observed[0] == observed[1]
    assert observed[1][:3] == ((0, {"flaky"}), (3, {"slow"}, 1), (0, ["cwd=_main 1"]))
    assert "accelshard: leased" in workspace.log("covered")
    assert machine.status()["leases"] == []


@pytest.mark.every_bazel
@pytest.mark.parametrize(
    "flag", ["--test_env=ACCELSHARD_STATE_DIR=/tmp/leases", "--sandbox_tmpfs_path=/dev/shm"]
)
def test_a_state_directory_that_the_sandbox_hides_is_warned_of(workspace, machine, flag):
    workspace.build_file('test("t")')
    del machine.simulate("1xh100").env["ACCELSHARD_SYSROOT"]
    workspace.passes(*wrapped(machine), "//:t")
    assert "warning" not in workspace.log("t")
    workspace.passes(*wrapped(machine), flag, "--nocache_test_results", "//:t")
    assert "private to each test" in workspace.log("t")


def test_jaxs_command_line_needs_only_its_wrapper_changed(workspace, machine, shared):
    machine.nvidia({"sm": 100, "mib": 183359})
    workspace.build_file('test("single")\ntest("multi", tags = ["multiaccelerator"])', "env")
    jax = """--test_env=JAX_ACCELERATOR_COUNT=1 --test_env=JAX_TESTS_PER_ACCELERATOR=32
        --local_test_jobs=32 --test_tag_filters=-multiaccelerator
        --test_env=JAX_EXCLUDE_TEST_TARGETS=PmapTest.testSizeOverflow
        --test_env=XLA_PYTHON_CLIENT_ALLOCATOR=platform"""
    assert workspace.passes(*wrapped(machine), *jax.split(), "//...") == {"single"}
    assert "leased 1/32 of nvidia:0" in workspace.log("single")
    assert {
        "CUDA_VISIBLE_DEVICES=0",
        "JAX_EXCLUDE_TEST_TARGETS=PmapTest.testSizeOverflow",
        "TF_PER_DEVICE_MEMORY_LIMIT_MB=2048",
    } <= set(workspace.log("single").splitlines())


@pytest.mark.every_bazel
def test_shards_run_each_case_once(workspace, machine, googletest):
    shutil.copy(googletest, workspace.path)
    machine.simulate("2xh100").write("test_suite.py", suites.PYTEST_SUITE)
    machine.write(".accelshard-durations.json", '{"test_suite.py::test_plain[0]": 9, "other": 1}')
    workspace.build_file(
        """test("gtest", src = "sort_test", shard_count = 3)
        test("py", shard_count = 9, data = ["test_suite.py", ".accelshard-durations.json"])""",
        f"""export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
        exec {sys.executable} -m pytest -p accelshard -s test_suite.py "$@"
        """,
    )
    workspace.generate()
    workspace.passes("--config=single_gpu", "//...")
    assert cases_in(workspace.log("gtest")) == suites.GOOGLETEST_CASES
    assert cases_in(workspace.log("py")) == suites.PYTEST_CASES
    reports = [path.read_text() for path in workspace.path.glob("bazel-testlogs/py/*/test.xml")]
    assert sum(text.count("<testcase ") for text in reports) == len(suites.PYTEST_CASES)

    machine.write("accelshard.toml", "[[exclude]]\ncases = ['*Radix', '*radix']\nreason = 'r'")
    workspace.generate()
    store = "--test_arg=--accelshard-store-durations"
    workspace.passes("--config=single_gpu", "--test_filter=*Sort*", "//:gtest")
    workspace.passes("--config=single_gpu", "--test_filter=TestSort.*", store, "//:py")
    assert cases_in(workspace.log("gtest")) == ["SortingTest.Merge"]
    assert cases_in(workspace.log("py")) == ["TestSort.test_merge"]
    machine.ok("merge-durations", "bazel-testlogs/py")
    merged = (workspace.path / ".accelshard-durations.json").read_text()
    assert all(name in merged for name in ("test_plain[0]", "TestSort::test_merge"))


@pytest.mark.every_bazel
def test_a_case_that_exits_with_0_fails_its_target(workspace, machine):
    python = pythons.without_accelshard(machine, workspace.path / "venv")
    machine.simulate("1xh100").write("test_it.py", "import os\ndef test_it(): os._exit(0)")
    workspace.build_file(
        'test("t", data = ["test_it.py"])', f"exec {python} -c 'import pytest; pytest.main()'"
    )
    assert workspace.passes("//:t") == {"t"}
    outcome = workspace.bazel("test", *wrapped(machine), "//:t")
    assert "collected 1 item" in workspace.log("t")
    assert outcome.named("FAILED") == {"t"}


@pytest.mark.every_bazel
def test_a_sharded_test_that_ignores_the_protocol_still_fails(workspace, machine):
    workspace.build_file('test("t", shard_count = 2)')
    machine.simulate("1xh100")
    workspace.generate()
    assert workspace.bazel("test", "--config=single_gpu", "//:t").status != 0


def test_a_googletest_shard_that_crashes_reports_its_cases(workspace, machine, googletest):
    shutil.copy(googletest, workspace.path)
    machine.simulate("2xh100")
    workspace.build_file(
        'test("t", shard_count = 2, data = ["sort_test"])', "ABORT_IN=ScanTest.Max ./sort_test"
    )
    assert workspace.bazel("test", *wrapped(machine), "//:t").status == 3
    reports = workspace.path.glob("bazel-testlogs/t/*/test.xml")
    outcomes = dict(pair for report in reports for pair in suites.outcomes_in(report))
    passed = dict.fromkeys(suites.GOOGLETEST_CASES, "passed")
    assert outcomes == passed | {"ScanTest.Max": "error"}


def test_a_pytest_shard_runs_a_child_suite_whole_and_reports_a_crash(
    workspace, machine, googletest
):
    shutil.copy(googletest, workspace.path)
    machine.simulate("2xh100").write(
        "test_it.py",
        """
        import os, subprocess
        def test_a(): subprocess.run(["./sort_test"], check=True)
        def test_b(): assert os.environ["PYTHONHASHSEED"] == "0"
        def test_c(): pass
        def test_d(): os._exit(0)
        """,
    )
    pytest = f"{sys.executable} -m pytest -s -p no:randomly test_it.py"
    workspace.build_file(
        'test("t", shard_count = 2, data = ["test_it.py", "sort_test"])',
        f"{pytest} && {pytest} --collect-only",
    )
    outcome = workspace.bazel("test", *wrapped(machine), "//:t")
    assert outcome.status == 3
    assert cases_in(workspace.log("t")) == suites.GOOGLETEST_CASES
    reports = workspace.path.glob("bazel-testlogs/t/*/test.xml")
    outcomes = sorted(pair for report in reports for pair in suites.outcomes_in(report))
    assert [outcome for _, outcome in outcomes] == ["passed", "passed", "passed", "error"]
