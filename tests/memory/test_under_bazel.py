"""Memory under `accelshard bazel test`, in the real sandbox."""

import shlex

import pytest

from support.machine import read_line

AGAIN = "--nocache_test_results"
OOM = "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB'"


@pytest.fixture
def tests(workspace, gpus, machine):
    machine.write("accelshard.toml", "jobs = 4")

    def write(**programs):
        lines = [f'test("{name}", src = "{name}.sh")' for name in programs]
        workspace.build_file("\n".join(lines))
        for name, code in programs.items():
            script = f"#!/bin/sh\nenv | sort\nexec {shlex.join(gpus.program(code))}\n"
            machine.write(f"{name}.sh", script, 0o755)

    return write


def said(outcome):
    lines = outcome.output.splitlines()
    return [
        line.removeprefix("accelshard: ") for line in lines if line.startswith("accelshard: //")
    ]


@pytest.mark.every_bazel
def test_a_suite_that_overflows_fails_then_passes_on_retry_then_passes(tests, workspace, gpus):
    tests(hog="hog(12288)", victim="victim(6144)", small="allocate(500); seen()")
    gpus.collide()
    first = workspace.drive(AGAIN, "//...", ACCELSHARD_ESTIMATES="elsewhere.json")
    assert (first.status, first.named("FAILED")) == (3, {"victim"})
    hog, blame = said(first)
    assert hog == '//:hog used 12.0 GiB, over its share of 2.0 GiB; write memory = "14GiB"'
    assert blame.startswith(
        "//:victim ran out of memory on nvidia:0, beside //:hog, which held 12.0 GiB on a share of"
    )
    assert gpus.peaks() == {"//:hog": 12288, "//:victim": None, "//:small": 500}

    gpus.collide()
    second = workspace.drives(AGAIN, "--retry-oom", "//...")
    assert "//:victim passed only on a retry, alone on its devices" in said(second)
    assert '//:victim used 6.0 GiB, over its share of 2.0 GiB; write memory = "7GiB"' in said(
        second
    )
    first_said = "RuntimeError: CUDA out of memory. Tried to allocate 6144 MiB"
    assert f"//:victim first failed with: {first_said}" in said(second)
    assert "accelshard: PASSED ON RETRY //:victim" in second.output
    assert second.output.endswith("3 tests: 2 passed, 1 passed on retry\n")
    assert gpus.leased() == {"//:hog": 2048, "//:victim": 16384, "//:small": 2048}

    gpus.collide(False)
    third = workspace.drives(AGAIN, "//...")
    assert (said(third), third.output.endswith("3 tests: 3 passed\n")) == ([], True)
    assert gpus.leased() == {"//:hog": 14131, "//:victim": 7066, "//:small": 2048}


def test_an_estimate_keeps_the_environment_and_the_cache_and_falls_again(tests, workspace, gpus):
    def environment():
        varying = ("ACCELSHARD_LEASE=", "accelshard: ")
        lines = workspace.log("t").splitlines()
        return [x for x in lines if not (x.startswith(varying) or "sandbox" in x)]

    tests(t="with holding(300 if happened('shrunk') else 15000): pass")
    workspace.drives(AGAIN, "//:t")
    before = environment()
    assert "XLA_PYTHON_CLIENT_PREALLOCATE=false" in before
    assert workspace.drives("--retry-oom", "//:t").named("(cached)") == {"t"}
    gpus.tell("shrunk")
    workspace.drives(AGAIN, "//:t")
    assert (gpus.leased(), environment()) == ({"//:t": 16384}, before)
    workspace.drives(AGAIN, "//:t")
    assert gpus.leased() == {"//:t": 2048}


@pytest.mark.every_bazel
def test_a_retry_starts_clean_and_its_pass_is_marked_even_from_the_cache(workspace, machine):
    once = machine.state.parent / "once"
    script = f"""
        test -z "$(ls -A $TEST_TMPDIR)" && test ! -e $XML_OUTPUT_FILE || exit 9
        test ! -e $TEST_PREMATURE_EXIT_FILE && test $XLA_PYTHON_CLIENT_PREALLOCATE = false || exit 9
        mkdir {once} || exit 0
        touch $TEST_TMPDIR/litter $XML_OUTPUT_FILE $TEST_PREMATURE_EXIT_FILE; {OOM}; exit 1"""
    workspace.build_file('test("t")', script)
    machine.simulate("1xh100")
    workspace.drives("--retry-oom", "//:t")
    cached = workspace.drives("//:t")
    assert cached.named("(cached)") == {"t"}
    assert cached.output.endswith("1 test: 1 passed on retry\n")
    # With no peak to learn, the lesson is to run alone.
    assert workspace.drives(AGAIN, "//:t").output.endswith("1 test: 1 passed\n")
    assert "leased all of" in workspace.log("t")


