"""One bad case costs one case: spoilt contexts, ranks that stay, and lost devices."""

import os
import random
import re
from collections import Counter
from types import SimpleNamespace

import pytest

from accelshard.devices.simulation import simulate
from accelshard.devices.sticky_errors import sticky_error_in
from accelshard.pytest_plugin.suite.health import Health

from support.machine import is_running

OTHERS = "@pytest.mark.parametrize('n', range(20))\ndef test_other(n): {}\n"
CUDA = """
import ctypes
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
def launch(error=0): assert not cuda.launch_kernel(error)
"""
TORCH = """
import types
errors = []
def launch(error=0):
    errors.extend([error] * bool(error))
    assert not errors
cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=launch)
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
"""
WORDS = """
errors = []
def launch(error=0):
    errors.extend([error] * bool(error))
    if errors: raise RuntimeError("CUDA error: device-side " + "assert triggered")
"""


@pytest.mark.oldest
@pytest.mark.parametrize("framework", [CUDA, TORCH, WORDS], ids=["driver", "torch", "words"])
def test_a_spoilt_context_costs_one_case_and_an_ordinary_failure_no_worker(suite, framework):
    suite.machine.runtime("cuda", *[{}] * 4)
    suite.write(f"""{framework}
@pytest.fixture(scope="module", autouse=True)
def model(): yield; launch()
def test_wrong(): assert False
def test_guilty(): launch(710)
{OTHERS.format("launch()")}""")
    output = suite.run("-n", "1", status=1)
    assert "2 failed, 20 passed in" in output
    assert "gw0 is replaced: after test_it.py::test_guilty, it has a spoilt context" in output
    ran = suite.ran()
    assert ran["test_wrong"].pid == ran["test_guilty"].pid != ran["test_other[0]"].pid


def test_a_replaced_workers_teardown_still_fails_a_run_that_nothing_else_has(suite):
    suite.write(f"""{TORCH}
@pytest.fixture(scope="module")
def server(): yield; raise RuntimeError("a leak")
@pytest.mark.xfail
def test_known(server): launch(1)
def test_next(): pass
""")
    assert "1 passed, 1 xfailed, 1 error" in suite.run("-n", "1", status=1)


def test_the_checks_call_nothing_that_a_suite_has_mocked(suite):
    suite.write("""
        from unittest import mock
        @pytest.fixture(scope="module")
        def listdir():
            with mock.patch("os.listdir") as mocked: yield mocked
        def test_it(listdir): listdir.assert_not_called()
    """)
    suite.run()


def test_an_expected_failure_may_spoil_a_context_too(suite):
    suite.write(
        f"{TORCH}@pytest.mark.xfail\ndef test_known(): launch(1)\n{OTHERS.format('launch()')}"
    )
    assert "20 passed, 1 xfailed" in suite.run("-n", "1")


def test_a_reason_that_names_an_error_replaces_a_worker_only_if_its_context_is_spoilt(suite):
    suite.write(f"""{TORCH}
BUG = "illegal memory " + "access on H100"
@pytest.mark.skip(reason=BUG)
def test_marked(): pass
@pytest.mark.xfail(reason=BUG, run=False)
def test_not_run(): pass
def test_skips(): pytest.skip(BUG)
def test_gives_up(): pytest.xfail(BUG)
def test_guilty(): errors.append(1); pytest.skip(BUG)
def test_next(): launch()
""")
    output = suite.run("-n", "1", "--max-gpus=1")
    assert set(re.findall(r"is replaced: after test_it.py::(\w+)", output)) == {"test_guilty"}


