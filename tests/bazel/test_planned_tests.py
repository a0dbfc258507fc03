"""What a test gets, and leaves, under `accelshard bazel test`."""

import json
import os
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from support.machine import PATIENCE, eventually

# A query cannot say what a select() comes to, so only the wrapper sees this mask.
HIDDEN_LATE = 'select({":opt": {}, "//conditions:default": {"CUDA_VISIBLE_DEVICES": "-1"}})'


@pytest.mark.every_bazel
def test_a_test_whose_env_hides_every_gpu_runs_on_the_cpu(workspace, machine):
    workspace.build_file(
        f"""config_setting(name = "opt", values = {{"compilation_mode": "opt"}})
        test("plain", env = {{"CUDA_VISIBLE_DEVICES": ""}})
        test("wide", env = {{"CUDA_VISIBLE_DEVICES": ""}}, tags = ["requires-gpu-nvidia:8"])
        test("late", env = {HIDDEN_LATE}, tags = ["gpu"])
        test("second", env = {{"CUDA_VISIBLE_DEVICES": "1"}})"""
    )
    machine.simulate("2xh100")
    workspace.drives("--require-all", "//...")
    assert [workspace.mask(name) for name in ("plain", "wide", "late", "second")] == [
        *[""] * 3,
        "1",
    ]


def test_it_runs_on_a_host_with_no_gpu_too(workspace, machine):
    workspace.build_file(
        """gpu_test("hidden", gpus = 2, env = {"CUDA_VISIBLE_DEVICES": ""})
        test("first", env = {"CUDA_VISIBLE_DEVICES": "0"}, tags = ["gpu"])"""
    )
    assert workspace.drives("//...").named("PASSED") == {"hidden"}
    machine.simulate("2xh100")
    workspace.drives("--require-all", "//:hidden", CUDA_VISIBLE_DEVICES="")


@pytest.mark.every_bazel
@pytest.mark.parametrize("flag", ["--test_env", "--action_env"])
def test_no_default_lowers_what_tags_ask_for(workspace, machine, flag):
    workspace.build_file(
        """gpu_test("counted", memory = "10GiB", tags = ["multi_gpu", "requires-gpu-sm80-full:2"])
        gpu_test("all", tags = ["multiaccelerator"])
        gpu_test("stated", gpus = 1, tags = ["multi_gpu"])
        test("tagged", tags = ["requires-gpu-nvidia:2"])
        test("plain")"""
    )
    machine.simulate("3xh100")
    workspace.drives(f"{flag}=ACCELSHARD_GPUS=1", "//...")
    got = {run["label"][3:]: len(run["devices"]) for run in machine.runs()}
    assert got == {"counted": 2, "all": 3, "stated": 1, "tagged": 2, "plain": 1}
    assert "leased all of" in workspace.log("all")


def test_a_count_for_the_run_reaches_tests_and_their_cache_key(workspace, machine):
    workspace.build_file('test("t")')
    machine.simulate("3xh100")
    for count, mask in (("2", "0,1"), ("all", "0,1,2"), ("0", ""), ("", "0")):
        workspace.drives("//:t", ACCELSHARD_GPUS=count)
        assert workspace.mask("t") == mask


@pytest.mark.every_bazel
def test_a_stopped_test_times_out_and_its_xml_says_so(workspace, machine):
    machine.write("chain.sh", '#!/bin/sh\n"$@"; exit $?', 0o755)
    workspace.build_file('test("t")\nexports_files(["chain.sh"])', "echo '<&\1'; kill -STOP 0")
    machine.simulate("1xh100")
    flags = ["--test_timeout=1", "--local_termination_grace_seconds=0x1", "//:t"]
    assert workspace.drive(*flags).output.endswith("1 test: 1 timed out\n")
    [case] = workspace.reported_cases("t")
    assert case.find("error").get("message") == "timed out after 1 s"
    assert "<&?" in ElementTree.parse(
        "/".join([str(workspace.path), "bazel-testlogs/t/test.xml"])
    ).findtext(".//system-out")
    # Many, so that the signal finds a wrapper at each step of its own start.
    flags += ["--runs_per_test=16", "--local_test_jobs=16"]
    assert workspace.drive("--run_under=//:chain.sh", *flags).status == 3


def test_a_wrapper_goes_on_however_often_it_is_stopped(machine):
    script = f"""from accelshard.base import processes; import os
processes.keep_continuing()
for _ in range(2): os.kill(os.getpid(), {int(signal.SIGSTOP)})"""
    assert machine.call(sys.executable, "-c", script).returncode == 0


