"""It is one pytest run: its reports, its options and its plugins."""

import json
import re
import sys

import pytest

from support import pythons
from support.machine import ACCELSHARD, ROOT, assert_refused

MIXED = """
import kernels
def test_plain(): kernels.one()
@needs(gpus=2)
def test_pair(): kernels.two()
@needs(gpus=0)
def test_host(): kernels.none()
@needs(gpus=8)
def test_wide(): pass
@needs(gpus=3)
def test_broken(): assert os.path.exists("mended")
"""


@pytest.fixture(autouse=True)
def _mixed(suite, machine):
    suite.write(MIXED)
    machine.write("kernels.py", "".join(f"def {n}():\n    pass\n" for n in ("one", "two", "none")))


def test_one_junit_json_html_and_coverage_report(suite, machine):
    suite.load("xdist", "pytest_cov", "pytest_jsonreport", "metadata", "pytest_html.plugin")
    reports = ["--json-report", "--html=r.html", "--cov=kernels", "--cov-report=json"]
    output = suite.run(*reports, "-W", "error", status=1)
    assert output.count("1 failed, 3 passed, 1 skipped") == output.count("session starts") == 1
    assert sorted(suite.outcomes().values()) == ["failure", *["passed"] * 3, "skipped"]
    summary = json.loads((machine.cwd / ".report.json").read_text())["summary"]
    assert summary == {"passed": 3, "failed": 1, "skipped": 1, "total": 5, "collected": 5}
    page = (machine.cwd / "r.html").read_text()
    assert all(f"test_it.py::{name}" in page for name in suite.outcomes())
    assert json.loads((machine.cwd / "coverage.json").read_text())["totals"]["missing_lines"] == 0


def test_k_selects_and_starts_no_worker_for_the_rest(suite, machine):
    suite.run("-k", "plain or pair")
    assert suite.outcomes().keys() == {"test_plain", "test_pair"}
    assert sorted(len(run["devices"]) for run in machine.runs()) == [1, 2, 4]  # 4: the collector


@pytest.mark.oldest
def test_x_stops_the_whole_run(suite):
    output = suite.run("-x", "-n", "1", status=1)
    assert list(suite.ran()) == ["test_broken"]
    assert "3 cases did not run" in output


@pytest.mark.oldest
def test_lf_runs_the_failure_on_its_devices(suite, machine):
    suite.run(status=1)
    machine.write("mended", "")
    assert "1 passed" in suite.run("--lf")
    assert suite.counts() == {"test_broken": 3}
    assert "4 passed" in suite.run("--lf")


@pytest.mark.oldest
def test_lf_and_a_node_id_find_a_case_that_exists_only_with_more_devices(suite):
    suite.write("""
        @pytest.mark.parametrize("d", range(len(DEVICES)))
        def test_each(d): assert d != 3
        def test_fails_too(): assert False
    """)
    suite.run("-n", "1", "test_it.py::test_each[3]", "test_it.py::test_fails_too", status=1)
    assert suite.counts() == {"test_each[3]": 4, "test_fails_too": 1}
    suite.run("-n", "1", "--lf", status=1)
    assert suite.counts() == {"test_each[3]": 4, "test_fails_too": 1}


def test_ff_runs_the_failure_first_whatever_the_needs_of_the_rest(suite):
    suite.write("""
        def test_sound(): pass
        @needs(gpus=4, exclusive=True)
        def test_wide(): pass
        def test_broken(): assert False
    """)
    suite.run("-k", "broken", status=1)
    suite.run("--ff", "-n", "1", status=1)
    assert list(suite.ran()) == ["test_broken", "test_wide", "test_sound"]


