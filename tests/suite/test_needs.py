"""Where a case's need comes from, and what becomes of one that this host cannot serve."""

import pytest

from support.machine import assert_refused
from support.recorded_suite import FAILS_ON_SKIPS
from support.stand_ins import LOST, UNKNOWN

MIXED = """
def test_plain(): pass
@needs(gpus=2)
def test_pair(accelerators): assert len(accelerators) == 2
@needs(gpus="all")
def test_all(): pass
@needs(gpus=0)
def test_host(): pass
@needs(memory="40GiB")
def test_large(): pass
@needs(exclusive=True)
def test_alone(): pass
@pytest.mark.multiaccelerator
def test_jax(): pass
"""


@pytest.mark.oldest
def test_each_case_runs_on_what_its_marker_asks_for(suite, machine):
    suite.write(MIXED)
    output = suite.run()
    assert "7 passed" in output
    assert suite.counts() == {
        "test_plain": 1,
        "test_pair": 2,
        "test_all": 4,
        "test_host": 0,
        "test_large": 1,
        "test_alone": 1,
        "test_jax": 4,
    }
    ran = suite.ran()
    assert ran["test_large"].env["CUPY_GPU_MEMORY_LIMIT"] == str(40 << 30)
    assert ran["test_plain"].env["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    for whole in ("test_alone", "test_jax"):
        assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in ran[whole].env
    assert "ACCELSHARD_SLOT" not in ran["test_host"].env
    assert f"pytest {ran['test_host'].worker}" not in {run["label"] for run in machine.runs()}
    assert "1 case on all of 4 devices" in output
    assert machine.status()["leases"] == []


def test_cases_on_tpus_get_aligned_blocks(suite, machine):
    machine.simulate("8xv6e").hold(TPU_VISIBLE_CHIPS="0")
    suite.write("""
        def test_one(): pass
        @needs(gpus=2)
        def test_two(): pass
        @needs(gpus=3)
        def test_three(): pass
        @needs(gpus=4)
        def test_four(): pass
    """)
    assert "cannot have 3 TPU chips" in suite.run()
    chips = {name: call.env["TPU_VISIBLE_CHIPS"] for name, call in suite.ran().items()}
    assert chips.keys() == {"test_one", "test_two", "test_four"}
    assert chips["test_two"] in ("2,3", "4,5", "6,7")
    assert chips["test_four"] == "4,5,6,7"


def test_the_nearest_marker_wins_for_each_setting(suite):
    suite.write("""
        pytestmark = needs(gpus=3, memory="1GiB")
        def test_module(): pass
        @needs(gpus=2)
        @pytest.mark.parametrize("n", [2, pytest.param(4, marks=needs(gpus=4))])
        def test_own(n): assert len(DEVICES) == n
    """)
    suite.run()
    assert suite.counts() == {"test_module": 3, "test_own[2]": 2, "test_own[4]": 4}
    assert {call.env["CUPY_GPU_MEMORY_LIMIT"] for call in suite.calls()} == {str(1 << 30)}


def test_the_runs_need_is_for_cases_that_state_none(suite):
    suite.write("def test_plain(): pass\n@needs(gpus=1)\ndef test_one(): pass")
    suite.run("--gpus", "2")
    assert suite.counts() == {"test_plain": 2, "test_one": 1}
    suite.run(ACCELSHARD_GPUS="0")
    assert suite.counts() == {"test_plain": 0, "test_one": 1}


@pytest.mark.oldest
def test_a_suite_is_given_needs_without_being_edited(suite, machine):
    suite.write("""
        def test_plain(): pass
        @pytest.mark.gpu_2
        def test_marked(): pass
        class TestRing:
            def test_reduce(self): pass
        @pytest.mark.parametrize("n", [1, 2])
        def test_id(n): pass
        @pytest.mark.gpu_2
        @needs(gpus=1)
        def test_knows_best(): pass
    """)
    machine.write(
        "accelshard.toml",
        """
        [[need]]
        markers = ["gpu_2"]
        gpus = 2
        [[need]]
        cases = ["TestRing.*"]
        gpus = 3
        [[need]]
        cases = ["test_it.py::test_id[2]"]
        gpus = 4
        [[need]]
        markers = ["gpu_8"]
        gpus = 8
        """,
    )
    output = suite.run()
    assert suite.counts() == {
        "test_plain": 1,
        "test_marked": 2,
        "test_reduce": 3,
        "test_id[1]": 1,
        "test_id[2]": 4,
        "test_knows_best": 1,
    }
    assert output.count("matches no case") == 1
    assert "the [[need]] for gpu_8 matches no case" in output
    assert "matches no case" not in suite.run("test_it.py::test_plain")


def test_the_configuration_is_found_from_pytests_root(suite, machine):
    settings = "[tool.pytest.ini_options]\n[[tool.accelshard.need]]\ncases = 'test_pair'\ngpus = 2"
    machine.write("other/pyproject.toml", settings)
    suite.write("def test_pair(): assert len(DEVICES) == 2", "other/tests/test_it.py")
    assert "1 passed" in suite.run("other/tests")


UNSERVABLE = """
def test_plain(): pass
@needs(gpus=8)
def test_wide(): assert False
@needs(memory="200GiB")
def test_large(): assert False
@needs(vendor="amd")
def test_rocm(): assert False
"""


@pytest.mark.oldest
def test_a_case_that_the_host_cannot_serve_is_skipped_and_counted_last(suite):
    suite.write(UNSERVABLE)
    output = suite.run()
    assert "1 passed, 3 skipped" in output
    for reason in ("needs 8 devices, but this host has 4", "less than 204800 MiB", "made by amd"):
        assert reason in output
    assert "4 cases: 3 skipped for lack of hardware" in output.splitlines()[-1]
    assert list(suite.outcomes().values()).count("skipped") == 3


def test_the_suites_hooks_see_such_a_skip(suite):
    suite.write(UNSERVABLE)
    suite.conftest(FAILS_ON_SKIPS)
    assert "1 passed, 3 errors" in suite.run(status=1)


def test_require_all_fails_on_it_and_runs_the_rest(suite):
    suite.write(UNSERVABLE)
    assert "1 passed, 3 errors" in suite.run("--require-all", status=1)
    suite.run(status=1, ACCELSHARD_REQUIRE_ALL="1")
    suite.run("--require-all", "-k", "plain")


def test_jaxs_marker_needs_two_devices(suite, machine):
    machine.simulate("1xh100")
    suite.write(MIXED)
    suite.run("-k", "jax or all")
    assert suite.outcomes() == {"test_jax": "skipped", "test_all": "passed"}


def test_with_no_accelerator_only_cases_that_ask_for_none_run(suite, machine):
    del machine.env["ACCELSHARD_SIMULATE"]
    suite.write(MIXED)
    output = suite.run()
    assert suite.counts() == {"test_plain": 0, "test_host": 0}
    assert "running on the CPU" in output
    assert "7 cases: 5 skipped for lack of hardware" in output


def test_a_faulty_device_fails_the_cases_that_it_would_have_served(suite, machine):
    del machine.env["ACCELSHARD_SIMULATE"]
    machine.nvidia({}, {"no_handle": LOST})
    suite.write(MIXED + "@needs(gpus=3)\ndef test_three(): pass")
    output = suite.run("-k", "plain or pair or jax or three or test_all", status=1)
    assert suite.outcomes() == {
        "test_plain": "passed",
        "test_pair": "error",
        "test_all": "error",
        "test_jax": "error",
        "test_three": "skipped",
    }
    assert "faulty" in output


def test_a_failed_memory_query_fails_the_cases_that_state_bytes(suite, machine):
    del machine.env["ACCELSHARD_SIMULATE"]
    machine.nvidia({"no_memory": UNKNOWN})
    suite.write("def test_plain(): pass\n@needs(memory='1GiB')\ndef test_sized(): pass")
    assert "its memory is unknown" in suite.run(status=1)
    assert suite.outcomes() == {"test_plain": "passed", "test_sized": "error"}


@pytest.mark.parametrize("arguments", ["gpu=2", "2", "gpus='many'", "memory='lots'"])
def test_a_mistyped_marker_is_an_error_of_its_case(suite, arguments):
    suite.write(f"def test_plain(): pass\n@needs({arguments})\ndef test_typo(): pass")
    assert "accelerator marker" in suite.run(status=1)
    assert suite.outcomes() == {"test_plain": "passed", "test_typo": "error"}


def test_an_excluded_case_is_no_lack_of_hardware(suite, machine):
    suite.write(UNSERVABLE + "def test_hangs(): assert False")
    machine.write(
        "accelshard.toml",
        "[[exclude]]\ncases = ['test_wide', 'test_large', 'test_rocm', 'test_hangs']\nreason='why'",
    )
    output = suite.run("--require-all")
    assert "1 passed, 4 skipped" in output
    assert "excluded: why" in output


def test_an_exclusion_for_one_kind_of_device_holds_in_the_worker(suite, machine):
    machine.simulate("1xh100,1xl4", slots=1)
    suite.write("""
        @pytest.fixture(autouse=True)
        def _not_on_the_l4(): assert DEVICES == ["0"]
        @pytest.mark.parametrize("n", range(2))
        def test_tuned(n): open("begun", "w").close(); until(lambda: os.path.exists("skipped"))
    """)
    suite.conftest("""
        def pytest_runtest_logreport(report):
            if report.skipped and WORKER:  # it waits, or it might steal the other case too
                until(lambda: os.path.exists("begun"))
                open("skipped", "w").close()
    """)
    machine.write(
        "accelshard.toml", "[[exclude]]\ncases='test_tuned'\nwhen={arch='sm89'}\nreason='why'"
    )
    assert "1 passed, 1 skipped" in suite.run("-n", "2")


def test_a_run_that_cannot_be_served_at_all_has_our_exit_status(suite, machine):
    suite.write(MIXED)
    assert_refused(machine.run("pytest", "--gpus", "5"), "needs 5 devices")
    assert_refused(machine.run("pytest", "--min-devices", "5"), "--min-devices")
