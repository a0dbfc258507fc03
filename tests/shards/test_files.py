"""The files that pytest and its plugins write: kept apart, and merged."""

import html
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import pythons
from support.machine import read_line
from support.suites import outcomes_in

pytestmark = pytest.mark.usefixtures("plugins")
IN_TURN = ["exec", "--shards=2", "--gpus=2", "--exclusive", "--"]
REPORTERS = ["pytest_jsonreport.plugin", "pytest_metadata.plugin", "pytest_html.plugin"]


@pytest.fixture
def covered(machine, plugins):
    plugins("pytest_cov.plugin")
    machine.write("lib.py", "".join(f"def {name}():\n    return 1\n" for name in "abcde"))
    machine.write(
        "test_x.py", "import lib\n" + "".join(f"def test_{n}(): lib.{n}()\n" for n in "abcd")
    )


def total(machine):
    return int(machine.call("coverage", "report", "--format=total").stdout)


@pytest.mark.usefixtures("covered")
@pytest.mark.parametrize(("least", "status", "workers"), [(90, 0, 0), (90, 0, 1), (91, 1, 0)])
@pytest.mark.sampled
def test_coverage_is_judged_and_reported_as_a_whole(machine, least, status, workers):
    options = [f"--cov-fail-under={least}", "--cov-report=xml", "--cov-report=term-missing"]
    result = machine.run(*IN_TURN, "pytest", "--cov=lib", "-n", workers, *options)
    assert result.returncode == status, result.stdout
    assert re.findall(r"^lib.py.* (\d+)% +10$", result.stdout, re.MULTILINE) == ["90"]
    assert 'line-rate="0.9"' in (machine.cwd / "coverage.xml").read_text()
    assert (total(machine), len(list(machine.cwd.glob(".coverage*")))) == (90, 1)


@pytest.mark.usefixtures("covered")
def test_the_coverage_configuration_holds_for_the_whole(machine):
    machine.write(
        "pyproject.toml",
        """
        [tool.coverage]
        run = {data_file = 'out/data', source = ['lib'], branch = true}
        report.fail_under = 95
        """,
    )
    result = machine.run(*IN_TURN, "pytest", "--cov")
    assert (result.returncode, "Total coverage: 90.00%" in result.stdout) == (1, True)
    assert (machine.cwd / "out/data").exists()


@pytest.mark.usefixtures("covered")
@pytest.mark.parametrize(("least", "status"), [(90, 0), (91, 1)])
def test_so_does_a_conftests_threshold(machine, least, status):
    machine.write(
        "conftest.py",
        f"""
        def pytest_configure(config):
            config.pluginmanager.get_plugin("_cov").options.cov_fail_under = {least}
        """,
    )
    assert machine.run(*IN_TURN, "pytest", "--cov=lib").returncode == status


@pytest.mark.usefixtures("covered")
def test_earlier_coverage_counts_only_where_it_is_appended_to(machine):
    machine.ok(*IN_TURN, "pytest", "--cov=lib")
    first = "pytest --cov=lib -k 'test_a or test_b'"
    machine.ok(*IN_TURN, "sh", "-c", first)
    assert total(machine) == 70
    machine.ok(*IN_TURN, "sh", "-c", f"{first} && pytest --cov=lib --cov-append -k test_c")
    assert total(machine) == 80


@pytest.mark.usefixtures("covered")
def test_coverage_that_cannot_be_merged_is_pointed_out(machine):
    result = machine.run("exec", "--shard=0/2", "--", "pytest", "--cov=lib", "--cov-fail-under=90")
    assert (result.returncode, "`coverage combine`" in result.stderr) == (1, True)
    assert "`coverage run` (without -p)" in machine.ok(*IN_TURN, "coverage", "run", "-m", "pytest")
    assert "warning" not in machine.ok(*IN_TURN, "coverage", "run", "-p", "-m", "pytest")


MIXED = """
import logging, os, pytest
def test_a(): assert "<b>" == ""
def test_b(): logging.warning("from b")
def test_c(): pytest.skip()
def test_d(): logging.warning("from d"); {last}
def test_left_out(): pass
"""
REPORTS = [
    "--json-report",
    "--html=out/r.html",
    "--junitxml=r.xml",
    "--log-file=r.log",
    "-k",
    "not left",
]


def html_report(machine):
    page = (machine.cwd / "out/r.html").read_text()
    data = json.loads(html.unescape(re.search('data-jsonblob="([^"]*)', page)[1]))
    tally = re.findall(r'data-test-result="(\w+)" >\s*<span class="\w+">(\d+)', page)
    return {name[-1]: rows[0]["result"] for name, rows in data["tests"].items()}, dict(tally)


