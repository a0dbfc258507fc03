"""The verdict over several jobs, on journals that the tests write."""

import json
import shutil
from pathlib import Path

import pytest

from accelshard.pool.fit import CHOICE, FAULT, HARDWARE
from accelshard.results.journal import (
    LeftOut,
    Parameters,
    Problem,
    Start,
    Stop,
    Underserved,
    Warned,
    WarningLimit,
)
from accelshard.results.outcome import Outcome

from support.junit_schema import parse_valid
from support.kept import KILLED, LARGE, ORIGIN, ran
from support.past import report
from support.suites import outcomes_in

B_FAILS, B_SKIPS = ran("b", "failed", message="boom"), ran("b", "skipped")
WORKER_FAILS = Outcome(test="gw0", result="error", message="it crashed at exit", is_case=False)


def left_out(cause, result="skipped"):
    return LeftOut(tests=("b",), cause=cause, reason="needs 4"), ran("b", result)


def test_shards_that_cover_the_suite_pass(results):
    results.job("0/2", "a", host="one")
    results.job("1/2", "b", host="two")
    assert results.verdict() == (0, "2 cases from 2 jobs on 2 hosts: 2 passed")


@pytest.mark.parametrize(
    ("entries", "options", "status", "words"),
    [
        ([B_FAILS], {}, 1, "1 passed, 1 failed"),
        (["b"], {"status": KILLED}, 125, "shard 1/2 on host was cut short: it was killed"),
        (["b", Stop()], {"status": 2}, 125, "was cut short"),
        ([Start(test="b")], {"status": 0}, 125, "exit 0, with 1 case to go"),
        (["a"], {}, 125, "nobody ran 1 case: b; the shards split the suite differently"),
        (["b"], {"suite": "abc"}, 125, "nobody ran 1 case: c; the shards collected different"),
        (["b"], {"status": 1}, 125, "failed outside any case: it ended with exit 1"),
        ([B_FAILS], {"status": -11}, 1, "failed outside any case: it ended with signal 11"),
        (["b", WORKER_FAILS], {}, 125, "outside any case: gw0: it crashed at exit"),
        (["b", Problem(text="nvidia:0 was lost")], {}, 125, "outside any case: nvidia:0 was lost"),
        (left_out(FAULT, "error"), {}, 1, "1 error"),
        (["b"], {"origin": ORIGIN.replace(commit="d" * 40)}, 125, "different commits"),
        (["b"], {"origin": ORIGIN.replace(sources="t", files=("1 a.py",))}, 125, "sources (a.py)"),
        (["b"], {"origin": ORIGIN.replace(selection="k", arguments="-k b")}, 125, "`-k b`"),
    ],
)
def test_each_fault_fails_the_merge_and_is_named(results, entries, options, status, words):
    results.job("0/2", "a")
    results.job("1/2", *entries, **options)
    found, lines = results.verdict()
    assert (found, words in lines) == (status, True), lines


def test_a_missing_shard_fails_even_if_it_had_no_cases(results):
    results.job("0/3", "a")
    results.job("1/3", "b")
    status, lines = results.verdict()
    assert (status, "shard 2/3 is missing" in lines) == (125, True)
    results.job("", resumes=True)
    assert results.verdict()[0] == 0


@pytest.mark.parametrize(
    ("retry", "status"),
    [
        ({"shard": "1/2", "resumes": True}, 0),
        ({"shard": "", "resumes": True, "hardware": LARGE}, 0),
        ({"shard": "1/2"}, 0),
        ({"shard": "1/2", "hardware": LARGE}, 1),  # which may be a job of its own
        ({"shard": "1/2", "origin": ORIGIN.replace(variables="x64")}, 1),
        ({"shard": "0/2"}, 1),
    ],
)
def test_a_pass_replaces_a_failure_only_in_a_retry(results, retry, status):
    results.job("0/2", "a")
    results.job("1/2", B_FAILS)
    results.job(retry.pop("shard"), "b", **retry)
    found, lines = results.verdict()
    assert (found, "passed on a later attempt: b" in lines) == (status, not status)


