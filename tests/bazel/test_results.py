"""`accelshard bazel test --results`."""

import os
import signal

from support.junit_schema import parse_valid
from support.machine import PATIENCE, eventually
from support.suites import outcomes_in


def test_a_larger_host_makes_good_what_a_small_one_left_out(workspace, machine):
    workspace.build_file('test("one", tags = ["gpu"])\ntest("two", tags = ["multi_gpu"])')
    results, xml = machine.folder / "results", machine.folder / "all.xml"
    workspace.drives(f"--results={results}", "//...", ACCELSHARD_SIMULATE="1xh100")
    result = machine.run("merge", "--require-all", results)
    assert (result.returncode, "no host could serve //:two" in result.stderr) == (125, True)
    workspace.drives(f"--results={results}", "//...", ACCELSHARD_SIMULATE="2xh100")
    machine.ok("merge", "--require-all", results, "--junit-xml", xml)
    assert outcomes_in(xml) == [("//.//:one", "passed"), ("//.//:two", "passed")]
    place = parse_valid(xml).findtext("*/testcase[@name='//:two']/system-out")
    assert "ran on nvidia:0, nvidia:1 of" in place
    workspace.drives(f"--results={results}", "//:one", ACCELSHARD_SIMULATE="1xh100")
    assert "different selections" in machine.run("merge", results).stderr


def test_a_pass_replaces_a_failure_only_under_the_same_flags(workspace, machine):
    results, flag = machine.simulate("1xh100").folder / "results", machine.state.parent / "fine"
    workspace.build_file('test("flaky")', f"test -e {flag}")
    assert workspace.drive(f"--results={results}", "//...").status == 3
    flag.touch()
    for flags, status in (("--copt=-DOTHER", 1), ("--color=no", 0)):
        assert workspace.drive(f"--results={results}", flags, "//...").status == 0
        assert machine.run("merge", results).returncode == status


def test_finished_tests_outlive_a_sigkill(workspace, machine):
    script = "case $TEST_TARGET in *slow) sleep 600;; *) exit 1;; esac"
    workspace.build_file('test("quick")\ntest("slow")', script)
    results = machine.simulate("2xh100").folder / "results"
    run = machine.start("bazel", "test", f"--results={results}", "//...")
    eventually(lambda: any("test=//:quick" in f.read_text() for f in results.glob("*.journal")))
    os.kill(run.pid, signal.SIGKILL)
    run.communicate(timeout=PATIENCE)
    result = machine.run("merge", results)
    assert (result.returncode, "FAILED //:quick" in result.stdout) == (1, True)
    assert "it was killed, or is still running, with" in result.stderr
