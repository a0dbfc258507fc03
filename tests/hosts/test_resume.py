"""--resume runs only what has not passed."""

from xml.etree import ElementTree

import pytest

from accelshard.pool.fit import HARDWARE
from accelshard.results import folder
from accelshard.results.journal import LeftOut, Problem, Underserved
from accelshard.results.reuse import Reuse

from support.kept import KILLED, LARGE, ORIGIN, SMALL, ran
from support.machine import PATIENCE, eventually

RESUME = ("--results=r", "--resume", "-n1")
COMPARED = ("commit", "sources", "selection", "packages", "variables", "settings")


def reuse_of(results, origin=ORIGIN, hardware=SMALL):
    return Reuse(folder.read_jobs(folder.journal_files(results.path)), origin, hardware, (0, 1))


@pytest.mark.parametrize(
    ("entries", "options", "is_done"),
    [
        (["a"], {}, True),
        (["a"], {"status": KILLED}, True),
        ([ran("a", "failed")], {}, False),
        ([ran("a", fingerprint="other parameters")], {}, False),
        ([ran("a", "skipped")], {}, False),
        ([ran("a", "skipped")], {"hardware": LARGE}, True),
        ([LeftOut(tests=("a",), cause=HARDWARE, reason="why"), ran("a", "skipped")], {}, False),
        ([Underserved(tests=("a",), reason="CPU"), "a"], {}, False),
        (["a"], {"status": 1}, False),
        (["a", Problem(text="a device was lost")], {"status": KILLED}, False),
        *((["a"], {"origin": ORIGIN.replace(**{name: "other"})}, False) for name in COMPARED),
    ],
)
def test_what_a_larger_host_reuses(results, entries, options, is_done):
    results.job("", *entries, **options)
    reuse = reuse_of(results, hardware=LARGE)
    assert bool(reuse.result_for("a", "")) == is_done
    assert "origin" not in options or list(reuse.remarks())


def test_a_pass_is_not_reused_beside_a_failure_that_stands(results):
    results.job("", "a")
    results.job("", ran("a", "failed"))
    assert not reuse_of(results).result_for("a", "")


@pytest.mark.oldest
def test_after_a_flaky_failure_and_then_on_a_larger_host(suite, machine):
    suite.write(
        """
        def test_steady(): pass
        def test_flaky(): assert os.path.exists("fine")
        @needs(gpus=4)
        def test_wide(): pass
        def test_skips(): len(DEVICES) == 4 or pytest.skip()
        """
    )
    assert "--resume starts afresh: 4 to run" in suite.run(*RESUME, status=1)
    machine.write("fine", "")
    output = suite.run(*RESUME, "-q", "--tb=short", ".")
    assert (suite.counts(), "passed on a later attempt: test_it.py::test_flaky" in output) == (
        {"test_flaky": 1},
        True,
    )
    assert machine.run("merge", "--require-all", "r").returncode == 125
    suite.run(*RESUME, "--simulate=4xh100")
    assert {call.name for call in suite.calls()} == {"test_wide", "test_skips"}
    result = machine.run("merge", ACCELSHARD_RESULTS="r", ACCELSHARD_REQUIRE_ALL="1")
    assert (result.returncode, "3 passed, 1 passed on a later attempt" in result.stderr) == (
        0,
        True,
    )


def test_a_cases_properties_and_output_reach_the_merged_file_as_pytest_is_asked(suite, machine):
    suite.write("def test_a(record_property): record_property('key', 'a=b'); print('said')")
    suite.run(*RESUME, "--gpus=0", "-o", "junit_logging=all")
    machine.ok("merge", "r", "--junit-xml=all.xml")
    case = ElementTree.parse(machine.cwd / "all.xml").find(".//testcase")
    assert case.find("*/property").attrib == {"name": "key", "value": "a=b"}
    assert "said" in case.findtext("system-out")
    machine.write("r/damaged.journal", "")
    assert "damaged.journal is empty" in suite.run(*RESUME, "--gpus=0", status=4)


def test_an_option_of_the_suites_own_is_part_of_the_selection(suite, machine):
    suite.conftest("def pytest_addoption(parser): parser.addoption('--capture-graphs')")
    suite.write("def test_a(): assert 'ACCELSHARD_RESULTS' not in os.environ")
    suite.run("--capture-graphs=secret", "-n1", ACCELSHARD_RESULTS="r")
    output = suite.run(*RESUME, "--capture-graphs=other")
    assert ("different selections" in output, list(suite.ran())) == (True, ["test_a"])
    assert not any("secret" in file.read_text() for file in (machine.cwd / "r").iterdir())


def test_a_variable_of_the_users_own_ends_reuse_and_one_of_a_new_attempt_does_not(suite):
    suite.write("def test_a(): assert os.environ['BUILD_TYPE'] == 'debug'")
    suite.run(*RESUME, "--gpus=0", BUILD_TYPE="debug")
    attempt = dict.fromkeys(["SLURM_RESTART_COUNT", "GITHUB_RUN_ATTEMPT", "BUILD_NUMBER"], "2")
    assert "goes on after 1 case" in suite.run(*RESUME, "--gpus=0", BUILD_TYPE="debug", **attempt)
    output = suite.run(*RESUME, "--gpus=0", BUILD_TYPE="release", status=1)
    assert "different environment variables (BUILD_TYPE)" in output


