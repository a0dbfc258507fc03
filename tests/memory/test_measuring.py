"""`exec --measure`, over the stand-in NVML."""

import json
import os
import shlex
import sys

import psutil
import pytest

from accelshard.memory.trace import Trace

from support.machine import ACCELSHARD, PATIENCE, eventually, is_running, read_line
from support.stand_ins import NOT_SUPPORTED

IN_A_NAMESPACE = ["unshare", "--pid", "--fork", "--mount-proc"]


def measure(gpus, code, *options, **variables):
    command = gpus.program(code)
    return gpus.machine.run("exec", "--measure", "--label=t", *options, "--", *command, **variables)


def measure_through(mishap, gpus, ending):
    """The test holds more while its sampler is out, and goes on once a look is overdue."""
    code = f"""
        allocate(500); seen(); tell({mishap!r}); allocate(5000)
        until(lambda: happened("overdue"))
        {ending}
        """
    command = ["exec", "--measure", "--label=t", "--", *gpus.program(code)]
    run = gpus.machine.start(*command, TMPDIR=str(gpus.machine.folder))
    eventually((gpus.folder / mishap).exists)
    [samples] = gpus.machine.folder.glob("accelshard-*/memory")
    trace = Trace(str(samples))

    def is_overdue():
        trace.catch_up()
        return not trace.has_watched_since(0)

    eventually(is_overdue)
    gpus.tell("overdue")
    _, stderr = run.communicate(timeout=PATIENCE)
    return run.returncode, stderr


def samplers(process):
    family = psutil.Process(process.pid).children(recursive=True)
    return [each for each in family if "accelshard.memory.sampler" in each.cmdline()]


@pytest.mark.oldest
def test_the_peak_is_the_most_that_all_its_processes_held_at_once(gpus):
    orphan = shlex.join(gpus.program("allocate(300); tell('up'); until(lambda: happened('end'))"))
    result = measure(
        gpus,
        f"""
        with holding(1000): pass
        allocate(900)
        os.system({f"setsid {orphan} &"!r})
        until(lambda: happened("up")); seen()
        allocate(-800); seen(); tell("end")
        """,
    )
    assert (result.returncode, gpus.peaks()) == (0, {"t": 1200})
    assert "used" not in result.stderr


def test_on_several_devices_it_is_that_of_the_fullest(gpus):
    gpus.install({}, {})
    measure(gpus, "allocate(500, '0'); allocate(700, '1'); seen()", "--gpus", "2")
    assert gpus.peaks() == {"t": 700}


@pytest.mark.oldest
def test_a_mig_instance_is_asked_itself(gpus):
    gpus.install({"mig": 0b10})
    measure(gpus, "allocate(500, '200'); seen()")
    assert gpus.peaks() == {"t": 500}


def test_a_test_over_its_share_gets_one_line_that_says_what_to_write(gpus):
    result = measure(gpus, "allocate(6144); seen()")
    assert result.returncode == 0
    assert result.stderr.splitlines()[1:] == [
        'accelshard: the test used 6.0 GiB, over its share of 2.0 GiB; write memory = "7GiB"'
    ]
    assert "used" not in measure(gpus, "allocate(6144); seen()", "--memory", "7GiB").stderr
    assert 'write memory = "100%"' in measure(gpus, "allocate(16000); seen()").stderr


def test_the_peak_is_in_every_format_of_the_report(gpus, machine):
    measure(gpus, "allocate(1536); seen()")
    machine.ok("exec", "--label=unmeasured", "--", "true")
    assert gpus.peaks() == {"t": 1536, "unmeasured": None}
    assert [
        run["label"] for run in json.loads(machine.ok("report", "--format=json"))["largest"]
    ] == ["t"]
    for form in ("text", "markdown", "html"):
        report = machine.ok("report", "--format", form)
        assert ("1.5 GiB" in report, "unknown" in report) == (True, True)


@pytest.mark.oldest
def test_a_neighbours_memory_is_not_the_tests_but_is_named_when_it_fails(gpus, machine):
    stay = "allocate({}); print(flush=True); input()"
    outsider = machine.spawn(*gpus.program(stay.format(3072)), CUDA_VISIBLE_DEVICES="0")
    hog = machine.start("exec", "--label=hog", "--", *gpus.program(stay.format(4096)))
    modest = machine.start("exec", "--label=modest", "--", *gpus.program(stay.format(100)))
    for process in (outsider, hog, modest):
        read_line(process.stdout)
    result = measure(gpus, "allocate(200); seen(); allocate(12000)")
    assert (result.returncode, gpus.peaks()) == (1, {"t": 200})
    assert result.stderr.endswith(
        "the test failed on nvidia:0, beside hog, which held 4.0 GiB on a share of 2.0 GiB; "
        "processes outside the pool, which held 3.0 GiB\n"
    )


