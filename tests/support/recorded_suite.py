"""A pytest suite whose cases record where they ran, for `accelshard pytest`."""

import json
import textwrap
import xml.etree.ElementTree as ET
from types import SimpleNamespace

PRELUDE = """
import json, os, subprocess, sys, time, pytest
MASK = os.environ.get("CUDA_VISIBLE_DEVICES", "")
DEVICES = MASK.split(",") if MASK else []
WORKER = os.environ.get("PYTEST_XDIST_WORKER")
needs = pytest.mark.accelerator

def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)

def hang():
    "In native code with the GIL held, where Python runs no signal handler and no thread."
    import ctypes
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    open("hanging", "w").close()
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)

def leave_process(name, uses_device=False, command=("sleep", "600")):
    "Its pid is written to the file `name`."
    os.makedirs("dev", exist_ok=True)
    with open("dev/nvidia0" if uses_device else os.devnull, "a") as node:
        child = subprocess.Popen(command, stdin=node, start_new_session=True)
    open(name, "w").write(str(child.pid))

def is_running(name):
    try:
        return ") Z " not in open(f"/proc/{open(name).read()}/stat").read()
    except OSError:
        return False

def meet(name, count):
    "Returns once `count` workers are here together."
    os.makedirs(name, exist_ok=True)
    open(f"{name}/{WORKER}", "w").close()
    until(lambda: len(os.listdir(name)) >= count)
"""
CONFTEST = """
def pytest_configure(config):
    for name in ("multiaccelerator", "gpu_2", "slow"):
        config.addinivalue_line("markers", name)

def pytest_runtest_call(item):
    with open("ran", "a") as log:
        print(json.dumps([item.name, WORKER, DEVICES, dict(os.environ), os.getpid()]), file=log)
"""
FAILS_ON_SKIPS = """
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if report.skipped:
        report.outcome, report.longrepr = "failed", "no skips on this runner"
"""
# As pytest-forked does, which does not itself work with the newest pytest.
FORKS_EACH_CASE = """
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    import pickle, _pytest.runner
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            reports = _pytest.runner.runtestprotocol(item, log=False)
            os.write(writing, pickle.dumps([report._to_json() for report in reports]))
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(pid, 0)
    with open(reading, "rb") as pipe:
        sent = pipe.read()
    crash = pytest.TestReport(item.nodeid, item.location, {}, "failed", "the fork died", "call")
    for report in map(pytest.TestReport._from_json, pickle.loads(sent)) if sent else [crash]:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True
"""


class Suite:
    def __init__(self, machine):
        self.machine = machine
        self.load()
        self.conftest("")

    def load(self, *plugins):
        """Only these, which halves the time that a worker takes to start."""
        self.machine.load_no_plugins()
        self.machine.env["PYTEST_ADDOPTS"] = " ".join(f"-p {name}" for name in plugins)

    def write(self, text, name="test_it.py"):
        self.machine.write(name, PRELUDE + textwrap.dedent(text))

    def conftest(self, text):
        self.write(CONFTEST + textwrap.dedent(text), "conftest.py")

    def run(self, *arguments, status=0, **variables):
        """Gives all that it printed."""
        (self.machine.cwd / "ran").unlink(missing_ok=True)
        result = self.machine.run("pytest", "-ra", "--junitxml=r.xml", *arguments, **variables)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    def calls(self):
        log = self.machine.cwd / "ran"
        lines = log.read_text().splitlines() if log.exists() else []
        fields = ("name", "worker", "devices", "env", "pid")
        return [SimpleNamespace(**dict(zip(fields, json.loads(x), strict=True))) for x in lines]

    def ran(self):
        """By name. No case may have run twice."""
        calls = self.calls()
        by_name = {call.name: call for call in calls}
        assert len(by_name) == len(calls)
        return by_name

    def counts(self):
        return {name: len(call.devices) for name, call in self.ran().items()}

    def pid(self, name):
        return int((self.machine.cwd / name).read_text())

    def failures(self):
        """Their texts in the JUnit file, by name."""
        cases = ET.parse(self.machine.cwd / "r.xml").iter("testcase")
        return {c.get("name"): c[0].text for c in cases if len(c) and c[0].tag != "skipped"}

    def outcomes(self):
        """From the JUnit file."""
        cases = ET.parse(self.machine.cwd / "r.xml").iter("testcase")
        return {case.get("name"): case[0].tag if len(case) else "passed" for case in cases}
