"""`accelshard report` and `status --watch`."""

import json
import os
import pty
import signal
from html.parser import HTMLParser

import pytest

from accelshard.needs.need import WHOLE
from accelshard.pool import history
from accelshard.statedir import StateDir

from support.machine import ACCELSHARD, PATIENCE, assert_refused

NOON = 1769860800  # 2026-01-31 12:00 UTC
HOSTILE = "<script>x</script>|[bold]*a*\x1b[31m\n"


def record(machine, label, start, end, device="a", share=WHOLE // 2, **fields):
    run = history.Run(
        format=history.FORMAT,
        label=label,
        started=NOON + start,
        ended=NOON + end,
        shares={device: share},
        titles=(device,),
        **fields,
    )
    state = StateDir(str(machine.state))
    history.append(state, run)
    os.close(state.fd)


def report(machine, *options):
    return json.loads(machine.ok("report", "--format", "json", *options, TZ="UTC"))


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
    record(machine, "failing", 90, 100, device="b", share=WHOLE, status=1)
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
    record(machine, HOSTILE, 0, 10)
    assert "[bold]*a* [31m" in machine.ok("report")
    assert r"\<script\>x\</script\>\|\[bold\]\*a\*" in machine.ok("report", "--format", "markdown")
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(machine.ok("report", "--format", "html"))
    assert not [tag for tag in tags if tag[0] == "script" or tag[1].keys() & {"src", "href"}]
    [bar] = [attributes for _, attributes in tags if attributes.get("class") == "run passed"]
    assert bar["title"].startswith("<script>x")


def test_history_is_bounded_and_keeps_the_newest(machine):
    for number in range(100):
        record(machine, "x" * 200_000, number, number + 1)
    assert sum(path.stat().st_size for path in machine.state.iterdir()) < 9 << 20
    assert report(machine)["end"] == NOON + 100


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_an_empty_history_says_so(machine, form):
    assert "No runs" in machine.ok("report", "--format", form)


def test_status_watch_follows_the_pool_until_ctrl_c(machine):
    controller, terminal = pty.openpty()
    script = f"exec {ACCELSHARD} status --watch >{os.ttyname(terminal)}"
    watcher = machine.simulate("1xh100").spawn("sh", "-c", script, TERM="xterm", COLUMNS="120")

    def see(text):
        seen = b""
        while text not in seen:
            seen += os.read(controller, 4096)

    see(b"No leases")
    machine.hold(TEST_TARGET="//:newcomer")
    see(b"//:newcomer")
    watcher.send_signal(signal.SIGINT)
    see(b"\x1b[?1049l")  # the terminal's own screen is back
    assert watcher.wait(PATIENCE) == 0
    os.close(controller)
    os.close(terminal)
