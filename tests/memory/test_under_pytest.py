"""Measuring and packing under `accelshard pytest`."""

import pytest

from support.recorded_suite import FORKS_EACH_CASE

TRIED_FOR_6_GIB = "CUDA out of memory. Tried to allocate 6144 MiB"
COLLIDING = """
    import vram
    def test_hog(): vram.hog(12288)
    def test_victim(): vram.victim(6144)
"""


def said(output):
    section = output.partition("= device memory =")[2].partition("\n=")[0]
    return [line.removeprefix("accelshard: ") for line in section.splitlines()[1:]]


def shares(suite, gpus):
    """In MiB, by case."""
    leased = gpus.leased()
    return {name: leased[f"pytest {call.worker}"] for name, call in suite.ran().items()}


@pytest.mark.oldest
def test_a_suite_that_overflows_fails_then_passes_on_retry_then_passes(suite, gpus):
    suite.write(COLLIDING)
    gpus.collide()
    first = suite.run("-n2", status=1, ACCELSHARD_ESTIMATES="elsewhere.json")
    assert said(first) == [
        'test_it.py::test_hog used 12.0 GiB, over its share of 2.0 GiB; write memory = "14GiB"',
        "test_it.py::test_victim ran out of memory on nvidia:0, beside test_it.py::test_hog, "
        "which held 12.0 GiB on a share of 2.0 GiB",
    ]
    assert set(gpus.peaks().values()) == {12288, None}

    gpus.collide()
    second = suite.run("-n2", "--retry-oom")
    assert said(second)[-1].endswith("test_victim passed only on a retry, alone on its devices")
    assert said(second)[-2].endswith(f"first failed with: RuntimeError: {TRIED_FOR_6_GIB}")
    assert TRIED_FOR_6_GIB in (suite.machine.cwd / "r.xml").read_text()
    assert "test_victim used 6.0 GiB, over its share of 2.0 GiB" in second
    assert "1 passed, 1 passed on retry in" in second
    assert suite.outcomes() == {"test_hog": "passed", "test_victim": "properties"}
    assert gpus.leased()["pytest gw2"] == 16384

    gpus.collide(False)
    third = suite.run("-n2")
    assert (said(third), "2 passed in" in third) == ([], True)
    assert shares(suite, gpus) == {"test_hog": 16384, "test_victim": 8192}


def test_an_estimate_keeps_the_environment_and_falls_again(suite, gpus):
    def environment():
        varying = ("ACCELSHARD_LEASE", "ACCELSHARD_PYTEST", "ACCELSHARD_SLOT", "PYTEST_XDIST")
        varying += ("MASTER_PORT", "PET_MASTER_PORT")
        return {k: v for k, v in suite.ran()["test_it"].env.items() if not k.startswith(varying)}

    suite.write(
        """
        import vram
        def test_it():
            with vram.holding(300 if vram.happened("shrunk") else 15000): pass
        """
    )
    suite.run()
    before = environment()
    gpus.tell("shrunk")
    suite.run()
    assert (shares(suite, gpus), environment()) == ({"test_it": 16384}, before)
    suite.run()
    assert shares(suite, gpus) == {"test_it": 2048}


def test_what_a_case_leaves_cached_is_not_charged_to_later_ones(suite, gpus):
    suite.write(
        """
        import vram
        def test_quick_and_greedy(): vram.allocate(6000)
        def test_idle(): vram.seen()
        def test_small():
            with vram.holding(1000): pass
        def test_large():
            with vram.holding(3000): pass
        """
    )
    lines = said(suite.run("-n1"))
    assert [line.partition(",")[0] for line in lines] == [
        "test_it.py::test_quick_and_greedy used 5.9 GiB",
        "test_it.py::test_large used 2.9 GiB",
    ]
    suite.run("-n1")
    expected = {"test_quick_and_greedy": 8192, "test_large": 4096}
    assert shares(suite, gpus) == expected | {"test_idle": 2048, "test_small": 2048}


def test_a_case_that_empties_the_cache_is_charged_with_all_that_it_takes(suite):
    suite.write(
        """
        import vram
        def test_first(): vram.allocate(1900)
        def test_second(): vram.allocate(-1900); vram.seen(); vram.allocate(3072)
        """
    )
    [line] = said(suite.run("-n1"))
    assert line.startswith("test_it.py::test_second used 3.0 GiB")


def test_equal_cases_that_hide_in_a_cache_do_not_overflow_again(suite, gpus):
    suite.write(
        """
        import vram
        cached = []
        @pytest.mark.parametrize("n", range(8))
        def test_large(n):
            cached or cached.append(vram.allocate(6000))
            if vram.happened("collide"): until(lambda: vram.happened("tried"))
        @pytest.fixture(autouse=True)
        def tried():
            yield
            cached or vram.tell("tried")
        """
    )
    gpus.collide()
    assert "passed on retry" in suite.run("-n3", "--retry-oom")
    gpus.collide(False)
    for _ in range(2):
        suite.run("-n3")
        assert set(shares(suite, gpus).values()) == {8192}