def test_a_late_worker_wipes_nothing_that_an_earlier_one_wrote(suite, machine):
    suite.load("allure_pytest.plugin")
    suite.write("""
        import logging
        @pytest.mark.parametrize("n", [pytest.param(n, marks=needs(gpus=n)) for n in (1, 2)])
        def test_it(n, cache): logging.error("from %d", n); cache.set(f"from/{n}", n)
        @pytest.mark.skipif(len(DEVICES) < 4, reason="too few")
        def test_retried(): pass
    """)
    suite.run("-n1", "--alluredir=allure", "--clean-alluredir", "--cache-clear", "--log-file=log")
    results = (machine.cwd / "allure").glob("*-result.json")
    assert [json.loads(each.read_text())["status"] for each in results] == ["passed"] * 3
    assert len(list((machine.cwd / ".pytest_cache/v/from").iterdir())) == 2
    assert (machine.cwd / "log").read_text().count("from") == 2


@pytest.mark.oldest
def test_a_workers_hooks_get_every_report_and_the_case_that_really_comes_next(suite, machine):
    suite.write("""
        @pytest.mark.parametrize("n", range(3))
        def test_it(n): time.sleep(0.15)  # too slow to be sent in a batch
        @needs(gpus=2)
        def test_elsewhere(): pass
        def test_last(): pass
    """)
    suite.conftest("""
        def pytest_runtest_teardown(nextitem):
            if len(DEVICES) == 1: print(nextitem and nextitem.name, file=open("next", "a"))
        def pytest_runtest_logreport(report):
            if len(DEVICES) == 1: print(report.when, file=open("phases", "a"))
    """)
    suite.run("-n", "1")
    told = (machine.cwd / "next").read_text().split()
    assert told == ["test_it[1]", "test_it[2]", "test_last", "None"]
    assert (machine.cwd / "phases").read_text().split() == ["setup", "call", "teardown"] * 4


@pytest.mark.parametrize("failure", ["assert False", "os._exit(1)"])
def test_reruns(suite, failure):
    suite.load("xdist", "rerunfailures")
    suite.write(f"""
        @pytest.fixture(autouse=True)
        def reruns_are_registered(request):
            # The plugin posts a case's limit without waiting, so a crash can overtake it, as it
            # does under plain xdist. A question on the same socket is answered only afterwards.
            assert request.config.failures_db.get_test_reruns(request.node.nodeid) == 1
        @needs(gpus=2)
        def test_flaky():
            if not os.path.exists("tried"):
                open("tried", "w").close()
                {failure}
        def test_hopeless(): {failure}
    """)
    assert "1 failed, 1 passed, 2 rerun" in suite.run("--reruns=1", status=1)
    assert [len(call.devices) for call in suite.calls() if call.name == "test_flaky"] == [2, 2]


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_pytest_timeout(suite, method):
    suite.load("timeout")
    suite.write("@pytest.mark.timeout(0.2)\ndef test_hangs(): time.sleep(600)\ndef test_next(): 0")
    assert "1 failed, 1 passed" in suite.run(f"--timeout-method={method}", "-n", "1", status=1)


def test_a_session_timeout_spans_all_workers(suite):
    suite.load("timeout")
    suite.write("""
        @pytest.mark.parametrize("n", [pytest.param(n, marks=needs(gpus=n)) for n in range(1, 5)])
        def test_it(n): time.sleep(1)
    """)
    assert "session-timeout" in suite.run("-n", "1", "--session-timeout=3", status=1)


def test_stepwise_skips_nothing_since_cases_run_out_of_order(suite, machine):
    assert "acts as -x" in suite.run("--sw", "-n", "1", status=1)
    machine.write("mended", "")
    assert "4 passed" in suite.run("--sw", "-n", "1")


def test_with_every_installed_plugin(suite, machine):
    machine.autoload_plugins()
    assert "1 failed, 3 passed, 1 skipped" in suite.run("-v", status=1)


def test_with_the_plugin_named_by_its_module(suite):
    plugins = "accelshard.pytest_plugin,xdist.plugin"
    assert "3 passed" in suite.run(status=1, PYTEST_PLUGINS=plugins)


def test_durations_are_recorded_for_later_shards(suite, machine):
    suite.run("--accelshard-store-durations", status=1)
    recorded = json.loads((machine.cwd / ".accelshard-durations.json").read_text())
    assert len(recorded) == 5
    assert recorded["test_it.py::test_pair"] > 0


