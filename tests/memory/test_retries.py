"""`accelshard pytest --retry-oom`: what is retried, and that no failure is lost on the way."""

import time

import pytest

ONCE = """
    def out_of_memory_once(name="once"):
        if not os.path.exists(name):
            open(name, "w").close()
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
"""


@pytest.fixture
def suite(suite, machine):
    machine.simulate("1xh100", slots=4)
    return suite


def attempts(suite):
    return sorted(call.name for call in suite.calls())


def test_only_what_ran_out_of_memory_while_sharing_is_retried_and_once(suite):
    suite.write(
        """
        def out_of_memory(): raise RuntimeError("HIP out of memory. Tried to allocate 1 GiB")
        def test_again(): out_of_memory()
        def test_in_a_child():
            subprocess.run("echo CUDA_ERROR_OUT_OF_MEMORY; false", shell=True, check=True)
        def test_other(): assert False
        def test_mentions_it():
            "Nothing says CUDA out of memory here."
            assert False
        @needs(exclusive=True)
        def test_alone(): out_of_memory()
        @needs(gpus=0)
        def test_cpu(): out_of_memory()
        @pytest.fixture
        def bad_end(): yield; out_of_memory()
        def test_failed_before(bad_end): assert False
        """
    )
    output = suite.run("--retry-oom", status=1)
    twice = ["test_again", "test_in_a_child"]
    assert attempts(suite) == sorted([*set(attempts(suite)), *twice])
    assert "7 failed, 1 error in" in output
    assert "test_again failed on its retry too" in output


def test_neither_an_assertion_nor_the_hosts_memory_is_forgiven_for_a_handled_message(suite):
    suite.write(
        """
        import unittest
        if sys.version_info < (3, 11): from exceptiongroup import ExceptionGroup
        class Mismatch(AssertionError): pass
        @pytest.fixture(autouse=True)
        def autotuner(): print("skipping a candidate: CUDA out of memory")
        def test_asserts(): assert 1 == 2
        def test_own_kind(): raise Mismatch("wrong result")
        def test_fails(): pytest.fail("wrong result")
        def test_nothing_raised():
            with pytest.raises(ValueError): pass
        def test_in_the_handler():
            try: raise RuntimeError("CUDA out of memory")
            except RuntimeError: assert 1 == 2
        def test_compares_output(capsys):
            print("CUDA out of memory")
            assert capsys.readouterr().out == "done"
        def test_in_a_child(): subprocess.run([sys.executable, "-c", "assert 0"], check=True)
        def test_subtest(subtests):
            with subtests.test(): raise Mismatch("wrong result")
        class TestOld(unittest.TestCase):
            def test_equal(self): self.assertEqual(1, 2)
            def test_lines(self):
                self.assertEqual("CUDA out of memory\\n41\\n", "CUDA out of memory\\n42\\n")
        def test_wrapped():
            try: assert 1 == 2
            except AssertionError as error: raise RuntimeError("a step failed") from error
        def test_group(): raise ExceptionGroup("tasks", [Mismatch("wrong result")])
        def test_quotes_a_childs_assertion():
            code = "print('CUDA out of memory', file=__import__('sys').stderr); assert 0"
            child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
            assert child.returncode == 0, child.stderr
        def test_host(): bytearray(1 << 60)
        def test_xla_on_cpu():
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 4096 bytes.")
        """
    )
    output = suite.run("--retry-oom", "-n1", "--tb=native", status=1)
    assert (len(suite.ran()), "= device memory =" in output) == (15, False)


def test_a_childs_message_counts_where_the_exception_has_it(suite):
    suite.write(
        """
        def run(name, **options):
            script = f"mkdir {name} || exit 0; echo Traceback; echo CUDA out of $0; exit 1"
            return subprocess.run(["sh", "-c", script, "memory"], capture_output=True, **options)
        def test_asserted():
            child = run("asserted", text=True)
            assert child.returncode == 0, child.stdout
        def test_checked(): run("checked", check=True)
        """
    )
    assert suite.run("--retry-oom").count("first failed with: CUDA out of memory\n") == 2


def test_a_retry_that_crashes_is_charged_its_own_time(suite, machine):
    suite.write(ONCE + "    def test_it(): out_of_memory_once(); os.abort()")
    began = time.monotonic()
    suite.run("--retry-oom", status=1)
    cases = [case for run in machine.runs() for case in run["cases"]]
    assert 0 < max(case["seconds"] for case in cases) < time.monotonic() - began


