"""Every way of running pytest gives a suite the same exit status."""

import os
import signal
import sys
import textwrap

import psutil
import pytest

from support.machine import ACCELSHARD, assert_refused, eventually

IN_PROCESS = "import sys, pytest; sys.exit(pytest.main(['--accelshard', *sys.argv[1:]]))"
WAYS = {
    "one command": [ACCELSHARD, "pytest", "-n1"],
    "exec": [ACCELSHARD, "exec", "--", "pytest"],
    "exec with xdist": [ACCELSHARD, "exec", "--", "pytest", "-n1"],
    "option": ["pytest", "--accelshard"],
    "option in process": [sys.executable, "-c", IN_PROCESS],
    "shards": [ACCELSHARD, "exec", "--shards=2", "--", "pytest"],
}
PRELUDE = "import atexit, os, sys, pytest\nneeds = pytest.mark.accelerator\n"
# For a hook that acts only in the process that ran a case.
AFTER_A_CASE = "ran = []\ndef pytest_runtest_call(): ran.append(1)\n"
TOO_WIDE = "def test_a(): pass\n@needs(gpus=9)\ndef test_wide(): assert 0"
REQUIRE_ALL = {"ACCELSHARD_REQUIRE_ALL": "1"}


def row(name, status, says, cases="def test_a(): pass", conftest="", **variables):
    return pytest.param(cases, conftest, variables, status, says, id=name)


SUITES = [
    row("lacks hardware", 0, "2 cases: 1 skipped for lack of hardware", TOO_WIDE),
    row("requires all", 1, "test_it.py::test_wide could not run", TOO_WIDE, **REQUIRE_ALL),
    row(
        "a case exits with 0",
        1,
        "test_it.py::test_a",
        "def test_a(): os._exit(0)\ndef test_b(): pass",
    ),
    row("a conftest exits with 0", 125, "exited with 0 too early", conftest="sys.exit(0)"),
    row(
        "the nearest marker narrows the need",
        1,
        "it ran",
        "pytestmark = needs(gpus=9)\n@needs(gpus=8)\nclass Base: pass\n@needs(gpus=1)\n"
        "class TestIt(Base):\n    def test_a(self): pytest.fail('it' + ' ran')",
    ),
    row("it fails at exit", 1, "", "def test_a(): atexit.register(os._exit, 1)"),
    row(
        "a hook fails the session",
        1,
        "",
        conftest=AFTER_A_CASE + "def pytest_sessionfinish(session):\n"
        "    if ran: session.exitstatus = 1",
    ),
    row(
        "a hook exits with 0 after a failure",
        1,
        "",
        "def test_a(): assert 0",
        AFTER_A_CASE + "def pytest_sessionfinish():\n    if ran: os._exit(0)",
    ),
]


@pytest.fixture(autouse=True)
def _quick_pytest(machine):
    machine.simulate("4xh100").load_plugins()


def run(machine, way, cases, *arguments, conftest="", **variables):
    machine.write("test_it.py", PRELUDE + textwrap.dedent(cases))
    machine.write("conftest.py", PRELUDE + conftest)
    result = machine.call(*WAYS[way], *arguments, **variables)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("cases", "conftest", "variables", "status", "says"), SUITES)
@pytest.mark.sampled
def test_every_way_gives_one_answer(machine, way, cases, conftest, variables, status, says):
    (temporary := machine.folder / "tmp").mkdir()
    found, output = run(machine, way, cases, conftest=conftest, TMPDIR=str(temporary), **variables)
    assert found == status, output
    assert says in output
    assert not list(temporary.glob("accelshard-*"))


@pytest.mark.parametrize(
    ("conftest", "says"),
    [
        ("def pytest_unconfigure():\n    if ran: raise OSError('a leak')", "OSError: a leak"),
        ("def pytest_sessionfinish():\n    if ran: os.abort()", "outside any case"),
    ],
)
@pytest.mark.oldest
def test_a_worker_that_fails_after_its_session_is_in_the_reports(machine, conftest, says):
    cases, conftest = "def test_a(): pass", AFTER_A_CASE + conftest
    status, output = run(machine, "exec with xdist", cases, "--junitxml=r.xml", conftest=conftest)
    assert status == 1, output
    assert says in (machine.cwd / "r.xml").read_text()


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("pytest; pytest -k test_b", 1),  # the case that exited never finished
        ("pytest; touch mended; pytest", 0),
        ("pytest; touch mended; BACKEND=cpu pytest", 1),  # which is no retry
        ("pytest --basetemp=$TMPDIR", 1),
        ("touch mended; pytest -k test_c; true", 0),  # a script may forgive what it was told of
        ("pytest -k test_d", 1),
    ],
)
def test_a_script_that_hides_pytest_is_judged_too(machine, script, status):
    cases = """
        def test_a(tmp_path): os.path.exists("mended") or os._exit(0)
        def test_b(): pass
        def test_c(request): assert not request.config.option.keyword
        def test_d(request): request.config.option.keyword and pytest.exit("enough", 0)
    """
    machine.write("test_it.py", PRELUDE + textwrap.dedent(cases))
    machine.write("run.sh", script, 0o755)
    (temporary := machine.folder / "tmp").mkdir()
    result = machine.run("./run.sh", TMPDIR=str(temporary))
    assert result.returncode == status, result.stdout + result.stderr
    assert not list(temporary.glob("accelshard-*"))