@pytest.mark.parametrize(
    ("text", "is_sticky"),
    [
        ("torch.AcceleratorError: CUDA error: an illegal memory access was encountered", True),
        ("CUDARuntimeError: cudaErrorIllegalAddress", True),
        ("XlaRuntimeError: INTERNAL: Failed to launch: CUDA_ERROR_LAUNCH_FAILED", True),
        ("RuntimeError: Triton Error [CUDA]: misaligned address", True),
        ("CUDADriverError: CUDA_ERROR_ASSERT", True),
        ("hipErrorLaunchFailure", True),
        ("CUDA_ERROR_ECC_UNCORRECTABLE", True),
        ("CUDA error: out of memory", False),
        ("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: too many resources requested for launch", False),
        ("cudaErrorInvalidValue: invalid argument", False),
    ],
)
def test_errors_that_last_are_told_from_those_that_pass(text, is_sticky):
    assert bool(sticky_error_in(text)) == is_sticky


RANK = """
def start_rank(name):
    code = f"import bus, vram, time; vram.allocate(7000); vram.tell({name!r}); time.sleep(600)"
    leave_process(name, command=[sys.executable, "-c", code])
    until(lambda: __import__("vram").happened(name))
"""


def test_a_rank_that_a_failed_case_leaves_is_ended_and_a_wider_fixtures_is_not(driven):
    driven.write(f"""{RANK}
pytestmark = needs(exclusive=True)
@pytest.fixture(scope="module")
def engine(): start_rank("engine")
def test_wrong(engine):
    leave_process("logger", command=["sleep", "3"])
    assert False
def test_guilty(engine):
    start_rank("rank")
    assert False
def test_later(): assert not (is_running("rank") or is_running("engine"))
""")
    assert "2 failed, 1 passed" in driven.run("-n", "1", status=1)
    ran = driven.ran()
    assert ran["test_wrong"].pid == ran["test_guilty"].pid != ran["test_later"].pid


def test_ranks_that_the_workers_clean_up_would_wait_for_are_ended_at_once(suite):
    suite.write("""
        import multiprocessing, signal
        def rank():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with open("dev/nvidia0", "w"): time.sleep(600)
        @pytest.fixture(scope="module")
        def ranks():
            yield (started := [])
            for each in started: each.join()
        def test_guilty(ranks):
            os.mkdir("dev")
            ranks.append(multiprocessing.get_context("fork").Process(target=rank))
            ranks[0].start()
            until(lambda: os.path.exists("dev/nvidia0"))
            assert False
        def test_next(): pass
    """)
    assert "1 failed, 1 passed in" in suite.run("-n", "1", status=1)


def test_a_device_that_was_faulty_at_the_start_stays_out_of_the_run():
    """Nothing would watch for its second loss."""
    first, second = simulate("2xh100")
    run = SimpleNamespace(groups=SimpleNamespace(devices=[first.with_fault("GPU is lost"), second]))
    offered = Health(run, wake=None).without_lost([first, second])
    assert [device.usable for device in offered] == [False, True]


def test_a_lost_device_is_named_and_leaves_the_run(driven):
    driven.write(f"""import bus
def test_guilty(): bus.lose(); assert False
{OTHERS.format("assert not bus.is_lost()")}
def test_pair():
    if len(DEVICES) < 2: pytest.skip("two are needed")
    assert not bus.is_lost()
""")
    output = driven.run("-n", "1", status=1)
    assert "1 failed, 21 passed in" in output
    ran = driven.calls()
    assert Counter(call.name for call in ran if call.name != "test_pair").most_common(1)[0][1] == 1
    assert f"error: nvidia:{ran[0].devices[0]} (GPU-" in output
    assert f"of {os.uname().nodename} was lost during the run: GPU is lost" in output
    assert len(ran[-1].devices) == 2


def test_a_lost_device_fails_a_run_in_which_cases_only_skipped(driven):
    driven.write(f"""import bus
def test_first(): bus.lose()
{OTHERS.format("bus.is_lost() and pytest.skip('no GPU')")}""")
    output = driven.run("-n", "1", "--max-gpus=1", status=1)
    assert "21 passed, 1 error in" in output
    assert "was lost during the run" in driven.failures()["devices"]
    assert not any("devices" in f.read_text() for f in driven.machine.cwd.glob("**/lastfailed"))


