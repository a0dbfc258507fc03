"""`accelshard report`: its figures, its formats and its files."""

import os
import pwd
from html.parser import HTMLParser

import pytest

from accelshard.needs import WHOLE
from accelshard.results import history
from accelshard.results.omissions import Listed, abridged
from accelshard.results.review import Review

from support.machine import PATIENCE, assert_refused
from support.past import NOON, append, record, report, table

HOSTILE = "<script>x</script>|[bold]*a*\x1b[31m\n"
ME = pwd.getpwuid(os.geteuid()).pw_name


def test_real_runs_are_recorded_with_their_waits_failures_and_leaks(machine):
    holder = machine.simulate("1xh100", slots=1).hold(TEST_TARGET="//:first")
    second = machine.start("/bin/sh", "-c", "sleep 600 & exit 3", TEST_TARGET="//:second")
    second.stderr.readline()
    holder.release()
    second.wait(PATIENCE)
    runs = [(r["label"], r["status"], r["leaks"], r["waited_seconds"] > 0) for r in machine.runs()]
    assert runs[0][:3] == ("//:first", 0, 0)
    assert runs[1] == ("//:second", 3, 1, True)
    assert "Leaked processes" in machine.ok("report")


def test_use_of_each_device_and_the_rankings(machine):
    record(machine, "long", 0, 60)
    record(machine, "patient", 40, 80, waited=30.0)
    record(machine, "failing", 90, 100, devices="b", share=WHOLE, status=1)
    document = report(machine)
    uses = [(d["busy_seconds"], d["leased_seconds"], d["failures"]) for d in document["devices"]]
    assert uses == [(80, 50, 0), (10, 10, 1)]
    assert [run["label"] for run in document["slowest"]] == ["long", "patient", "failing"]
    assert [run["label"] for run in document["longest_waiting"]] == ["patient"]
    assert "| a | 80% | 50% | 2 | 0 |" in machine.ok("report", "--format", "Markdown")


@pytest.mark.parametrize(
    "since", ["2026-01-31 12:01", " 2026-01-31t12:01:00z", "2026-01-31T13:01+01:00"]
)
def test_since_a_moment(machine, since):
    record(machine, "before", 0, 50)
    record(machine, "across", 30, 90)
    assert report(machine, "--since", since)["devices"][0]["busy_seconds"] == 30


def test_since_an_age(machine):
    record(machine, "old", -(10**9), 1 - 10**9)
    machine.simulate("1xh100").ok("/bin/true")
    for age in ("2h", "90 Minutes ago"):
        assert [run["label"] for run in report(machine, "--since", age)["runs"]] == ["true"]
    assert_refused(machine.run("report", "--since", "01/02/2026"), "year first")


def test_labels_stay_text_in_every_format(machine):
    record(machine, HOSTILE, 0, 10, name="l")
    case = history.PastCase(test=HOSTILE, ended=NOON + 9, seconds=8, result=HOSTILE)
    review = Review(seconds=9, bound=1, limit=HOSTILE, changes=(HOSTILE,), tail=8, remedy=HOSTILE)
    listed = (Listed(reason=HOSTILE, count=1, tests=(HOSTILE,)).encode(),)
    closing = {"review": review.encode(), "left_out": listed, "needed_more": listed, "status": 0}
    times = {"started": NOON, "ended": NOON + 10}
    append(
        machine,
        history.PastCases(lease="l", count=1, notable=(case.encode(),)),
        history.PastWait(label=HOSTILE, **times),
        history.PastRun(label=HOSTILE, run=HOSTILE, **closing, **times),
    )
    assert "\x1b" not in machine.ok("report")
    assert "<script>" not in machine.ok("report", "--format", "markdown")
    assert "[bold]*a* [31m" in machine.ok("report")
    assert r"\<script\>x\</script\>\|\[bold\]\*a\*" in machine.ok("report", "--format", "markdown")
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(machine.ok("report", "--format", "html"))
    assert not [tag for tag in tags if tag[0] == "script" or tag[1].keys() & {"src", "href"}]
    [bar] = [attributes for _, attributes in tags if attributes.get("class") == "bar passed"]
    assert bar["title"].startswith("<script>x")