@pytest.mark.parametrize(
    ("conftest", "arguments", "status"),
    [
        ("def pytest_sessionfinish(): sys.exit(0)", [], 1),
        ("def pytest_configure(): pytest.exit('no', 0)", [], 125),
        ("def pytest_unconfigure(): os._exit(0)", ["--collect-only"], 0),
        ("def pytest_sessionfinish(): ran and os._exit(0)", ["-n1", "-k", "test_a"], 0),
        (
            "def pytest_configure():\n    if not os.environ.get('AGAIN'):\n"
            "        os.execve(sys.argv[0], sys.argv, os.environ | {'AGAIN': '1'})",
            ["-k", "test_a"],
            0,
        ),
    ],
)
def test_a_conftest_may_end_pytest_but_not_hide_a_case(machine, conftest, arguments, status):
    cases = "def test_a(): pass\ndef test_b(): assert 0"
    found, output = run(machine, "exec", cases, *arguments, conftest=AFTER_A_CASE + conftest)
    assert found == status, output


def test_a_pytest_that_another_framework_shards_is_judged_too(machine):
    protocol = {"TEST_SHARD_INDEX": "0", "TEST_TOTAL_SHARDS": "2"}
    protocol["TEST_SHARD_STATUS_FILE"] = str(machine.write("status", ""))
    status, output = run(machine, "exec", "def test_a(): os._exit(0)", BAZEL_TEST="1", **protocol)
    assert status == 1, output


def test_require_all_holds_for_a_run_inside(machine):
    machine.write("test_it.py", PRELUDE + TOO_WIDE)
    result = machine.run("exec", "--require-all", "--", *WAYS["exec"])
    assert (result.returncode, "no pytest loaded" in result.stderr) == (1, False), result.stderr


def test_a_killed_run_leaves_no_journal(machine):
    machine.write("test_it.py", "import time\ndef test_a(): time.sleep(600)")
    (temporary := machine.folder / "tmp").mkdir()
    wrapper = machine.start("exec", "--", "pytest", TMPDIR=str(temporary))
    children = psutil.Process(wrapper.pid).children
    eventually(lambda: any(os.getsid(child.pid) != wrapper.pid for child in children()))
    assert list(temporary.glob("accelshard-*/*.journal"))
    os.killpg(wrapper.pid, signal.SIGKILL)
    eventually(lambda: not list(temporary.glob("accelshard-*")))


@pytest.mark.parametrize(
    ("gpus", "marker", "status"),
    [
        ("1", "needs(gpus='all')", 1),
        ("all", "needs(gpus='all')", 0),
        ("2", "pytest.mark.multiaccelerator", 1),
        ("all", "pytest.mark.multiaccelerator", 0),
    ],
)
def test_under_require_all_a_case_for_all_devices_needs_them_all(machine, gpus, marker, status):
    machine.write("test_it.py", f"{PRELUDE}@{marker}\ndef test_a(): pass")
    result = machine.run("exec", "--require-all", "--gpus", gpus, "--", "pytest")
    assert result.returncode == status, result.stdout + result.stderr


@pytest.mark.parametrize("way", WAYS)
def test_require_all_refuses_a_fallback_to_the_cpu(machine, way):
    del machine.env["ACCELSHARD_SIMULATE"]
    status, output = run(machine, way, "def test_a(): open('ran', 'w').close()", **REQUIRE_ALL)
    # Only the one command can tell which cases want a device, and it fails those.
    assert status == (1 if way == "one command" else 125), output
    assert "no accelerator (none found), and --require-all is set" in output
    assert not (machine.cwd / "ran").exists()


def test_require_all_allows_what_is_meant_for_the_cpu(machine):
    del machine.env["ACCELSHARD_SIMULATE"]
    cases = "@needs(gpus=0)\ndef test_a(): pass"
    status, output = run(machine, "one command", cases, **REQUIRE_ALL)
    assert (status, "1 passed" in output) == (0, True), output
    machine.ok("exec", "--require-all", "--gpus=0", "--", "true")
    assert_refused(machine.run("/bin/true", **REQUIRE_ALL), "--gpus 0")


@pytest.mark.parametrize(
    ("way", "size", "is_warned"),
    [("exec with xdist", "2GiB", True), ("option", "", True), ("exec", "1GiB", False)],
)
def test_strict_memory_says_when_it_cannot_heed_a_marker(machine, way, size, is_warned):
    variables = {"ACCELSHARD_STRICT_MEMORY": "1", "ACCELSHARD_MEMORY": size}
    status, output = run(machine, way, "@needs(memory='1GiB')\ndef test_a(): pass", **variables)
    assert (status, "1 passed" in output) == (0, True), output
    assert ("cannot check the memory that 1 case stated" in output) == is_warned


@pytest.mark.oldest
@pytest.mark.parametrize("way", ["one command", "exec with xdist"])
def test_rules_find_a_case_whose_id_xdist_has_extended(machine, way):
    machine.write(
        "accelshard.toml",
        """
        need = [{cases = "test_it.py::test_wide[a@b]", gpus = 9}]
        exclude = [{cases = "test_it.py::test_broken", reason = "known"}]
        """,
    )
    cases = """
        pytestmark = pytest.mark.xdist_group("one")
        @pytest.mark.parametrize("name", ["a@b"])
        def test_wide(name): assert 0
        def test_broken(): assert 0
    """
    status, output = run(machine, way, cases, "--dist=loadgroup")
    assert (status, "2 skipped" in output) == (0, True), output
