"""The estimates file."""

import json
from concurrent.futures import ProcessPoolExecutor

import pytest

from accelshard.pool.reserve import EVERYTHING
from accelshard.results import estimates as store
from accelshard.results.outcome import Outcome


@pytest.fixture
def file(tmp_path):
    return tmp_path / "not made yet" / "estimates.json"


def ran(seconds, test="//:t", **fields):
    return Outcome(test=test, seconds=seconds, arch="sm90").replace(**fields)


def known(file, test="//:t", archs=("sm90",)):
    return store.Estimates.load(file).seconds(test, archs)


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([ran(5), ran(2)], {"": 2}),
        ([ran(5, result="failed")], {}),
        ([ran(5), ran(2, result="failed")], {"": 5}),
        ([ran(5), ran(7, result="failed")], {"": 7}),
        ([ran(60, result="timeout")], {"": 60}),
        ([ran(5, shard="0/2"), ran(3, shard="1/2")], {"0/2": 5, "1/2": 3}),
        ([ran(5, shard="0/2"), ran(3, shard="1/3")], {"1/3": 3}),
        ([ran(5), ran(9, arch="sm80"), ran(9, test="//:u")], {"": 5}),
    ],
)
def test_what_runs_teach(file, outcomes, expected):
    for outcome in outcomes:
        store.learn(file, [outcome])
    assert known(file) == expected


def used(peak, cached=0, **fields):
    return ran(1, peak=peak, cached=cached, is_measured=bool(peak)).replace(**fields)


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([used(9), used(4)], 4),
        ([used(9, result="failed")], 9),
        ([used(9), used(4, result="failed")], 9),
        ([used(2, cached=7)], 2),
        ([used(6), used(2, cached=7)], 6),
        ([used(12), used(2, cached=7)], 9),
        ([used(9), used(4, result="skipped")], 9),
        ([used(9), used(4, is_measured=False)], 9),
        ([used(9), *[used(0)] * 9], 9),
        ([used(9), *[used(0)] * 10], None),
        ([used(0, is_retry=True)], EVERYTHING),
        ([used(0, is_retry=True), used(4)], 4),
        ([used(0, is_retry=True, result="failed")], None),
    ],
)
def test_what_runs_teach_of_memory(file, outcomes, expected):
    for outcome in outcomes:
        store.learn(file, [outcome])
    assert store.Estimates.load(file).peaks("//:t", ["sm90"]).get("") == expected


def test_after_an_overflow_a_case_behind_a_cache_is_guessed_to_need_it_until_it_is_seen(file):
    def after(outcome, overflowed):
        victim = ran(1, test="//:victim", result="failed", shortage="CUDA out of memory")
        store.learn(file, [outcome, victim] if overflowed else [outcome])
        estimates = store.Estimates.load(file)
        return estimates.peaks("//:t", ["sm90"])[""], estimates.is_guess("//:t", ["sm90"])

    behind = used(1, cached=6 << 30)
    assert after(behind, False) == (1, False)
    assert after(behind, True) == after(behind, False) == (1 + (6 << 30), True)
    assert after(used(2), False) == after(behind, True) == (2, False)


def test_of_one_runs_attempts_the_largest_peak_counts(file):
    store.learn(file, [used(9), used(4)])
    assert store.Estimates.load(file).peaks("//:t", ["sm90"]) == {"": 9}


@pytest.mark.parametrize("peak", [-1, "9GiB", None, 1e400, 10**30])
def test_a_damaged_peak_is_passed_over(file, peak):
    store.learn(file, [used(9), used(9, test="//:u")])
    document = json.loads(file.read_text())
    document["estimates"][0]["peak_bytes"] = peak
    file.write_text(json.dumps(document))
    estimates = store.Estimates.load(file)
    assert [estimates.peaks(test, ["sm90"]) for test in ("//:t", "//:u")] == [{}, {"": 9}]


def test_on_a_mixed_host_the_slowest_architecture_counts(file):
    store.learn(file, [ran(5), ran(9, arch="sm80")])
    assert known(file, archs=("sm80", "sm90", "sm100")) == {"": 9}


@pytest.mark.oldest
def test_runs_that_end_together_lose_nothing(file):
    tests = [f"//:t{n}" for n in range(24)]
    with ProcessPoolExecutor(6) as processes:
        list(processes.map(store.learn, [file] * len(tests), [[ran(1, test)] for test in tests]))
    assert all(known(file, test) for test in tests)


def test_past_the_bound_the_oldest_go_and_unknown_keys_stay(file):
    old = [
        {"test": f"//:{n}", "shard": "", "arch": "sm90", "seconds": 1, "learned": n, "later": n}
        for n in range(store.MAX_ESTIMATES)
    ]
    file.parent.mkdir()
    file.write_text(json.dumps({"version": 1, "estimates": old}))
    store.learn(file, [ran(2), ran(3, "//:1")])
    kept = {each["test"]: each for each in json.loads(file.read_text())["estimates"]}
    assert kept.keys() == {each["test"] for each in old[1:]} | {"//:t"}
    assert (kept["//:1"]["seconds"], kept["//:1"]["later"]) == (3, 1)


@pytest.mark.parametrize("seconds", ['"5"', "-1", "NaN", "1e999", "null"])
def test_an_unsound_entry_is_passed_over(file, seconds):
    store.learn(file, [ran(4.5), ran(2, "//:u")])
    file.write_text(file.read_text().replace("4.5", seconds))
    assert (known(file), known(file, "//:u")) == ({}, {"": 2})


@pytest.mark.parametrize("content", [b'{"version": 1, "est', b"\xff\0", b"[" * 100_000])
def test_a_damaged_file_is_set_aside(file, content):
    file.parent.mkdir()
    file.write_bytes(content)
    assert known(file) == {}
    store.learn(file, [ran(2)])
    assert known(file) == {"": 2}
    assert file.with_name("estimates.json.damaged").read_bytes() == content


@pytest.mark.parametrize(
    ("content", "words"),
    [('{"version": 2}', "later release"), ('{"a.py::test": 1.5}', "not an estimates file")],
)
def test_a_file_that_is_not_ours_to_change_is_left_alone(file, capfd, content, words):
    file.parent.mkdir()
    file.write_text(content)
    store.learn(file, [ran(2)])
    assert file.read_text() == content
    assert words in capfd.readouterr().err


def test_other_users_cannot_enter_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "accelshard/estimates").mkdir(0o755, parents=True)  # as release 0.2.0 left it
    assert store.path_for("", tmp_path).parent.stat().st_mode & 0o077 == 0
