"""A suite as a job array on real Slurm, by the example's script."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from support.junit_schema import parse_valid
from support.machine import ROOT, eventually
from support.slurm import Cluster, require_slurm

SCRIPT = ROOT / "examples/slurm/suite.sbatch"
SUITE = """
import contextlib, os, pytest, time

@pytest.fixture(autouse=True)
def record(request):
    yield
    with open("finished", "a") as log:
        print(request.node.name, file=log)

@pytest.mark.parametrize("n", range(9))
def test_it(n, ran=[]):
    if ran and not os.path.lexists("hanging"):
        with contextlib.suppress(FileExistsError):
            os.symlink(os.environ["SLURM_ARRAY_TASK_ID"], "hanging")
            time.sleep(600)
    ran.append(n)

@pytest.mark.accelerator(gpus=4)
def test_wide(): pass
"""
CONFTEST = """
import os
def pytest_sessionfinish(session):
    if os.environ.get("BREAK") and not hasattr(session.config, "workerinput"):
        session.exitstatus = 1
"""
QUICK = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_XDIST_AUTO_NUM_WORKERS": "1"}


@pytest.fixture
def cluster(libraries):
    require_slurm()
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        Cluster(Path(folder), libraries) as cluster,
    ):
        yield cluster


def test_an_array_is_green_only_when_its_jobs_have_run_the_whole_suite(cluster):
    (project := cluster.folder / "project").mkdir()
    (project / "test_x.py").write_text(SUITE)
    (project / "conftest.py").write_text(CONFTEST)

    def commit():
        identity = "-c user.name=test -c user.email=test@example.invalid"
        script = f"git init; git add *.py; git {identity} commit --allow-empty -m text"
        assert cluster.call("sh", "-ec", script, cwd=project).returncode == 0

    def submit(*options, results="r", arguments=(), **variables):
        words = [*options, SCRIPT, results, *arguments]
        return cluster.submit(*words, cwd=project, **QUICK, **variables)

    def merge(*arguments):
        result = cluster.call("accelshard", "merge", *arguments, cwd=project)
        return result.returncode, result.stderr

    def assert_red(words, *arguments):
        status, lines = merge(*arguments)
        assert (status, words in lines) == (125, True), lines

    # One task is killed in the middle of its cases, and is requeued.
    commit()
    array = submit("--exclusive")
    eventually((project / "hanging").is_symlink)
    hung = str((project / "hanging").readlink())
    for index in {"0", "1", "2"} - {hung}:
        assert cluster.wait(f"{array}_{index}") == [0]
    [journal] = (kept := project / "r").glob(f"shard-{hung}-*")
    eventually(lambda: " outcome " in journal.read_text())
    before = shutil.copytree(kept, project / "before")
    cluster.kill_and_requeue(f"{array}_{hung}")
    assert cluster.wait(array) == [0, 0, 0]
    assert_red("was cut short: it was killed", before)
    assert merge("r", "--junit-xml=all.xml")[0] == 0
    hosts = {suite.get("hostname") for suite in parse_valid(project / "all.xml")}
    assert hosts == set(cluster.nodes)

    # Only a larger job can serve the wide case.
    assert_red("no host could serve test_x.py::test_wide", "--require-all", "r")
    larger = "accelshard pytest --results r --resume"
    assert cluster.wait(cluster.submit("--gpus=4", "--wrap", larger, cwd=project, **QUICK)) == [0]
    assert merge("--require-all", "r")[0] == 0
    finished = (project / "finished").read_text().split()
    assert sorted(finished) == [*(f"test_it[{n}]" for n in range(9)), "test_wide"]

    # The other tasks' journals are merged with a last task that goes wrong in each way.
    others = list(map(str, kept.glob("shard-[01]-*")))
    assert_red("shard 2/3 is missing", *others)
    durations = {f"test_x.py::test_it[{n}]": 7.5 if n == 8 else 1 for n in range(9)}
    (project / "other.json").write_text(json.dumps(durations | {"test_x.py::test_wide": 3}))
    faults = {
        "nobody ran": {"arguments": ["--accelshard-durations=other.json"]},
        "failed outside any case": {"BREAK": "1"},
        "different selections": {"arguments": ["-k", "not wide"]},
    }
    for job in [submit("--array=2", results=words, **how) for words, how in faults.items()]:
        cluster.wait(job)
    (project / "test_x.py").write_text(f"{SUITE}# edited")
    cluster.wait(submit("--array=2", results="different sources"))
    commit()
    cluster.wait(submit("--array=2", results="different commits"))
    for words in (*faults, "different sources", "different commits"):
        assert_red(words, *others, words)


def test_tasks_with_no_shard_are_told_that_each_runs_everything(cluster):
    (cluster.folder / "test_x.py").write_text("def test_a(): pass")
    command = ["srun", "--ntasks=2", "accelshard", "pytest", "--gpus=0", "test_x.py"]
    result = cluster.call(*command, **QUICK)
    assert result.stderr.count("each of Slurm's 2 tasks will run every case") == 2, result.stderr