def test_a_run_inside_a_lease_counts_for_both(gpus, machine):
    inner = [ACCELSHARD, "exec", "--memory=1G", "--strict-memory", "--"]
    inner += gpus.program("allocate(1500); seen(); seen()")
    result = machine.run("exec", "--measure", "--label=t", "--", *inner)
    assert (result.returncode, gpus.peaks()) == (1, {"t": 1500})


def test_workers_with_leases_of_their_own_are_not_added_up(gpus, suite, machine):
    suite.load("xdist.plugin")
    suite.write(
        """
        import vram
        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            assert "per_process_memory_fraction" in os.environ["PYTORCH_ALLOC_CONF"]
            vram.allocate(int(os.environ["LARGER"]) if WORKER == "gw1" else 900)
            meet("both" + os.environ["LARGER"], 2)
            vram.seen()
        """
    )
    command = ["exec", "--strict-memory", "--memory=1G", "--", "pytest", "-n2"]
    assert machine.run(*command, LARGER="1000").returncode == 0
    assert gpus.peaks()["pytest"] == 1000
    result = machine.run(*command, LARGER="1100")
    assert (result.returncode, "2 passed" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("version", "start", "peak"),
    [
        ("570.133.07", "start_cuda_in_thread(ends=False)", 900),
        ("570.133.07", "start_cuda_in_thread(ends=True)", None),
        ("560.35.03", "pass", 900),
        ("560.35.03", "start_cuda_in_thread(ends=False)", None),
    ],
)
def test_with_a_driver_that_names_threads_no_process_is_left_out(gpus, version, start, peak):
    gpus.install(names_threads=1, version=version)
    child = gpus.program(f"{start}; allocate(800); seen(); seen()")
    measure(gpus, f"import subprocess; allocate(100); seen(); subprocess.run({child}, check=True)")
    assert gpus.peaks() == {"t": peak}


def test_an_ended_thread_leaves_the_peak_of_a_later_test_known(gpus, machine):
    gpus.install(names_threads=1, version="570.133.07")
    stays = gpus.program("start_cuda_in_thread(True); allocate(9); print(flush=True); input()")
    read_line(machine.spawn(*stays, CUDA_VISIBLE_DEVICES="0").stdout)
    measure(gpus, "allocate(800); seen()")
    assert gpus.peaks() == {"t": 800}


@pytest.mark.oldest
@pytest.mark.parametrize("lists", ["only_graphics", "also_graphics", "only_mps"])
def test_a_process_counts_once_whichever_lists_have_it(gpus, lists):
    gpus.install({lists: 1})
    measure(gpus, "allocate(800); seen()")
    assert gpus.peaks() == {"t": 800}


def test_a_test_in_a_pid_namespace_of_its_own_is_measured(gpus, machine, as_root):
    command = [*IN_A_NAMESPACE, *gpus.program("allocate(800); seen()")]
    machine.ok("exec", "--measure", "--label=t", "--", *command)
    assert gpus.peaks() == {"t": 800}


@pytest.mark.parametrize(
    "driver", [{"every_figure": 0}, {"every_figure": -1}, {"pid_offset": 1 << 23}]
)
def test_where_the_driver_cannot_tell_the_peak_is_unknown(gpus, driver):
    gpus.install(**driver)
    result = measure(gpus, "allocate(6000); seen()", "--strict-memory", "--memory=1G")
    assert (result.returncode, gpus.peaks()) == (0, {"t": None})
    assert "was not held to the memory that it states: its peak is unknown" in result.stderr


def test_in_a_container_an_old_drivers_pids_are_not_believed(gpus, machine, as_root):
    gpus.install(version="535.104.05")
    asked = "allocate(800); print((FOLDER / 'looks').stat().st_size)"
    command = [ACCELSHARD, "exec", "--measure", "--label=t", "--", *gpus.program(asked)]
    (gpus.folder / "0").touch()
    assert machine.call(*IN_A_NAMESPACE, *command).stdout == "1\n"  # only to try the query
    assert gpus.peaks() == {"t": None}