def test_only_what_ran_out_of_memory_while_sharing_is_retried_and_once(workspace, machine):
    workspace.build_file(
        """test("again"); test("other"); test("harmless"); test("slow", size = "small")
        gpu_test("alone", exclusive = True); gpu_test("cpu", gpus = 0)""",
        f"""echo attempt
        case $TEST_TARGET in
        //:other) echo 'Allocator (GPU_0_bfc) ran out of memory trying to allocate'; exit 1;;
        //:harmless) {OOM};;
        //:slow) {OOM}; sleep 100;;
        *) {OOM}; exit 1;;
        esac""",
    )
    machine.simulate("2xh100")
    outcome = workspace.drive("--retry-oom", "--test_timeout=1,99,99,99", "//...")
    assert (outcome.status, outcome.named("PASSED")) == (3, {"harmless"})
    names = ("again", "other", "harmless", "slow", "alone", "cpu")
    assert [workspace.log(name).count("attempt\n") for name in names] == [2, 1, 1, 1, 1, 1]
    assert "retry" not in outcome.output.splitlines()[-1]


def test_a_full_device_is_evidence_but_not_for_an_assertion_or_the_hosts_memory(
    tests, workspace, gpus, machine
):
    once = "seen()\nif not happened({0!r}): tell({0!r}); {1}"
    handled = "print('skipping a candidate: CUDA out of memory', flush=True); "
    failures = {
        "obscure": "raise RuntimeError('cuSolver internal error')",
        "asserts": handled + "assert 1 == 2",
        "host": handled + "bytearray(1 << 60)",
        "killed": handled + "os.kill(os.getpid(), 9)",
    }
    tests(**{name: once.format(name, failure) for name, failure in failures.items()})
    stays = gpus.program("allocate(15500, '0'); print(flush=True); input()")
    read_line(machine.spawn(*stays).stdout)
    outcome = workspace.drive(AGAIN, "--retry-oom", "//...")
    assert outcome.named("PASSED") == {"obscure"}
    blame, first, _ = said(outcome)
    assert blame.endswith("(to judge by a device that was 95% full)")
    assert first == "//:obscure first failed with: RuntimeError: cuSolver internal error"


def test_strict_memory_fails_what_passed_and_was_cached(tests, workspace, machine):
    tests(over="with holding(3000): pass", within="with holding(900): pass")
    machine.write("accelshard.toml", "[[need]]\ntargets = '//...'\nmemory = '1GiB'")
    workspace.drives("//...")
    outcome = workspace.drive("--strict-memory", "--retry-oom", "//...")
    assert (outcome.status, outcome.named("FAILED")) == (3, {"over"})
    [line] = said(outcome)
    assert line.startswith("//:over used 2.9 GiB, over the 1.0 GiB that it states")
    assert "PYTORCH_ALLOC_CONF=per_process_memory_fraction:0.0625" in workspace.log("within")
    by_variable = workspace.drive("//...", ACCELSHARD_STRICT_MEMORY="yes")
    assert (by_variable.status, by_variable.named("(cached)")) == (3, {"within"})


def test_under_a_generated_config_the_wrapper_measures_in_its_sandbox(tests, workspace, gpus):
    tests(over="with holding(3000): pass")
    workspace.generate(ACCELSHARD_STRICT_MEMORY="1", ACCELSHARD_MEMORY="1G")
    assert workspace.bazel("test", "--config=single_gpu", "//...").status == 3
    assert gpus.peaks() == {"//:over": 3000}


@pytest.mark.parametrize("mishap", ["hang", "crash"])
def test_a_sampler_that_hangs_or_dies_costs_only_figures(tests, workspace, gpus, mishap):
    gpus.install(fragile=1)
    gpus.tell(mishap)
    tests(good="allocate(5000)", bad="allocate(99999)")
    outcome = workspace.drive(AGAIN, "//...")
    assert (outcome.status, outcome.named("PASSED")) == (3, {"good"})
    assert gpus.peaks() == {"//:good": None, "//:bad": None}


def test_on_bazels_clock_memory_is_measured_but_no_share_is_raised(tests, workspace, gpus):
    tests(hog="allocate(12288); seen()")
    for _ in range(2):
        outcome = workspace.drives(AGAIN, "--config=mixed_gpu", "//...")
        assert said(outcome)[0].startswith("//:hog used 12.0 GiB, over its share of 2.0 GiB")
        assert (gpus.peaks(), gpus.leased()) == ({"//:hog": 12288}, {"//:hog": 2048})