def test_a_small_case_that_was_guessed_to_be_large_is_cleared_by_the_next_run(suite, gpus):
    suite.write(
        """
        import vram
        vram.allocate(100)
        def test_hoards(): vram.allocate(9000)
        def test_small(): pass
        def test_victim(): vram.happened("mended") or vram.allocate(9000)
        """
    )
    suite.run("-n1", status=1)
    gpus.tell("mended")
    for expected in (12288, 2048):
        suite.run("-n1")
        assert shares(suite, gpus)["test_small"] == expected


def test_a_skip_does_not_lower_an_estimate(suite, gpus):
    suite.write(
        """
        import vram
        vram.allocate(100)
        @pytest.mark.skipif("SKIP" in os.environ, reason="slow")
        def test_it(): vram.allocate(6000)
        """
    )
    for variables in ({}, {"SKIP": "1"}, {}):
        suite.run("-n1", **variables)
    assert shares(suite, gpus) == {"test_it": 8192}


def test_after_many_quick_cases_a_large_one_is_still_caught(suite):
    suite.write(
        """
        import vram
        pytestmark = needs(memory="1GiB")
        @pytest.mark.parametrize("n", range(300))
        def test_quick(n): pass
        def test_large(): vram.allocate(3000); vram.seen()
        """
    )
    suite.run("-n1", "--strict-memory", status=1)
    assert suite.outcomes()["test_large"] == "failure"


def test_a_suites_mocks_are_never_called_and_cost_no_figure(suite):
    suite.write(
        """
        import accelshard, builtins, ctypes, select, vram
        from contextlib import ExitStack
        from unittest import mock
        ours = []
        def spy(function):
            def call(*arguments, **options):
                if sys._getframe(1).f_code.co_filename.startswith(accelshard.__path__[0] + "/"):
                    ours.append(function)
                    raise OSError("mocked")
                return function(*arguments, **options)
            return call
        @pytest.fixture(scope="module", autouse=True)
        def spies():
            named = [(m, n) for m in (os, time, select) for n, f in vars(m).items()
                     if type(f) is type(len)]
            with ExitStack() as stack:
                for module, name in [*named, (builtins, "open"), (ctypes, "CDLL")]:
                    stack.enter_context(mock.patch.object(module, name, spy(getattr(module, name))))
                yield
        @pytest.fixture(scope="class")
        def model(): vram.allocate(1000)
        def test_fails(): assert False
        def test_large(model): vram.allocate(3096)
        def test_last(): assert not ours
        """
    )
    output = suite.run("-n1", status=1)
    assert ("1 failed, 2 passed" in output, "test_large used 4.0 GiB" in output) == (True, True)


@pytest.mark.oldest
def test_a_case_that_runs_in_a_fork_is_measured(suite, gpus):
    suite.conftest(f"sys.path.append({str(gpus.folder)!r})\n{FORKS_EACH_CASE}")
    suite.write(
        """
        import vram
        pytestmark = needs(memory="2GiB")
        def test_over(): vram.allocate(3072)
        def test_within(): vram.allocate(1000)
        def test_over_too(): vram.allocate(4096)
        """
    )
    assert [
        line.partition(",")[0] for line in said(suite.run("-n1", "--strict-memory", status=1))
    ] == [
        "test_it.py::test_over used 3.0 GiB",
        "test_it.py::test_over_too used 4.0 GiB",
    ]
    assert suite.outcomes()["test_within"] == "passed"


def test_a_case_that_may_have_used_the_cache_keeps_its_estimate(suite, gpus):
    suite.write(
        """
        import vram
        cached = []
        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            cached or cached.append(vram.allocate(6000))
        """
    )
    for arguments in (["-k", "0"], ["-k", "1"], [], []):
        suite.run("-n1", *arguments)
    assert shares(suite, gpus) == {"test_it[0]": 8192, "test_it[1]": 8192}


def test_a_shared_fixture_and_an_import_count_for_each_case_that_uses_them(suite):
    suite.write(
        """
        import vram
        vram.allocate(1024)
        @pytest.fixture(scope="module")
        def model(): vram.allocate(4096)
        def test_first(model): pass
        def test_second(model): pass
        def test_without(): pass
        """
    )
    assert [line.partition(",")[0] for line in said(suite.run("-n1"))] == [
        "test_it.py::test_first used 5.0 GiB",
        "test_it.py::test_second used 5.0 GiB",
    ]