def test_a_long_list_of_tests_that_were_left_out_is_cut_but_counted_whole(machine):
    names = tuple(f"//:t{number}" for number in range(1000))
    groups = [Listed(reason=f"bug {number}", count=1000, tests=names) for number in range(30)]
    run = history.PastRun(started=NOON, ended=NOON, run="r", status=0, left_out=abridged(groups))
    append(machine, run)
    found = report(machine)["left_out"]
    assert (sum(group["count"] for group in found), found[-1]["reason"]) == (
        30_000,
        "other reasons",
    )
    assert "    //:t49\n    and 950 more\n" in machine.ok("report")


def test_history_is_bounded_and_keeps_the_newest(machine):
    for number in range(100):
        record(machine, "x" * 200_000, number, number + 1)
    assert sum(path.stat().st_size for path in machine.state.iterdir()) < 9 << 20
    assert report(machine)["end"] == NOON + 100


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_an_empty_history_says_so(machine, form):
    assert "No runs" in machine.ok("report", "--format", form)


def test_a_wait_that_gave_up_is_listed_and_counted(machine):
    machine.simulate("1xh100").hold("--exclusive")
    assert machine.run("exec", "--wait", "0.3", "--label", "late", "--", "true").returncode == 75
    document = report(machine)
    [wait] = document["gave_up"]
    assert (wait["label"], wait["user"], wait["gpus"], document["runs"]) == ("late", ME, 1, [])
    assert document["waited_seconds"] == wait["waited_seconds"] > 0.2
    assert [row["Test"] for row in table(machine, "Gave up waiting")] == ["late"]
    assert 'class="bar gave-up"' in machine.ok("report", "--format", "html")


def test_so_is_that_of_a_whole_pytest_suite(machine):
    machine.simulate("1xh100").hold("--exclusive")
    machine.write("test_it.py", "def test_it(): pass")
    assert machine.run("pytest", "--wait", "0").returncode == 75
    assert len(report(machine, "--run", "last")["gave_up"]) == 1


def test_rows_name_the_user_who_owns_the_record(machine, as_root):
    record(machine, "theirs", 0, 10)
    (machine.state / "history.0.public").rename(theirs := machine.state / "history.61001")
    os.chown(theirs, 61001, 61001)
    record(machine, "mine", 0, 5)
    rows = [(row["Test"], row["User"]) for row in table(machine, "Slowest")]
    assert rows == [("theirs", "61001"), ("mine", "root")]
    for user, label in ((" root ", "mine"), ("61001", "theirs")):
        assert [run["label"] for run in report(machine, "--user", user)["runs"]] == [label]
    assert_refused(machine.run("report", "--user", "no such"), "--user", "yours is root")


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ("-o out/R.HTML", "<!doctype"),
        ("-o r.md", "## accelshard"),
        ("-o r.json", "{"),
        ("-o r.log", "What to change"),
        ("--format json -o r.html", "{"),
    ],
)
def test_an_output_files_name_implies_its_format(machine, options, start):
    record(machine, "t", 0, 10)
    assert machine.ok("report", *options.split()) == ""
    assert (machine.cwd / options.split()[-1]).read_text().startswith(start)


def test_an_output_that_cannot_be_written(machine):
    machine.write("file", "kept")
    assert_refused(machine.run("report", "-o", "file/r.html"), "cannot write")
    assert_refused(machine.run("report", "-o", "file", "--run", "none"), "--run")
    assert (machine.cwd / "file").read_text() == "kept"


@pytest.mark.parametrize("form", ["text", "markdown", "html", "json"])
def test_damaged_records_are_passed_over(machine, form):
    record(machine, "sound", 0, 10, name="l", run="r")
    times = f"started={NOON};ended={NOON + 20}"
    lines = {
        "cases": ["lease=l;notable=seconds=nan", "lease=l;notable=x", "lease=l;seconds=inf"],
        "waits": ["started=1;ended=1e300", "started=nan", "count=x"],
        "runs": [f"{times};run=r;review=bound=nan", f"{times};run=s;review=junk", "ended=-1"],
    }
    lines["runs"].append(f"{times};run=t;status=0;left_out=count=x;review=tail=nan")
    for kind, bad in lines.items():
        (machine.state / f"{kind}.7").write_text("".join(f"format=1;{x}\n" for x in bad))
    assert "sound" in machine.ok("report", "--format", form)
