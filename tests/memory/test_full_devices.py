"""Under `accelshard pytest`: a worker's own leftovers, and what the sampler saw of a device."""

import pytest

from support import sysfs
from support.machine import read_line

ENGINES = """
    import vram
    @pytest.fixture
    def engine(): vram.allocate(10000)  # only the end of the process frees it
    @needs(exclusive=True)
    @pytest.mark.parametrize("n", range(6))
    def test_it(engine, n): pass
"""
OBSCURE_ONCE = """
    def test_it():
        if not os.path.exists("tried"):
            open("tried", "w").close()
            raise RuntimeError("cuSolver internal error")
"""


@pytest.mark.oldest
def test_a_case_that_its_workers_leftovers_failed_gets_a_worker_of_its_own(suite):
    suite.write(ENGINES)
    output = suite.run("-n1", "--retry-oom")
    assert "3 passed, 3 passed on retry in" in output
    assert output.count("its own worker kept 9.8 GiB from earlier cases") == 3


def test_without_the_option_the_worker_is_replaced_all_the_same(suite):
    suite.write(ENGINES)
    assert "is replaced: after test_it.py::test_it[1], it is short" in suite.run("-n1", status=1)
    assert list(suite.outcomes().values()) == ["passed", "error"] * 3


def test_an_engine_that_a_finished_fixture_leaves_is_a_leftover_too(suite):
    suite.write(
        """
        import vram
        pytestmark = needs(exclusive=True)
        @pytest.fixture(scope="module", params=range(4))
        def engine(): vram.allocate(10000)
        @pytest.mark.parametrize("n", range(2))
        def test_it(engine, n): pass
        """
    )
    output = suite.run("-n1", "--retry-oom")
    assert "5 passed, 3 passed on retry in" in output


def test_an_assertion_on_a_child_that_ran_out_is_not_retried_but_fails_no_other_case(suite):
    suite.write(
        """
        import vram
        pytestmark = needs(exclusive=True)
        def test_leaks(): vram.allocate(10000)
        @pytest.mark.parametrize("n", range(3))
        def test_it(n):
            command = [sys.executable, "-c", "import vram; vram.allocate(10000)"]
            assert subprocess.call(command, cwd=vram.FOLDER) == 0
        """
    )
    assert "1 failed, 3 passed in" in suite.run("-n1", "--retry-oom", status=1)


def test_a_case_that_ran_out_gets_more_than_was_left_for_it(suite, gpus, machine):
    neighbour = machine.spawn(*gpus.program("allocate(9000, '0'); print(flush=True); input()"))
    read_line(neighbour.stdout)
    suite.write("import vram\nvram.seen()\ndef test_it(): vram.allocate(9000)")
    for _ in range(2):
        suite.run("-n1", status=1)
    assert gpus.leased()[f"pytest {suite.ran()['test_it'].worker}"] == 12288


def test_a_case_that_is_too_large_by_itself_is_not_retried(suite):
    suite.write(
        """
        import vram
        pytestmark = needs(exclusive=True)
        def test_tidy():
            with vram.holding(5000): pass
        def test_huge(): vram.allocate(9000); vram.allocate(9000)
        def test_next(): vram.allocate(9000)
        """
    )
    assert "1 failed, 2 passed in" in suite.run("-n1", "--retry-oom", status=1)
    assert len(suite.ran()) == 3


def test_a_fixture_that_fails_in_a_new_worker_does_not_cost_a_worker_a_case(suite):
    suite.write(
        """
        import vram
        @pytest.fixture(scope="module")
        def model():
            print(WORKER, file=open("builds", "a"))
            vram.allocate(9000); vram.allocate(9000)
        def test_first(): pass
        @pytest.mark.parametrize("n", range(5))
        def test_it(model, n): pass
        def test_last(): vram.allocate(9000)
        """
    )
    assert "2 passed, 5 errors" in suite.run("-n1", status=1)
    assert len((suite.machine.cwd / "builds").read_text().split()) == 2


@pytest.mark.parametrize(("held", "is_retried"), [(15500, True), (9000, False)])
def test_a_failure_in_unknown_words_counts_if_the_device_was_full(
    suite, gpus, machine, held, is_retried
):
    stays = gpus.program(f"allocate({held}, '0'); print(flush=True); input()")
    read_line(machine.spawn(*stays).stdout)
    suite.write("    import vram; vram.seen()" + OBSCURE_ONCE)
    output = suite.run("--retry-oom", status=int(not is_retried))
    assert ("to judge by a device that was 95% full" in output) == is_retried


def test_a_device_that_was_full_only_earlier_is_no_evidence(suite):
    suite.write(
        """
        import vram
        def test_it():
            with vram.holding(16000): pass
            vram.seen()
            raise RuntimeError("cuSolver internal error")
        """
    )
    assert "ran out of memory" not in suite.run("--retry-oom", status=1)


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_what_another_container_holds_is_seen_in_the_devices_total(suite, gpus, machine, vendor):
    gpus.install({"used": 16000})
    sysfs.kfd(machine.sysroot, {})
    sysfs.put(machine.sysroot / "sys/class/drm/renderD128/device/mem_info_vram_used", 63 << 30)
    awaits_sampler = (
        "    import glob\n    until(lambda: any(map(os.path.getsize, glob.glob('*/memory/trace'))))"
    )
    suite.write(awaits_sampler + OBSCURE_ONCE)
    output = suite.run("--retry-oom", ACCELSHARD_VENDOR=vendor, TMPDIR=str(machine.cwd))
    assert ("98% full" in output, "1 passed on retry" in output) == (True, True)