def test_our_xml_has_bazels_names_and_the_tests_own_time(workspace, machine):
    script = """test -z "$TEST_SHARD_STATUS_FILE" || touch $TEST_SHARD_STATUS_FILE
        case $TEST_TARGET in
        //:own) echo '<testsuite><testcase name="mine" time="0"/></testsuite>' > $XML_OUTPUT_FILE;;
        //:failing) exit 7;;
        esac"""
    workspace.build_file('test("sharded", shard_count = 2)\ntest("own")\ntest("failing")', script)

    def reports():
        cases = [
            c for name in ("sharded", "own", "failing") for c in workspace.reported_cases(name)
        ]
        return cases, [(case.get("name"), [each.attrib for each in case]) for case in cases]

    workspace.bazel("test", "//...")
    _, bazels = reports()
    holder = machine.simulate("1xh100").hold("--exclusive")
    machine.write("accelshard.toml", "jobs = 4")
    driver = machine.start("bazel", "test", "//...")
    eventually(lambda: len(machine.status()["waiting"]) == 4)
    machine.run("exec", "--wait=3", "--", "true")
    holder.release()
    driver.communicate(timeout=PATIENCE)
    cases, ours = reports()
    assert ours == bazels
    assert max(float(case.get("time")) for case in cases) < 3


def test_a_shard_that_times_out_in_a_case_says_so_too(workspace, machine):
    script = "touch $TEST_SHARD_STATUS_FILE; echo '[ RUN      ] Sort.Big'; exec sleep 600"
    workspace.build_file('test("t", shard_count = 2)', script)
    machine.simulate("1xh100")
    workspace.drive("--test_timeout=1", "//:t")
    messages = [case.find("error").get("message") for case in workspace.reported_cases("t")]
    assert messages.count("timed out after 1 s") == 2


@pytest.mark.every_bazel
def test_what_was_left_out_is_in_the_builds_metadata(workspace, machine):
    workspace.build_file(
        'test("t")\ntest("wide", tags = ["multi_gpu"])\ntest("x", tags = ["no_oss"])'
    )
    machine.simulate("1xh100")
    flags = ["--tags=-no_oss", "--build_metadata=ROLE=CI", "--build_event_json_file=events"]
    workspace.drives(*flags, "//...")
    events = map(json.loads, (workspace.path / "events").read_text().splitlines())
    [metadata] = [
        event["buildMetadata"]["metadata"] for event in events if "buildMetadata" in event
    ]
    assert metadata == {
        "ROLE": "CI",
        "ACCELSHARD_LEFT_OUT": "2",
        "ACCELSHARD_LEFT_OUT_1": "the test needs several devices, and the pool has 1: //:wide",
        "ACCELSHARD_LEFT_OUT_2": "filtered by the project's tags -no_oss: //:x",
    }


CASES = """
    import pytest
    def test_one(): pass
    @pytest.mark.accelerator(gpus=2)
    def test_pair(): pass
    @pytest.mark.multiaccelerator
    def test_mesh(): pass
    @pytest.mark.skip
    @pytest.mark.accelerator(gpus=2)
    def test_never(): pass
    """


def pytest_target(workspace, machine, declaration, command="pytest"):
    machine.write("test_x.py", CASES)
    workspace.build_file(
        declaration,
        f"""export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PATH={Path(sys.executable).parent}:$PATH
        exec {command} -p accelshard -p no:cacheprovider --rootdir=. test_x.py""",
    )


@pytest.mark.every_bazel
def test_a_case_that_the_host_could_serve_fails_the_run_even_from_a_cache(workspace, machine, casd):
    pytest_target(workspace, machine, 'test("t", data = ["test_x.py"], shard_count = 2)')
    machine.simulate("2xh100")
    flags = [f"--remote_cache={casd()[0]}", "--remote_download_minimal"]
    flags += ["--build_event_json_file=events", "//:t"]
    for is_cached in (False, True):
        outcome = workspace.drive(*flags)
        assert (outcome.status, bool(outcome.named("cached"))) == (125, is_cached), outcome.output
        for case, need in (("pair", "gpus = 2"), ("mesh", 'gpus = "all"')):
            assert f"test_{case} in //:t, but this host can; state {need} for" in outcome.output
        assert "accelshard: 2 cases of 1 test skipped or short of devices\n" in outcome.output
        workspace.bazel("clean")
    machine.write("accelshard.toml", "need = {targets = '//:t', gpus = 2}")
    assert "skipped" not in workspace.drives(*flags).output


@pytest.mark.parametrize("command", ["pytest", "pytest -p xdist.plugin -n 2"])
def test_what_skips_itself_on_a_part_of_the_host_is_counted(workspace, machine, command):
    data = '["test_x.py", "test_y.py"]'
    pytest_target(workspace, machine, f'test("t", data = {data})', f"{command} test_y.py")
    head = "import os, pytest\nhas_one = ',' not in os.environ['CUDA_VISIBLE_DEVICES']\n"
    machine.write("test_y.py", f"{head}if has_one: pytest.skip(allow_module_level=True)")
    cases = """@pytest.mark.skipif(has_one, reason="")\ndef test_pair(): pass
@pytest.mark.xfail\ndef test_known(): assert False
def test_always(): pytest.skip()"""
    machine.write("test_x.py", head + cases)
    machine.simulate("2xh100")
    assert (
        "pytest skipped 3 cases with only some of the 2 devices in view: test_x.py::test_always "
        "(//:t) test_x.py::test_pair (//:t) test_y.py (//:t); if"
    ) in workspace.drives("//:t").output
    assert "skipped" not in workspace.drives("//:t", ACCELSHARD_GPUS="2").output


