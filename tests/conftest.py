import math
import os
import shutil
import signal
import subprocess
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import settings

from support import bazel, stand_ins
from support.machine import ROOT, Machine

settings.register_profile("seeded", max_examples=50, derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# `nohup` and a shell's `&` ignore these, and the processes under test would inherit that.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

# Processes that do not preempt each other at every wake-up keep the processor's caches warm.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

JAVA_FLAGS = (
    "-XX:TieredStopAtLevel=1",  # optimising would take a third of so brief a server's time
    "-XX:+UseSerialGC",  # the default collector buys short pauses with processor time
    "-Xmn256m",  # so that little outlives a collection
    "-XX:+UseTransparentHugePages",
)


def pytest_addoption(parser):
    parser.addoption(
        "--bazel",
        choices=[*bazel.VERSIONS, "marked", "all"],
        default=bazel.VERSIONS[-1],
        help="the Bazel to test with (default: the newest); `marked` adds the others for the tests "
        "marked every_bazel, and `all` for every test",
    )
    parser.addoption(
        "--every-parameter",
        action="store_true",
        help="run all the parameters of the tests marked `sampled`, even in a run of everything",
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """More than the cores, since tests also wait. Too many would start too many Bazels."""
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ or config.option.collectonly:
        return None
    return min(2 * len(os.sched_getaffinity(0)), 12)


@pytest.hookimpl(tryfirst=True)  # before `-m` and xdist read the markers
def pytest_collection_modifyitems(config, items):
    dropped = {item for item in items if not has_chosen_bazel(item)}
    option = config.option
    if not (option.every_parameter or option.file_or_dir or option.keyword or option.markexpr):
        dropped.update(unsampled(item for item in items if item not in dropped))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
    # These install packages. One that came last would leave the other workers idle.
    items.sort(key=lambda item: "checkout" not in item.fixturenames)
    for item in items:
        if bazel_of(item):
            item.add_marker("bazel")
        if resource := shared_resource(item):
            item.add_marker(pytest.mark.xdist_group(resource))


def unsampled(items):
    """Give all but a fixed third of the parameters of each test that is marked `sampled`."""
    by_function = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            by_function[item.function].append(item)
    for cases in by_function.values():
        cases.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        yield from cases[math.ceil(len(cases) / 3) :]


def bazel_of(item):
    return item.callspec.params["bazel_version"] if "bazel_version" in item.fixturenames else None


def has_chosen_bazel(item):
    choice = item.config.getoption("--bazel")
    if choice == "marked":
        choice = "all" if item.get_closest_marker("every_bazel") else bazel.VERSIONS[-1]
    return choice == "all" or bazel_of(item) in (None, choice)


def server_count(config, version):
    """A server is slow to start, but the worker of a lone one would end long after the rest."""
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    has_few_tests = config.getoption("--bazel") == "marked" and version != bazel.VERSIONS[-1]
    return max(workers // 6, 1) if has_few_tests else min(max(workers // 2, 1), 4)


def shared_resource(item):
    """Under `-n`, the tests that name the same one run in one worker, one after another."""
    if version := bazel_of(item):
        server = zlib.crc32(item.nodeid.encode()) % server_count(item.config, version)
        return f"bazel-{version}-{server}"
    if "as_root" in item.fixturenames:
        return "root"  # user ids and kernel settings belong to the whole host
    if item.path.name == "test_real_gpu.py":
        return "gpu"
    return None


@pytest.fixture(scope="session", autouse=True)
def _hide_this_pytest():
    """A pytest that a test starts must not take our options, or think that it is a worker."""
    for name in list(os.environ):
        if name.startswith(("PYTEST_ADDOPTS", "PYTEST_XDIST_")):
            del os.environ[name]


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    if not shutil.which("cc"):
        bazel.unavailable("the stand-in drivers need a C compiler")
    return stand_ins.compile_libraries(tmp_path_factory.mktemp("libraries"))


@pytest.fixture
def machine(tmp_path, request):
    """A host with no accelerators and a pool of its own."""
    # Where the default is, and one that Bazel's sandbox shares.
    state = Path(tempfile.mkdtemp(prefix="accelshard-test-", dir="/dev/shm"))
    state.chmod(0o777)
    machine = Machine(tmp_path, state / "state", lambda: request.getfixturevalue("libraries"))
    yield machine
    machine.stop_all()
    shutil.rmtree(state)


@pytest.fixture
def checkout(machine):
    """A copy of the project, in a git repository of its own."""
    path = machine.folder / "accelshard"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "bazel-*", "dist", "tests")
    shutil.copytree(ROOT, path, ignore=ignored)
    for command in (
        ["init", "-q"],
        ["config", "user.name", "test"],
        ["config", "user.email", "test@example.invalid"],
        ["add", "-A"],
        ["commit", "-qm", "copy"],
    ):
        subprocess.run(["git", *command], cwd=path, check=True)
    return path


@pytest.fixture(scope="session")
def googletest(tmp_path_factory):
    binary = tmp_path_factory.mktemp("googletest") / "sort_test"
    source = Path(__file__).parent / "support/sort_test.cc"
    if not (shutil.which("g++") and Path("/usr/include/gtest").is_dir()):
        bazel.unavailable("g++ and googletest (Debian: libgtest-dev) are not installed")
    subprocess.run(["g++", source, "-o", binary, "-lgtest_main", "-lgtest", "-pthread"], check=True)
    return binary


@pytest.fixture(scope="session", params=bazel.VERSIONS)
def bazel_version(request):
    return request.param


@pytest.fixture(scope="session")
def bazel_servers(bazel_version):
    servers = bazel.Servers(bazel_version, *(f"--host_jvm_args={flag}" for flag in JAVA_FLAGS))
    yield servers
    servers.shut_down()


@pytest.fixture
def workspace(bazel_servers, machine):
    """An empty workspace, which is the machine's working directory."""
    return bazel_servers.workspace(machine)


@pytest.fixture
def as_root():
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs root, for other users and for mounts")