def test_after_a_kill_only_the_rest_runs_with_the_cases_that_it_depends_on(suite, machine):
    suite.load("pytest_dependency")
    suite.write(
        """
        def test_alone(): pass
        @pytest.mark.dependency()
        def test_first(): pass
        @pytest.mark.dependency(depends=["test_first"])
        def test_second(): os.path.exists("hanging") or (open("hanging", "w"), time.sleep(600))
        """
    )
    run = machine.start("pytest", *RESUME)
    eventually((machine.cwd / "hanging").exists)
    run.kill()
    run.communicate(timeout=PATIENCE)  # its pytest stops too
    result = machine.run("merge", "r")
    assert (result.returncode, "was killed, or is still running, with 1 case" in result.stderr) == (
        125,
        True,
    )
    suite.run(*RESUME)
    assert list(suite.ran()) == ["test_first", "test_second"]
    assert machine.run("merge", "r").stderr.endswith("2 jobs on 1 host: 3 passed\n")


WHOLE_RUN_FAULTS = {
    "a hook": """
        @pytest.hookimpl(hookwrapper=True, tryfirst=True)
        def pytest_sessionfinish(session):
            yield
            if not WORKER and os.path.exists("marked"):
                os.remove("marked")
                session.exitstatus = 1
        """,
    "a plugin's count": """
        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtestloop(session):
            yield
            if not WORKER and os.path.exists("marked"):
                os.remove("marked")
                session.testsfailed += 1
        """,
    "a shared fixture": """
        @pytest.fixture(scope="session", autouse=True)
        def shared():
            yield
            if os.path.exists("marked"):
                os.remove("marked")
                raise AssertionError
        """,
    "a shared fixture's change of parameter": """
        @pytest.fixture(scope="module", autouse=True, params=["first", "second"])
        def shared(request):
            yield
            assert request.param == "second"
        """,
    "": """
        @pytest.fixture(autouse=True)
        def own(request, tmp_path_factory):
            yield
            assert request.node.name == "test_marks" or os.path.exists("fine")
        def pytest_sessionfinish(session, exitstatus):
            session.exitstatus |= 0
            session.exitstatus = 0 if exitstatus == 5 else exitstatus
        """,
}


@pytest.mark.parametrize("fault", WHOLE_RUN_FAULTS)
@pytest.mark.sampled
def test_a_flaky_case_does_not_hide_a_failure_of_the_whole_run(suite, machine, fault):
    suite.conftest(WHOLE_RUN_FAULTS[fault])
    suite.write(
        """
        def test_marks(): open("marked", "w")
        def test_flaky(): assert os.path.exists("fine")
        """
    )
    suite.run(*RESUME, "--gpus=0", status=1)
    machine.write("fine", "")
    suite.run(*RESUME, "--gpus=0", status=int(bool(fault)))
    assert any(name.startswith("test_marks") for name in suite.ran()) == bool(fault)


@pytest.mark.parametrize(
    ("option", "status"), [("--max-warnings=1", 6), ("--cov-fail-under=100", 0)]
)
def test_a_limit_is_still_for_the_whole_run(suite, machine, option, status):
    suite.load("pytest_cov.plugin")
    machine.write(
        "lib.py", "import warnings\ndef a():\n warnings.warn('a')\ndef b():\n warnings.warn('b')"
    )
    suite.write("import lib\ndef test_a(): lib.a()\ndef test_b(): lib.b(); open('fine').close()")
    options = [*RESUME, "--gpus=0", option, *["--cov=lib"] * (not status)]
    suite.run(*options, status=1)
    machine.write("fine", "")
    suite.run(*options, status=status)


def test_a_strict_xfail_that_passed_once_is_mended_by_failing(suite, machine):
    suite.write("@pytest.mark.xfail(strict=True)\ndef test_a(): assert not os.path.exists('fine')")
    suite.run(*RESUME, "--gpus=0", status=1)
    machine.write("fine", "")
    suite.run(*RESUME, "--gpus=0")
    machine.ok("merge", "r")


def test_tests_outside_the_root_directory_are_sources_too(suite, machine):
    machine.write("ci/pytest.ini", "")
    for body, status in (("pass", 0), ("assert False", 1)):
        machine.write("tests/dist/test_x.py", f"def test_a(): {body}")
        suite.run(*RESUME, "--gpus=0", "-c", "ci/pytest.ini", "tests/dist", status=status)


def test_a_failure_that_now_only_skips_is_no_pass(suite, machine):
    suite.write("def test_a(): pytest.skip() if os.path.exists('skip') else pytest.fail()")
    suite.run(*RESUME, "--gpus=0", status=1)
    machine.write("skip", "")
    assert "failed earlier, and has not passed here" in suite.run(*RESUME, "--gpus=0", status=1)


def test_a_pass_on_the_cpu_is_not_one_on_a_gpu(suite, machine):
    suite.write("def test_any(): pass\n@needs(gpus=0)\ndef test_cpu(): pass")
    machine.env.pop("ACCELSHARD_SIMULATE")
    machine.nvidia({})
    suite.run(*RESUME, CUDA_VISIBLE_DEVICES="")
    result = machine.run("merge", "--require-all", "r")
    assert (result.returncode, "serve test_it.py::test_any: it ran on" in result.stderr) == (
        125,
        True,
    )
    suite.run(*RESUME)
    assert suite.counts() == {"test_any": 1}