def test_a_subtest_that_ran_out_of_memory_is_retried(suite):
    suite.write(
        ONCE + "    def test_it(subtests):\n        with subtests.test(): out_of_memory_once()"
    )
    assert "1 passed on retry" in suite.run("--retry-oom")


def test_without_the_option_nothing_is_retried(suite):
    suite.write(ONCE + "    def test_it(): out_of_memory_once()")
    assert "test_it ran out of memory on nvidia:0" in suite.run(status=1)


def test_a_retry_has_the_same_caps_and_with_no_peak_teaches_to_run_alone(suite):
    suite.write(ONCE + "    def test_it(): out_of_memory_once()\n    def test_other(): pass")
    assert "PASSED ON RETRY test_it.py::test_it" in suite.run("--retry-oom", "-x", "-v")
    retry = suite.calls()[-1]
    assert (retry.name, retry.env["XLA_PYTHON_CLIENT_PREALLOCATE"]) == ("test_it", "false")
    assert "1 case on all of 1 device" in suite.run()


@pytest.mark.parametrize(
    "end", ["pytest.skip()", "pytest.xfail()", "os._exit(0)", "assert False", "pytest.exit('x', 0)"]
)
def test_a_retry_that_does_not_pass_fails_the_run(suite, machine, end):
    suite.write(ONCE + f"    def test_it(): out_of_memory_once(); {end}")
    assert machine.run("pytest", "--retry-oom", "--junitxml=r.xml").returncode in (1, 2)
    assert suite.outcomes()["test_it"] in ("failure", "error")


def test_a_run_that_stops_first_still_reports_the_failure(suite):
    suite.write(
        ONCE + "    def test_it(): out_of_memory_once()\n    def test_other(): assert False"
    )
    suite.run("--retry-oom", "-x", "-n1", status=1)
    assert suite.outcomes() == {"test_it": "failure", "test_other": "failure"}


def test_a_retry_that_gets_no_device_fails_the_run(suite, machine):
    suite.write(ONCE + "    def test_it(): out_of_memory_once()")
    machine.hold()
    assert "CUDA out of memory" in suite.run("--retry-oom", "--wait=0", status=1)
    assert suite.outcomes() == {"test_it": "failure"}


@pytest.mark.parametrize(("outer", "status"), [("--exclusive", 0), ("--memory=50%", 1)])
def test_inside_a_lease_a_retry_takes_whole_devices_or_none(suite, machine, outer, status):
    suite.write(ONCE + "    def test_it(): out_of_memory_once()")
    output = suite.run("--retry-oom", status=status, **machine.hold(outer).variables())
    assert ("the lease around the run is shared" in output) == bool(status)


def test_a_case_that_others_wait_for_is_not_retried(suite):
    suite.load("pytest_dependency")
    suite.write(
        ONCE
        + """
    @pytest.mark.dependency()
    def test_first(): out_of_memory_once()
    @pytest.mark.dependency(depends=["test_first"])
    def test_second(): assert False
    """
    )
    assert "was not retried, since other cases are tied" in suite.run("--retry-oom", status=1)


def test_a_case_is_retried_apart_from_its_xdist_group(suite):
    suite.write(
        ONCE
        + """
    pytestmark = pytest.mark.xdist_group("server")
    def test_first(): out_of_memory_once()
    def test_second(): pass
    """
    )
    assert "1 passed, 1 passed on retry" in suite.run("--retry-oom")


def test_the_cases_of_a_fixture_that_failed_are_all_retried(suite):
    suite.write(
        """
    @pytest.fixture(scope="module")
    def model():
        engine = "mkdir once || exit 0; echo CUDA out of $WHAT; exit 1"
        subprocess.run(engine, shell=True, check=True, env=os.environ | {"WHAT": "memory"})
    @pytest.mark.parametrize("n", range(5))
    def test_it(model, n): pass
    """
    )
    assert "5 passed on retry in" in suite.run("--retry-oom", "-n1", "--dist=loadfile")
    assert {call.worker for call in suite.calls()} == {"gw1"}


def test_reports_that_were_held_back_survive_a_crash(suite):
    suite.write(
        """
        @pytest.fixture
        def fatal(): yield; os._exit(0)
        def test_it(fatal): assert "first cause" == ""
        """
    )
    output = suite.run("--retry-oom", status=1)
    assert ("first cause" in output, "crashed while running" in output) == (True, True)
