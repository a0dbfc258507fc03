"""The timeline, as a real browser lays it out."""

import html
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelshard.needs import WHOLE
from accelshard.report.stacking import stack

from support import browser
from support.bazel import unavailable
from support.past import GIB, append, lease

MEASURE = """<script>
const shown = selector => [...document.querySelectorAll(selector)].filter(e => e.offsetParent);
const box = element => element.getBoundingClientRect();
document.getElementById("zoom%d").checked = true;
const found = {
  bars: shown(".bar").map(bar => ({
    name: bar.title.split(",")[0],
    share: box(bar).height / box(bar.parentNode).height,
    used: bar.querySelector("i") ? box(bar.querySelector("i")).height / box(bar).height : 0,
  })),
  captions: shown(".bar b").map(b => b.textContent),
  clipped: shown(".bar b")
    .filter(b => b.scrollWidth > b.clientWidth + 1 || b.scrollHeight > b.clientHeight + 1)
    .map(b => b.textContent),
  times: shown(".axis span").map(tick => tick.textContent),
  is_too_wide: document.documentElement.scrollWidth > innerWidth,
};
document.body.textContent = "<<" + JSON.stringify(found) + ">>";
</script>"""


def laid_out(machine, zoom=1):
    if not browser.CHROMIUM:
        unavailable("the timeline's tests need Chromium")
    machine.ok("report", "-o", "report.html", TZ="UTC")
    page = machine.cwd / "report.html"
    page.write_text(page.read_text() + MEASURE % zoom)
    dom = html.unescape(browser.chromium(page, "--window-size=1280,900", "--dump-dom"))
    return json.loads(re.search("<<(.*)>>", dom)[1])


def test_twenty_leases_have_true_heights_their_names_and_clock_times(machine):
    shares = {f"kernel_{number}_test": WHOLE // 32 for number in range(16)}
    shares |= {"half_test": WHOLE // 2, "quarter_test": WHOLE // 4, "whole_test": WHOLE}
    for number, (name, share) in enumerate(shares.items()):
        start, device = (0, "b") if share == WHOLE else (20 * (number % 3), "a")
        append(machine, lease(f"//tests:{name}", start, start + 19, device, share, peak=2 * GIB))
    append(machine, lease("//tests:brief_test", 30, 31, "b", WHOLE))
    shares["brief_test"] = WHOLE
    page = laid_out(machine)
    assert (sorted(page["captions"]), page["clipped"]) == (sorted(shares), [])
    for bar in page["bars"]:
        share = shares[bar["name"].partition(":")[2]] / WHOLE
        assert bar["share"] == pytest.approx(share, abs=0.001)
        used = 0 if "brief" in bar["name"] else 2 / (80 * share)
        assert bar["used"] == pytest.approx(used, abs=0.01)
    assert page["times"][:2] == ["12:00:00", "12:00:10"]
    assert not page["is_too_wide"]


def test_five_thousand_are_all_drawn_and_zooming_shows_their_names(machine):
    draw, leases = random.Random(0), []
    free_from = {(device, slot): 0.0 for device in "abcd" for slot in range(4)}
    for number in range(5001):
        place = min(free_from, key=free_from.get)
        start, free_from[place] = free_from[place], free_from[place] + draw.lognormvariate(2, 1)
        name = f"//a:{'é日_-[x] ' * draw.randrange(8)}{number}"
        leases.append(lease(name, start, free_from[place], place[0], WHOLE // 4))
    append(machine, *leases)
    whole, close = laid_out(machine), laid_out(machine, zoom=64)
    assert len({bar["name"] for bar in whole["bars"]}) == 5000
    assert (whole["clipped"], close["clipped"], close["is_too_wide"]) == ([], [], False)
    assert len(whole["captions"]) < 100 < 2500 < len(close["captions"])


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 20), st.integers(1, 16))))
def test_bars_that_overlap_in_time_never_cover_each_other(wanted):
    leases = []
    for start, seconds, sixteenths in sorted(wanted):
        share = sixteenths * WHOLE // 16
        if share + sum(held for _, end, held in leases if end > start) <= WHOLE:
            leases.append((start, start + seconds, share))
    placed = list(zip(leases, stack(leases), strict=True))
    for (moment, _, share), bands in placed:
        assert sum(band.height for band in bands) == share
        top = 0
        for band in sorted(b for (s, e, _), its in placed if s <= moment < e for b in its):
            assert band.bottom >= top
            top = band.bottom + band.height
        assert top <= WHOLE


def test_an_end_that_is_dated_after_the_next_start_still_leaves_room():
    assert stack([(0, 10.01, WHOLE), (10, 20, WHOLE)]) == [[(0, WHOLE)], [(0, WHOLE)]]