def test_a_target_that_hides_its_devices_is_told_to_stop(workspace, machine):
    hidden = 'test("t", data = ["test_x.py"], env = {"CUDA_VISIBLE_DEVICES": ""})'
    pytest_target(workspace, machine, hidden)
    machine.simulate("2xh100")
    outcome = workspace.drive("//:t")
    assert (outcome.status, "take the mask out of its env" in outcome.output) == (125, True)


def test_only_the_warnings_of_a_last_attempt_are_read(workspace, machine, casd):
    tried = machine.state.parent / "tried"
    script = f"test -e {tried} || ! echo slow | tee {tried} $TEST_WARNINGS_OUTPUT_FILE"
    workspace.build_file('test("t", flaky = True)', script)
    machine.simulate("1xh100")
    flags = [f"--remote_cache={casd()[0]}", "--build_event_json_file=events"]
    assert workspace.drives(*flags, "//:t").named("FLAKY") == {"t"}


@pytest.mark.parametrize("command", ["pytest", "accelshard pytest"])
def test_a_case_that_the_host_lacks_devices_for_is_counted(workspace, machine, command):
    pytest_target(workspace, machine, 'test("t", data = ["test_x.py"])', command)
    machine.simulate("1xh100")
    assert "2 cases of 1 test skipped or short of devices; --req" in workspace.drives("//:t").output
    outcome = workspace.drive("--require-all", "//:t")
    assert (outcome.status, outcome.named("cached")) == (125, {"t"})
    assert "--require-all is set, and test_x.py::test_pair in //:t could not" in outcome.output


@pytest.mark.every_bazel
def test_inside_a_lease_tests_keep_to_their_shares(workspace, machine):
    shared = machine.state.parent
    # No event says that a test has been kept waiting. One slot a device, so none may share.
    script = f"""for n in $(echo $CUDA_VISIBLE_DEVICES | tr , ' '); do
        mkdir {shared}/busy$n || exit 1; held="$held {shared}/busy$n"; done; sleep 1; rmdir $held"""
    workspace.build_file(
        'test("wide", tags = ["multi_gpu"])\n[test(n) for n in "abc".elems()]', script
    )
    holder = machine.simulate("3xh100").hold("--gpus=2", "--exclusive")
    machine.write("accelshard.toml", "jobs = 4\nslots-per-device = 1")
    workspace.drives("//...", **holder.variables())
    assert "inside the parent's lease" in workspace.log("a")


def test_inside_a_lease_of_less_than_a_slot_a_test_gets_all_of_that(workspace, machine):
    workspace.build_file('test("t")')
    holder = machine.simulate("1xh100").hold("--memory=1GiB")
    workspace.drives("//:t", **holder.variables())
    assert "inside the parent's lease" in workspace.log("t")


_LASTING = ("runs", "history", "private", "slot")  # what any run leaves in the state directory


def files_and_processes(workspace, machine):
    base = Path(os.path.realpath(workspace.path / "bazel-out")).parents[2]
    files = [*base.glob("accelshard*"), *(machine.folder / "tmp").iterdir()]
    files += [f for f in machine.state.iterdir() if not f.name.startswith(_LASTING)]
    marked = [
        process.cmdline()
        for process in psutil.process_iter(["environ", "status"])
        if "CANCELLED_RUN" in (process.info["environ"] or ()) and process.info["status"] != "zombie"
        if process.info["environ"]["CANCELLED_RUN"] == str(machine.folder)
    ]
    return files + marked


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
@pytest.mark.parametrize("step", ["--noanalyze", "query", "testing"])
def test_a_cancel_at_any_step_leaves_nothing(workspace, machine, step, number):
    reached = machine.state.parent / "reached"
    workspace.build_file('test("t")', f"touch {reached}; exec sleep 600")
    workspace.bazel("build", "//:t")
    script = f'#!/bin/sh\ncase " $* " in *" {step} "*) touch {reached}; exec sleep 600; esac\n'
    launcher = machine.write("launcher", f'{script}exec bazel "$@"', 0o755)
    (machine.folder / "tmp").mkdir()
    variables = {"TMPDIR": str(machine.folder / "tmp"), "CANCELLED_RUN": str(machine.folder)}
    flags = ["--test_env=CANCELLED_RUN"]
    machine.simulate("1xh100")
    driver = machine.start(
        "bazel", "test", *flags, "//:t", ACCELSHARD_BAZEL=str(launcher), **variables
    )
    eventually(reached.exists)
    assert files_and_processes(workspace, machine)
    driver.send_signal(number)
    errors = driver.communicate(timeout=PATIENCE)[1].decode()
    assert "Traceback" not in errors
    if number == signal.SIGTERM:
        assert driver.returncode == 8, errors
    else:  # nobody is left to sweep the ledger, which its next reader does
        eventually(lambda: not machine.status()["leases"])
    eventually(lambda: not files_and_processes(workspace, machine))