@pytest.mark.parametrize("option", ["--collect-only", "--fixtures", "--markers", "-h", "--version"])
def test_options_that_run_no_case(suite, option):
    output = suite.run(option)
    assert suite.calls() == []
    assert ("<Function test_wide>" in output) == (option == "--collect-only")


def test_an_option_that_the_suite_has_too_is_refused_unless_two_dashes_say_whose_it_is(suite):
    suite.conftest("def pytest_addoption(parser): parser.addoption('--gpus')")
    suite.write("def test_plain(pytestconfig): assert pytestconfig.getoption('--gpus') == '3'")
    assert "put it after `--`, and for accelshard's" in suite.run("--gpus", "2", status=4)
    suite.run("--gpus", "2", "--", "--gpus=3")
    assert suite.counts() == {"test_plain": 2}


@pytest.mark.parametrize("arguments", ["--dist each", "--tx popen"])
def test_options_that_need_other_workers_are_refused(suite, arguments):
    assert "accelshard exec -- pytest" in suite.run(*arguments.split(), status=4)


def test_a_path_that_does_not_exist_is_a_usage_error(suite):
    assert "test_gone.py" in suite.run("test_it.py", "test_gone.py", status=4)


def test_the_pytest_beside_accelshard_is_found_if_path_has_none(suite, machine):
    suite.write("def test_it(): pass")
    for command in (["pytest"], ["exec", "--", "pytest", "-p", "no:cacheprovider"]):
        assert "1 passed" in machine.call(ACCELSHARD, *command, PATH=str(machine.cwd)).stdout


def test_without_pytest_it_says_what_to_install(machine):
    python = pythons.without_accelshard(machine, machine.folder / "other")
    code = f"import sys; sys.path += {[str(ROOT), *sys.path]}\n"
    code += "from accelshard.__main__ import main; main()"
    result = machine.call(python, "-c", code, "pytest", PATH=str(machine.cwd))
    assert_refused(result, "pip install pytest pytest-xdist", status=127)


@pytest.fixture
def other_python(machine):
    """Its pytest is the one on PATH."""
    python = pythons.without_accelshard(machine, machine.folder / "other")
    script = f"#!{python}\nimport sys, pytest\nsys.exit(pytest.main())\n"
    machine.write(python.with_name("pytest"), script, 0o755)
    machine.env["PATH"] = f"{python.parent}:/usr/bin:/bin"
    machine.autoload_plugins()
    return python


def test_in_a_python_that_lacks_accelshard(suite, machine, other_python):
    del machine.env["ACCELSHARD_SIMULATE"]
    machine.nvidia({}, {}, {})
    machine.write("accelshard.toml", "[[need]]\ncases = 'test_plain'\ngpus = 2")
    assert "1 failed, 3 passed, 1 skipped" in suite.run(status=1)
    assert suite.counts()["test_plain"] == 2


def remove_xdist(python):
    for path in python.parents[1].glob("lib/*/site-packages/*xdist*"):
        path.unlink()


def test_without_xdist_it_says_what_to_install(machine, other_python):
    remove_xdist(other_python)
    assert_refused(machine.run("pytest", "-n", "2"), "pip install pytest-xdist")


def test_with_the_oldest_xdist_that_the_manual_allows(suite, machine, other_python):
    remove_xdist(other_python)
    [site] = other_python.parents[1].glob("lib/*/site-packages")
    machine.use_package_index()
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site]
    assert machine.call(*pip, "pytest-xdist==3.0.2").returncode == 0
    suite.write(MIXED + "def test_dies(): os._exit(0)")
    output = suite.run(status=1, ACCELSHARD_ESTIMATES="estimates.json")
    assert re.search(r"xdist-3\.0\.2.*2 failed, 3 passed, 1 skipped", output, re.DOTALL)
    assert "did not run" in suite.run("-x", "-n", "1", status=1, ACCELSHARD_ESTIMATES="none.json")