def test_a_finished_fixture_does_not_count_for_a_parameter_of_its_name(suite):
    heading = "import vram\npytestmark = needs(memory='4GiB')\n"
    built = "@pytest.fixture(scope='module')\ndef model(): vram.allocate(3000)\n"
    suite.write(heading + built + "def test_first(model): pass", "test_a.py")
    named = "@pytest.mark.parametrize('model', ['small'])\n"
    suite.write(heading + named + "def test_second(model): vram.allocate(3000)", "test_b.py")
    assert "2 passed" in suite.run("-n1", "--strict-memory")


def test_a_worker_that_hoards_is_named_and_replaced_once_it_causes_a_failure(suite, gpus):
    suite.write(
        """
        import vram
        def test_hoards(): vram.allocate(12000)
        def test_victim(): vram.allocate(6000)
        @pytest.mark.parametrize("n", range(40))
        def test_later(n): pass
        """
    )
    blame = said(suite.run("-n1", status=1))[-1]
    assert blame.endswith("its own worker kept 11.7 GiB from earlier cases")
    assert suite.ran()["test_later[0]"].worker != "gw0"


def test_tied_cases_stay_together_and_a_stated_size_is_kept(suite, gpus):
    suite.write(
        """
        import vram
        @pytest.mark.xdist_group("g")
        def test_large():
            with vram.holding(6000): pass
        @pytest.mark.xdist_group("g")
        def test_tied(): pass
        @needs(memory="1GiB")
        def test_stated():
            with vram.holding(3000): pass
        """
    )
    suite.run()
    suite.run()
    assert shares(suite, gpus) == {"test_large": 8192, "test_tied": 8192, "test_stated": 1024}


def test_estimates_do_not_move_cases_between_shards(suite):
    suite.write(
        """
        import vram
        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            with vram.holding(1000 * n + 1): pass
        """
    )
    suite.run("-n1", "--shard=0/2")
    before = set(suite.ran())
    suite.run("-n1", "--shard=0/2")
    assert set(suite.ran()) == before


def test_strict_memory_fails_the_case_that_is_over_what_it_states(suite):
    suite.write(
        """
        import vram
        @needs(memory="2GiB")
        def test_over(): vram.allocate(3000)
        @needs(memory="2GiB")
        def test_after_it():
            assert os.environ["PYTORCH_ALLOC_CONF"] == "per_process_memory_fraction:0.125"
        @needs(memory="2GiB")
        @pytest.mark.xfail
        def test_expected_to_fail(): vram.allocate(3000); assert False
        def test_unstated(): vram.allocate(3000)
        """
    )
    output = suite.run("-n1", "--strict-memory", status=1)
    assert suite.outcomes() == {
        "test_over": "failure",
        "test_after_it": "passed",
        "test_expected_to_fail": "failure",
        "test_unstated": "passed",
    }
    assert "the case used 2.9 GiB, over the 2.0 GiB that it states" in output
    assert "--strict-memory has no peak for 1 case" in output  # it may have used the cache


@pytest.mark.parametrize("mishap", ["hang", "crash"])
def test_a_sampler_that_hangs_or_dies_costs_only_figures(suite, gpus, mishap):
    gpus.install(fragile=1)
    suite.write(
        f"""
        import vram
        def test_first(): vram.seen(); vram.tell({mishap!r})
        @needs(memory="1GiB")
        @pytest.mark.parametrize("n", range(3))
        def test_it(n):
            vram.until(lambda: vram.happened({mishap!r})); vram.allocate(2000); assert n
        """
    )
    (gpus.folder / "0").touch()
    output = suite.run("-n2", "--strict-memory", status=1)
    assert "1 failed, 3 passed" in output
    assert said(output) == ["warning: --strict-memory has no peak for 3 cases"]


def test_a_worker_that_is_starting_is_not_charged_with_its_siblings_memory(suite, gpus):
    suite.write("import vram\ndef test_hog(): vram.hog(12288)", "test_hog.py")
    suite.write(
        """
        import vram
        def test_crash():
            until(lambda: vram.happened("full"))
            os._exit(1)
        def test_in_the_next_worker():
            with vram.holding(100): vram.tell("tried")
        """
    )
    gpus.collide()
    suite.run("-n2", "--accelshard-shard-by=file", status=1)
    assert gpus.peaks()["pytest gw2"] == 100


def test_what_the_main_process_holds_is_named(suite, gpus):
    path = f"sys.path.append({str(gpus.folder)!r})"
    suite.conftest(f"{path}\nimport vram\nWORKER or vram.allocate(12000)")
    suite.write("import vram\ndef test_victim(): vram.seen(); vram.allocate(6000)")
    blame, held = said(suite.run("-n1", status=1))
    assert blame.endswith("beside pytest's main process, which held 11.7 GiB")
    assert held.startswith("pytest's main process held 11.7 GiB, outside any lease")