@pytest.mark.parametrize(
    ("gpu", "driver", "finding"),
    [
        ({}, {}, "ok      memory: peaks are measured on nvidia:0"),
        ({"no_processes": NOT_SUPPORTED}, {}, "does not list a GPU's processes"),
        ({}, {"every_figure": -1}, "does not say what a process holds"),
        ({}, {"fragile": 1}, "the sampler hung or crashed"),
    ],
)
def test_doctor_says_whether_peaks_can_be_measured(gpus, machine, gpu, driver, finding):
    gpus.install(gpu, **driver)
    gpus.tell("crash")
    user = machine.spawn(*gpus.program("allocate(9, '0'); print(flush=True); input()"))
    read_line(user.stdout)
    output = machine.ok("doctor")
    assert finding in output
    assert ("warning memory: peaks are unknown on nvidia:0" in output) == bool(gpu or driver)


def test_doctor_doubts_a_driver_before_565_only_inside_a_pid_namespace(gpus, machine, as_root):
    gpus.install(version="560.35.03")
    assert "a driver before 565" in machine.call(*IN_A_NAMESPACE, ACCELSHARD, "doctor").stdout
    is_bare_host = os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"
    assert ("peaks are measured on nvidia:0" in machine.ok("doctor")) == is_bare_host


def test_doctor_says_that_simulated_devices_have_no_peaks(machine):
    assert "peaks are unknown on nvidia:0" in machine.simulate("1xh100").ok("doctor")


@pytest.mark.parametrize("mishap", ["hang", "crash"])
def test_a_sampler_that_hangs_or_dies_costs_only_the_figure(gpus, mishap):
    gpus.install(fragile=1)
    status, stderr = measure_through(mishap, gpus, "sys.exit(7)")
    assert (status, gpus.peaks()) == (7, {"t": None})
    assert len(stderr.splitlines()) == 1
    assert measure(gpus, "pass").returncode == 0


def test_a_sampler_that_hangs_for_a_while_gives_no_figure_either(gpus):
    gpus.install(fragile=1)
    status, _ = measure_through("hang", gpus, 'allocate(-5000); os.unlink(FOLDER / "hang"); seen()')
    assert (status, gpus.peaks()) == (0, {"t": None})


def test_only_a_measured_test_has_a_sampler_and_it_ends_with_the_wrapper(gpus, machine):
    assert not samplers(machine.hold().process)
    gpus.install(fragile=1)
    holder = machine.hold(ACCELSHARD_MEASURE=" Yes ")
    [sampler] = samplers(holder.process)
    gpus.tell("hang")
    holder.process.kill()
    eventually(lambda: not is_running(sampler.pid))


def test_shards_have_one_sampler_and_a_peak_each(gpus, machine):
    code = """
        open(os.environ["TEST_SHARD_STATUS_FILE"], "w").close()
        allocate(100 + int(os.environ["TEST_SHARD_INDEX"])); seen()
        tell("up" + os.environ["TEST_SHARD_INDEX"]); until(lambda: happened("end"))
        """
    run = machine.start("exec", "--measure", "--label=t", "--shards=2", "--", *gpus.program(code))
    eventually(lambda: len(list(gpus.folder.glob("up*"))) == 2)
    assert len(samplers(run)) == 1
    gpus.tell("end")
    assert run.wait(PATIENCE) == 0
    assert gpus.peaks() == {"t (shard 0/2)": 100, "t (shard 1/2)": 101}


def test_measuring_changes_nothing_that_the_test_sees(gpus, machine):
    plain, measured = machine.environment(), machine.environment("--measure")
    assert plain | {"ACCELSHARD_LEASE": ""} == measured | {"ACCELSHARD_LEASE": ""}
    descriptors = ["--", sys.executable, "-c", "import os; print(os.listdir('/proc/self/fd'))"]
    assert machine.ok("exec", *descriptors) == machine.ok("exec", "--measure", *descriptors)


def test_the_memory_leased_is_the_least_on_any_one_device(gpus, machine):
    holds_one_process = {"mib": 81920, "mode": 3}
    gpus.install({}, holds_one_process)
    machine.ok("exec", "--label=t", "--gpus=2", "--memory=4GiB", "--", "true")
    assert gpus.leased() == {"t": 4096}