@pytest.mark.parametrize("extra", [[], ["-n1", "--self-contained-html"]])
def test_reports_are_merged_into_what_a_whole_run_writes(machine, plugins, extra):
    plugins(*REPORTERS)
    machine.write("test_x.py", MIXED.format(last=""))

    def reports(*command):
        assert machine.call(*command, "pytest", *REPORTS, *extra).returncode == 1
        report = json.loads((machine.cwd / ".report.json").read_text())
        cases = {test["nodeid"]: test["outcome"] for test in report["tests"]}
        log = sorted((machine.cwd / "r.log").read_text().splitlines())
        files = sorted(
            path.name for folder in (".", "out") for path in (machine.cwd / folder).iterdir()
        )
        return (
            report["exitcode"],
            report["summary"],
            cases,
            html_report(machine),
            outcomes_in(machine.cwd / "r.xml"),
            log,
            files,
        )

    sharded = reports("accelshard", *IN_TURN)
    assert '<h1 id="title">r.html</h1>' in (machine.cwd / "out/r.html").read_text()
    assert sharded == reports()
    assert sharded[3] == (
        {"a": "Failed", "b": "Passed", "c": "Skipped", "d": "Passed"},
        {"failed": "1", "passed": "2", "skipped": "1"},
    )


def test_the_json_report_has_a_failed_subtest_and_what_was_collected(machine, plugins):
    plugins(*REPORTERS)
    machine.write(
        "test_x.py",
        """
        def test_a(subtests):
            for n in range(2):
                with subtests.test(n=n): assert n
        def test_b(): pass
        """,
    )

    def report(*command):
        machine.call(*command, "pytest", "--json-report")
        found = json.loads((machine.cwd / ".report.json").read_text())
        return found["summary"], [[n["nodeid"] for n in c["result"]] for c in found["collectors"]]

    assert report("accelshard", *IN_TURN) == report()


@pytest.mark.parametrize("title", ["'Nightly'", "configured"])
def test_a_conftests_hooks_shape_the_merged_page_if_they_can(machine, plugins, title):
    plugins(*REPORTERS)
    machine.write("test_x.py", "def test_a(): pass\ndef test_b(): pass")
    machine.write(
        "conftest.py",
        f"""
        def pytest_configure():
            globals()["configured"] = "Nightly"
            open("configured", "a").write("1")
        def pytest_html_report_title(report): report.title = {title}
        """,
    )
    result = machine.run(*IN_TURN, "pytest", "--html=out/r.html")
    has_title = '<h1 id="title">Nightly' in (machine.cwd / "out/r.html").read_text()
    assert (has_title, "lacks what a conftest" in result.stderr) == (title[0] == "'", not has_title)
    assert (html_report(machine)[1], (machine.cwd / "configured").read_text()) == (
        {"passed": "2"},
        "11",
    )


def test_a_shard_that_crashed_is_in_every_report(machine, plugins):
    plugins(*REPORTERS)
    machine.write("test_x.py", MIXED.format(last="os.abort()").replace('"<b>" == ""', "True"))
    assert machine.run(*IN_TURN, "pytest", *REPORTS).returncode
    report = json.loads((machine.cwd / ".report.json").read_text())
    assert report["exitcode"] == 1
    assert report["summary"] == {
        "passed": 2,
        "skipped": 1,
        "error": 1,
        "total": 4,
        "collected": 5,
        "deselected": 1,
    }
    assert html_report(machine)[0] == {"a": "Passed", "b": "Passed", "c": "Skipped", "d": "Error"}
    assert dict(outcomes_in(machine.cwd / "r.xml"))["test_x.test_d"] == "error"


def test_shards_that_die_before_collecting_leave_no_earlier_report(machine, plugins):
    plugins(*REPORTERS)
    machine.write("test_x.py", "def test_a(): pass\ndef test_b(): pass")
    assert machine.run(*IN_TURN, "pytest", *REPORTS).returncode == 0
    machine.write("conftest.py", "import os\ndef pytest_sessionstart(): os._exit(3)")
    assert machine.run(*IN_TURN, "pytest", *REPORTS).returncode == 3
    report = json.loads((machine.cwd / ".report.json").read_text())
    assert (report["exitcode"], {test["outcome"] for test in report["tests"]}) == (1, {"error"})
    assert set(html_report(machine)[0].values()) == {"Error"}


def test_an_interrupted_case_is_no_pass_in_the_json_report(machine, plugins):
    plugins(*REPORTERS)
    machine.write("test_x.py", MIXED.format(last="raise KeyboardInterrupt"))
    assert machine.run(*IN_TURN, "pytest", *REPORTS).returncode
    report = json.loads((machine.cwd / ".report.json").read_text())
    outcomes = {test["nodeid"][-1]: test["outcome"] for test in report["tests"]}
    assert outcomes == {"a": "failed", "b": "passed", "c": "skipped", "d": "error"}
    assert (report["summary"]["passed"], report["summary"]["error"]) == (1, 1)


def test_a_file_that_fails_or_skips_at_import_is_reported_once(machine, plugins):
    plugins(*REPORTERS)
    machine.write("test_x.py", MIXED.format(last=""))
    machine.write("test_broken.py", "import missing")
    machine.write("test_optional.py", "import pytest\npytest.importorskip('missing')")

    def reports(*command):
        machine.call(*command, "pytest", *REPORTS, "--continue-on-collection-errors")
        suites = list(ElementTree.parse(machine.cwd / "r.xml").iter("testsuite"))
        counts = [sum(int(s.get(name)) for s in suites) for name in ("tests", "errors", "skipped")]
        return counts, outcomes_in(machine.cwd / "r.xml"), html_report(machine)[1]

    sharded = reports("accelshard", *IN_TURN)
    assert sharded[0] == [6, 1, 2]
    assert sharded == reports()


