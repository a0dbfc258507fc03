"""What release 701dc07 wrote still opens whole. The samples are its own output: never edit them."""

import json
import os
import re
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import release, suites
from support.machine import ROOT
from support.suites import cases_in

SAMPLES = Path(__file__).with_name("samples")
GPU_0 = "GPU-00683130-0000-0000-0000-000030000000"
GPU_1 = "GPU-01683130-0000-0000-0000-000030000000"
LEASE = "lease.01798278423300803099.c45bc715"
LEDGER = {
    LEASE: rf"label=//a:b\x2cc;count=1;shares={GPU_0}=144403552893600;simulated=True;format=1;"
    "uid=0;pid=24068;pid_namespace=4026531836;since=1798278423.3008506",
    "nested.01798278423329621939.0eff5af4": f"label=//a:inner;count=1;shares={GPU_0}=4512611027925;"
    f"simulated=True;parent={LEASE};format=1;uid=0;pid=24073;pid_namespace=4026531836;"
    "since=1798278423.3296697",
    "ticket.01798278423996354409.c62bffd9": f"label=//a:wide;count=2;shares={GPU_0}=36100888223400,"
    f"{GPU_1}=36100888223400;simulated=True;format=1;uid=0;pid=24076;pid_namespace=4026531836;"
    "since=1798278423.9964292",
}
LEASE_VARIABLE = (
    rf"root={LEASE};request=exclusive=True\x3bsimulate=2xh100\x3bgpus=1;library_path=/opt/lib;"
    r"devices=vendor=nvidia\x3bindex=0\x3bname=NVIDIA H100 80GB HBM3\x3barch=sm90"
    rf"\x3bmemory_bytes=85520809984\x3bsimulated=True\x3bid={GPU_0}\x3balias={GPU_0};"
    "added=CUDA_VISIBLE_DEVICES,CUDA_DEVICE_ORDER,ACCELSHARD_LEASE;"
    "replaced=ACCELSHARD_SIMULATE=2xh100"
)
HISTORY = (
    "\n"
    r"format=1;label=//a:b\x2cc;started=1798278423.3008506;ended=1798278425.3349319;waited=1.339;"
    f"status=3;leaks=2;shares={GPU_0}=36100888223400,{GPU_1}=36100888223400;"
    "titles=nvidia:0 NVIDIA H100 80GB HBM3,nvidia:1 NVIDIA H100 80GB HBM3;simulated=True"
)
DURATIONS = '{\n "gone.py::test_a": 0.0004,\n "test_suite.py::test_plain[0]": 90.5\n}\n'


@pytest.fixture
def ledger(machine):
    """The sample entries, alive."""
    machine.simulate("2xh100").state.mkdir()
    with ExitStack() as writers:
        for name, text in LEDGER.items():
            (machine.state / f"{name}.info").write_text(f"{text}\n")
            os.mkfifo(machine.state / name)
            writers.enter_context((machine.state / name).open("r+b", buffering=0))
        yield


def test_ledger_entries(machine, ledger):
    status = machine.status()
    [lease], [ticket] = status["leases"], status["waiting"]
    assert {
        "label": "//a:b,c",
        "user": "root",
        "pid": 24068,
        "since": 1798278423.3008506,
        "gpus": 1,
        "devices": [GPU_0],
        "share": 1,
        "simulated": True,
    }.items() <= lease.items()
    assert (ticket["label"], ticket["gpus"], ticket["share"]) == ("//a:wide", 2, 0.25)
    assert ticket["devices"] == [GPU_0, GPU_1]
    assert machine.is_full(CUDA_VISIBLE_DEVICES="0")


def test_a_run_inside_its_lease(machine, ledger):
    inside = {"ACCELSHARD_LEASE": LEASE_VARIABLE, "CUDA_VISIBLE_DEVICES": "0"}
    assert machine.mask("--exclusive", "--wait", "0", **inside) == "0"
    case = "def test_it(accelerators): assert accelerators[0].arch == 'sm90'"
    assert "1 passed" in machine.call("pytest", machine.write("test_it.py", case), **inside).stdout


@pytest.mark.parametrize("name", ["history.0", "history.0.old"])
def test_history(machine, name):
    machine.state.mkdir()
    (machine.state / name).write_text(HISTORY)
    report = json.loads(machine.ok("report", "--format", "json"))
    [run] = report["runs"]
    assert {
        "label": "//a:b,c",
        "started": 1798278423.3008506,
        "seconds": pytest.approx(2.034, abs=0.001),
        "waited_seconds": 1.339,
        "status": 3,
        "leaks": 2,
        "devices": [GPU_0, GPU_1],
        "simulated": True,
    }.items() <= run.items()
    second = report["devices"][1]
    assert second["name"] == "nvidia:1 NVIDIA H100 80GB HBM3 (simulated)"
    assert second["leased_seconds"] == pytest.approx(run["seconds"] / 4)