@pytest.mark.parametrize("entries", [[B_SKIPS], [Underserved(tests=("b",), reason="CPU"), "b"]])
def test_and_only_if_it_really_ran(results, entries):
    results.job("", "a", B_FAILS)
    results.job("", *entries, resumes=True)
    assert results.verdict()[0] == 1


def test_no_clock_makes_a_pass_the_later_one(results, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: 4e9)
        results.job("", "a", "b", resumes=True)
    results.job("", "a", B_FAILS)
    assert results.verdict()[0] == 1


def test_a_job_that_was_still_running_is_not_retried(results):
    file = Path(results.job("", "a", B_FAILS))
    whole = file.read_text()
    file.write_text(whole[: whole.index("test=b")])
    results.job("", "b", resumes=True)
    file.write_text(whole)
    assert results.verdict()[0] == 1


def test_a_killed_job_is_made_good_by_its_own_shard_and_not_by_another(results):
    results.job("0/2", "a", status=KILLED)
    results.job("1/2", "b", resumes=True)
    assert "shard 0/2 on host was cut short" in results.verdict()[1]
    results.job("0/2", resumes=True)
    assert results.verdict() == (0, "2 cases from 3 jobs on 1 host: 2 passed")


def test_a_resumed_job_does_not_pass_without_the_journals_that_it_built_on(results):
    first = results.job("", "a", selected="ab", status=KILLED)
    results.job("", "b", resumes=True)
    Path(first).unlink()
    status, lines = results.verdict()
    assert (status, "nobody ran 1 case: a; a job resumed from journals" in lines) == (125, True)


def test_a_failure_outside_any_case_stands_until_all_that_jobs_cases_have_run_again(results):
    results.job("", "a", "b", WORKER_FAILS)
    results.job("", "a", resumes=True)
    assert results.verdict()[0] == 125
    results.job("", "b", resumes=True)
    assert results.verdict()[0] == 0


@pytest.mark.parametrize(
    "lacking",
    [
        left_out(HARDWARE),
        (Underserved(tests=("b",), reason="needs 4"), "b"),
    ],
)
def test_lack_of_hardware_is_made_good_by_another_host(results, lacking):
    results.job("", "a", *lacking)
    results.job("", "a", *left_out(CHOICE), hardware=LARGE)  # which has not run it either
    status, lines = results.verdict()
    assert (status, "no host could serve b: needs 4" in lines) == (0, True)
    assert results.verdict(require_all=True)[0] == 125
    results.job("", "b", hardware=LARGE)
    assert results.verdict(require_all=True) == (0, "2 cases from 3 jobs on 1 host: 2 passed")


def test_so_is_the_error_that_a_jobs_own_require_all_made_of_it(results):
    results.job("", "a", *left_out(HARDWARE, "error"), require_all=True)
    assert results.verdict()[0] == 1
    results.job("", "b", hardware=LARGE)
    assert results.verdict()[0] == 0


def test_a_file_that_skipped_itself_gives_way_to_its_cases(results):
    skip = Outcome(test="t.py", result="skipped", is_case=False)
    results.job("", skip, LeftOut(tests=("t.py",), cause=HARDWARE, reason="why"), "a", suite="a")
    assert results.verdict(require_all=True)[0] == 125
    results.job("", "t.py::b", suite=["a", "t.py::b"], resumes=True)
    assert results.verdict(require_all=True) == (0, "2 cases from 2 jobs on 1 host: 2 passed")


def tokens(letter, count=2):
    return [f"t.py::f[{letter * 16}-{n}]" for n in range(count)]


@pytest.mark.parametrize(("others", "status"), [(tokens("b"), 0), (tokens("b", 3), 125)])
def test_a_function_with_generated_ids_has_run_if_one_shard_ran_all_of_it(results, others, status):
    results.job("0/2", *tokens("a"), suite=tokens("a"))
    results.job("1/2", suite=others)
    assert results.verdict()[0] == status