def test_our_report_needs_no_junitxml_plugin(machine, run_shards):
    machine.write("test_x.py", "def test_a(): pass\ndef test_b(): assert False")
    run_shards(2, "pytest", "-p", "no:junitxml")
    outcomes = [pair for file in machine.cwd.glob("r-*") for pair in outcomes_in(file)]
    assert sorted(outcomes) == [("test_x.test_a", "passed"), ("test_x.test_b", "failure")]


def test_a_lone_shard_that_crashed_is_in_pytests_own_report(machine):
    machine.write("test_x.py", MIXED.format(last="os.abort()"))
    command = ["pytest", "-k", "test_d", "--junitxml=out/{shard}/junit/r.xml"]
    result = machine.run("exec", "--shard=0/2", "--", *command)
    assert outcomes_in(machine.cwd / "out/0/junit/r.xml") == [("test_x.test_d", "error")]
    assert "warning" not in result.stderr


def test_a_path_may_hold_the_shards_number(machine, plugins, run_shards):
    plugins(*REPORTERS)
    machine.write("test_x.py", "def test_a(): pass\ndef test_b(): pass")
    script = "pytest --json-report --json-report-file=j{shard}.json --junitxml=own{shard}.xml"
    results = run_shards(
        2,
        "sh",
        "-c",
        "shard=kept; echo ${shard}; " + script + " && cat j{shard}.json own{shard}.xml",
    )
    output = "".join(result.stdout + result.stderr for result in results)
    assert ([r.returncode for r in results][-1], output.count("kept\n"), "warning" in output) == (
        0,
        2,
        False,
    )
    for index in range(2):
        assert json.loads((machine.cwd / f"j{index}.json").read_text())["summary"]["total"] == 1
        assert len(outcomes_in(machine.cwd / f"own{index}.xml")) == 1


def test_a_lone_shard_says_that_its_reports_are_partial(machine, plugins):
    plugins(*REPORTERS)
    machine.write("test_x.py", MIXED.format(last=""))
    result = machine.run("exec", "--shard=0/2", "--", "pytest", *REPORTS)
    assert re.search(
        r"warning: --junitxml, --json-report-file, --html, --log-file .*\{shard\}", result.stderr
    )
    assert len(outcomes_in(machine.cwd / "r.xml")) == 2


def test_temporary_folders_and_a_cleared_cache_outlive_a_later_shards_start(machine, run_shards):
    machine.write(
        "test_x.py",
        """
        import pytest
        @pytest.mark.parametrize("n", "ab")
        def test_it(n, tmp_path, cache):
            (tmp_path / n).touch()
            (cache.mkdir("models") / n).touch()
        """,
    )
    machine.write(".pytest_cache/d/models/old", "")
    machine.env |= {"ACCELSHARD_EXCLUSIVE": "1", "ACCELSHARD_GPUS": "2"}
    run_shards(2, "pytest", "--basetemp=base", "--cache-clear")
    assert {path.name for path in (machine.cwd / "base").rglob("[ab]")} == {"a", "b"}
    if run_shards.way == "together":
        assert {path.name for path in (machine.cwd / ".pytest_cache/d/models").iterdir()} == {
            "a",
            "b",
        }


@pytest.mark.parametrize("setting", ["policy=none", "count=0"])
def test_a_shard_that_retains_no_folder_leaves_its_siblings_alone(machine, setting):
    machine.write(
        "test_x.py",
        """
        def test_a(tmp_path):
            print(flush=True)
            print("holding", tmp_path, flush=True)
            input()
        def test_b(tmp_path): pass
        """,
    )
    machine.env["TMPDIR"] = str(machine.folder)
    pytest_ = ["--", "pytest", "-qs", "-o", f"tmp_path_retention_{setting}"]
    first = machine.start("exec", "--shard=1/2", *pytest_)
    while not (line := read_line(first.stdout)).startswith("holding"):
        assert first.poll() is None
    folder = Path(line.split()[1])
    machine.ok("exec", "--shard=0/2", *pytest_)
    assert folder.exists()
    first.communicate(b"\n")
    assert (first.returncode, folder.exists()) == (0, False)


def test_merging_needs_nothing_of_ours_in_the_tests_python(machine):
    machine.autoload_plugins()
    python = pythons.without_accelshard(
        machine, machine.folder / "other", "coverage", "pytest_cov*"
    )
    machine.write("lib.py", "def a():\n    return 1\ndef b():\n    return 2")
    machine.write("test_x.py", "import lib\ndef test_a(): lib.a()\ndef test_b(): lib.b()")
    machine.ok(
        *IN_TURN, python, "-m", "pytest", "--cov=lib", "--cov-fail-under=100", "--junitxml=r.xml"
    )
    assert len(outcomes_in(machine.cwd / "r.xml")) == 2