def test_a_lost_device_fails_a_run_in_which_every_case_passed(driven):
    driven.write("import bus\ndef test_falls_back(): bus.lose()")
    assert "was lost during the run" in driven.run(status=1)


def test_a_device_that_is_lost_while_the_suite_is_collected_fails_the_run(driven):
    driven.write("import bus\nbus.is_lost() or bus.lose()\npytest.importorskip('cuda_kernels')")
    assert "was lost during the run" in driven.run(status=1)


@pytest.mark.parametrize("ending", ["pytest.xfail", "pytest.skip"])
def test_a_case_that_finds_its_device_lost_fails_none_that_is_tied_to_it(driven, ending):
    driven.write(f"""
        import bus
        pytestmark = pytest.mark.xdist_group("engine")
        def test_first(): assert not bus.is_lost()
        def test_second():
            if not os.path.exists("lost"): open("lost", "w"); bus.lose()
            if bus.is_lost(): {ending}("no GPU")
    """)
    assert "2 passed, 1 error in" in driven.run("--dist=loadgroup", status=1)


def test_cases_that_cannot_do_without_a_lost_device_are_errors(driven):
    driven.write("""
        import bus
        pytestmark = needs(gpus=3)
        def test_guilty(): bus.lose(); os.abort()
        def test_later(): pass
    """)
    assert "was lost during the run" in driven.run("-n", "1", status=1)
    assert (list(driven.ran()), len(driven.failures())) == (["test_guilty"], 2)


def test_a_failure_names_its_host_and_devices(suite):
    suite.write(
        "@needs(gpus=2)\ndef test_it(): assert False\n@needs(gpus=0)\ndef test_cpu(): 1 / 0"
    )
    output, host = suite.run(status=1, CUDA_VISIBLE_DEVICES="2,3"), os.uname().nodename
    first, second = (device["id"] for device in suite.machine.devices()[2:])
    assert f"nvidia:2 ({first}), nvidia:3 ({second}) of {host}" in suite.failures()["test_it"]
    assert f"failed on nvidia:2, nvidia:3 of {host}: test_it.py::test_it\n" in output
    assert f"failed on the CPU of {host}: test_it.py::test_cpu\n" in output


INJECTED = """
import bus
spoilt = []

@pytest.mark.parametrize("n", range(1000))
def test_it(n):
    fault = FAULTS.get(n)
    if fault in ("crash", "hang", "rank"): leave_process(f"left-{n}", uses_device=True)
    if fault == "crash": os.kill(os.getpid(), 11)
    if fault == "hang": hang()
    if fault == "spoil": spoilt.append(n)
    if fault == "lose": bus.lose()
    if spoilt: raise RuntimeError("CUDA error: an illegal memory " + "access was encountered")
    assert not bus.is_lost() and fault != "rank"
"""


@pytest.mark.parametrize("seed", os.environ.get("INJECTION_SEEDS", "1").split())
def test_faults_among_a_thousand_cases_fail_exactly_the_guilty(driven, machine, seed):
    kinds = [*["crash", "spoil", "rank"] * 3, "hang", "hang", "lose"]
    faults = dict(zip(random.Random(seed).sample(range(1000), len(kinds)), kinds, strict=True))
    marker = "pytest.param(n, marks=pytest.mark.timeout(1)) if FAULTS.get(n) == 'hang' else n"
    driven.load("pytest_timeout")
    cases = INJECTED.replace("range(1000)", f"[{marker} for n in range(1000)]")
    driven.write(f"FAULTS = {faults}\n{cases}")
    output = driven.run("-n", "3", "--exclusive", "--timeout-method=thread", status=1)
    assert "12 failed, 988 passed in" in output
    assert driven.failures().keys() == {f"test_it[{n}]" for n in faults}
    ran = driven.ran()
    assert (len(ran), machine.status()["leases"]) == (1000, [])
    left = [driven.pid(path.name) for path in machine.cwd.glob("left-*")]
    assert len(left) == 8
    assert not any(map(is_running, {*left, *(call.pid for call in ran.values())}))