def rules_of(config):
    text = (SAMPLES / "remote.bazelrc").read_text()
    [flag] = shlex.split(re.search(rf'test:{config} (".*ACCELSHARD_RULES.*)', text)[1])
    return flag.removeprefix("--test_env=ACCELSHARD_RULES=")


@pytest.mark.parametrize(
    ("config", "target", "lease"),
    [
        ("single_gpu", "//tests:plain", "leased 1/8 of nvidia:1 ("),
        ("single_gpu", "//tests:big_one", "leased 12.6% of nvidia:1 ("),
        ("single_gpu", "//tests/collective:t", "leased all of nvidia:1, nvidia:2 ("),
        ("multi_gpu", "//tests:plain", "leased 1/8 of nvidia:1, nvidia:2, nvidia:3, nvidia:4 ("),
        ("cpu", "//tests:big_one", "leased 12.6% of nvidia:0 ("),
    ],
)
def test_the_needs_in_its_rules(machine, config, target, lease):
    machine.simulate("1xh100" if config == "cpu" else "1xl4,5xh100")
    result = machine.run("/bin/true", ACCELSHARD_RULES=rules_of(config), TEST_TARGET=target)
    assert (result.returncode, lease in result.stderr) == (0, True), result.stderr


def test_the_exclusions_and_masks_in_its_rules(machine):
    rules = rules_of("single_gpu").replace("|", r";masks=CUDA_VISIBLE_DEVICES=2\x2c3|", 1)
    result = machine.simulate("4xh100").run("/usr/bin/env", ACCELSHARD_RULES=rules)
    assert {"CUDA_VISIBLE_DEVICES=2", "GTEST_FILTER=*-SortingTest.*"} <= set(result.stdout.split())
    assert "(radix sort; a|b, c)" in result.stderr
    assert machine.mask(ACCELSHARD_RULES=rules_of("cpu")) == ""


def test_its_bazelrc_is_current_for_its_configuration_and_may_be_replaced(machine):
    for name in ("accelshard.toml", "remote.bazelrc"):
        shutil.copy(SAMPLES / name, machine.cwd)
    machine.write("MODULE.bazel", "")
    machine.write(".bazelrc", "try-import %workspace%/remote.bazelrc")
    assert "1 generated file" in machine.ok("doctor", ACCELSHARD_BAZEL="true")
    machine.write("accelshard.toml", "jobs = 2")
    assert "is stale" in machine.run("doctor").stdout
    machine.ok("bazelrc", "-o", "remote.bazelrc")


@pytest.mark.skipif(not release.is_available(), reason="needs the release in the git history")
@pytest.mark.parametrize(
    ("spec", "options", "change"),
    [
        ("4xh100", [], ("jobs = 4", "jobs = 3")),
        ("1xl4", ["--prefix=gpu_", "--run-under=env A=b"], ("//tests:hangs", "//tests:other")),
        ("2xh100", ["--preset=jax"], ("SortingTest", "OtherTest")),
        ("2xmi210", ["--remote"], ("gpus = 2", "gpus = 1")),
        ("", ["--remote", "--capability=8.0"], ("SortingTest", "OtherTest")),
    ],
)
def test_an_upgrade_does_not_make_its_bazelrc_stale(machine, spec, options, change):
    rules = (SAMPLES / "accelshard.toml").read_text()
    rules += "[[need]]\ntargets = '@k//...'\ngpus = 2"
    machine.simulate(spec).write("accelshard.toml", rules)
    machine.write("MODULE.bazel", "")
    machine.write(".bazelrc", "import old.bazelrc")
    script = Path(release.install(machine.folder / "release")[-1])
    assert not machine.call(
        sys.executable, script, "bazelrc", "-o", "old.bazelrc", *options
    ).returncode
    assert "build:" not in (machine.cwd / "old.bazelrc").read_text()
    shutil.rmtree(script.with_name("accelshard"))
    shutil.copytree(ROOT / "accelshard", script.with_name("accelshard"))

    def doctor():
        return machine.call(sys.executable, script, "doctor", ACCELSHARD_BAZEL="true").stdout

    assert "1 generated file" in doctor()
    machine.write("MODULE.bazel", 'bazel_dep(name = "kernels", repo_name = "k")')
    assert re.search("warning.*names for repositories", doctor())
    machine.write("accelshard.toml", rules.replace(*change))
    assert "is stale" in doctor()


def test_durations(machine):
    machine.write("test_suite.py", suites.PYTEST_SUITE)
    file = machine.write(".accelshard-durations.json", DURATIONS)
    part = machine.write(f"{file.name}.1-of-2.accelshard-part", '{\n "b.py::test_b": 2.0\n}\n')
    machine.ok("merge-durations")
    assert json.loads(file.read_text()) == json.loads(DURATIONS) | {"b.py::test_b": 2}
    assert not part.exists()
    file.write_text(DURATIONS.replace("gone.py::test_a", "test_suite.py::test_plain[1]"))
    first = cases_in(machine.ok("exec", "--shard", "0/7", "--", "pytest", "-s"))
    assert first == ["test_plain[0]"]