def test_its_failure_is_replaced_only_by_a_retry(results):
    failing, passing = tokens("a")
    results.job("0/2", ran(failing, "failed"), passing, suite=tokens("a"))
    results.job("1/2", *tokens("b"), suite=tokens("b"))
    assert results.verdict()[0] == 1
    results.job("0/2", *(ran(n, "skipped") for n in tokens("c")), suite=tokens("c"), resumes=True)
    assert results.verdict()[0] == 1
    results.job("0/2", *tokens("d"), suite=tokens("d"), resumes=True)
    assert results.verdict()[1].endswith("1 passed, 1 passed on a later attempt")


def test_parameters_in_different_orders_are_caught(results):
    for index, case in enumerate("ab"):
        results.job(f"{index}/2", case, Parameters(function="f", values="v", pairing=case))
    assert "same parameters to different cases of f" in results.verdict()[1]


@pytest.mark.parametrize(("limit", "status"), [(3, 0), (2, 6)])
def test_warnings_are_counted_as_one_run_would(results, limit, status):
    for shard, case in (("0/2", "a"), ("1/2", "b"), ("1/2", "b")):
        results.job(shard, WarningLimit(count=limit), Warned(), case, Warned(test=case))
    assert results.verdict()[0] == status


def test_the_command_writes_one_junit_file_and_the_durations(results, machine):
    name = "t.py::T::x[<&\x1b é]"
    suite = ["t.py::a", "t.py::b", "t.py::c", name]
    flaky = ran("t.py::a", "failed", message="once", details="its traceback")
    results.job("0/2", flaky, ran("t.py::b", "skipped"), suite=suite, host="one")
    results.job("1/2", ran(name, seconds=2.5), suite=suite, host="two")
    results.job("0/2", ran("t.py::a", seconds=1.5), suite=suite, host="three", resumes=True)
    shutil.copytree(results.path, machine.cwd / "again")  # as an artifact that is fetched twice
    machine.write("d.json", '{"t.py::b": 7}')
    xml = results.path / "all.xml"
    for _ in range(2):  # its own output is no foreign file
        result = machine.run(
            "merge", results.path, "again", "--junit-xml", xml, "--durations=d.json"
        )
        assert (result.returncode, "4 cases from 3 jobs on 3 hosts" in result.stderr) == (125, True)
    assert outcomes_in(xml) == [
        ("accelshard.merge error 1", "error"),
        ("t.T.x[<&\ufffd é]", "passed"),
        ("t.a", "passed"),
        ("t.b", "skipped"),
        ("t.c", "error"),
    ]
    [suite] = parse_valid(xml).findall("*[@hostname='three']")
    assert suite.find("*/property[@name='devices']").get("value") == "nvidia:0"
    assert suite.findtext("testcase/system-out").startswith("accelshard: ran on nvidia:0 of three")
    assert suite.findtext("*/flakyFailure/stackTrace") == "on nvidia:0 of one\nits traceback"
    recorded = json.loads((machine.cwd / "d.json").read_text())
    assert recorded == {"t.py::a": 1.5, "t.py::b": 7, name: 2.5}


def test_a_report_has_a_track_for_each_hosts_devices_whatever_their_clocks(
    results, machine, monkeypatch
):
    monkeypatch.setattr("accelshard.results.folder.host_time", lambda: 0)
    for host, clock in (("one", 1e9), ("two", 2e9)):
        monkeypatch.setattr("time.time", lambda clock=clock: clock)
        results.job(f"{int(host == 'two')}/2", ran(host, seconds=1.0, lease="gw0"), host=host)
    monkeypatch.undo()
    found = report(machine, results.path)
    assert [device["id"] for device in found["devices"]] == ["one/nvidia:0", "two/nvidia:0"]
    assert found["end"] - found["start"] == 1
    page = machine.ok("report", results.path, "--format=html")
    assert ("<h3>one/nvidia:0" in page, "<h3>two/nvidia:0" in page) == (True, True)


def test_a_report_lists_as_left_out_only_what_no_job_ran(results, machine):
    results.job("0/1", "a", *left_out(HARDWARE), host="small")
    assert [each["tests"] for each in report(machine, results.path)["left_out"]] == [["b"]]
    results.job("0/1", "b", resumes=True, hardware=LARGE, host="large")
    assert report(machine, results.path)["left_out"] == []
