"""What must be kept, or judged, as a whole: generated ids, snapshots and limits."""

import pytest

from accelshard.results.generated_ids import generated_functions
from accelshard.shards import slurm
from accelshard.shards.split import Case, split

from support.junit_schema import parse_valid

pytestmark = pytest.mark.usefixtures("plugins")
GENERATED = [
    "<Config object at 0x7f3a2c1b9d60>",
    "140234567890123",
    "3f2504e04f8941d39a0c0305e82c3301",
    "12345678-1234-4234-8234-123456789012",
    "run_9f86d081884c",
    "1798750899.636",
    "1798750899636123456",
    "2026-12-31 21:01:39.123456",
    "20261231_210139",
    "21:01:39",
]
FIXED = ["2147483647", "1073741824", "9223372036854775807", "0.333333333333333", "0xdeadbeef"]
FIXED += ["float32-128-256", "2026-12-31", "1e-05", "Qwen/Qwen2.5-0.5B-Instruct"]


@pytest.mark.parametrize("text", GENERATED + FIXED)
def test_a_function_stays_whole_if_an_id_looks_generated(text):
    cases = [Case(f"t.py::f[{each}]", "t.py", "t.py") for each in (text, *range(7))]
    assert len(set(split(cases, {}, 2, "case").values())) == (1 if text in GENERATED else 2)


def test_only_parameters_are_looked_at():
    assert not generated_functions(["test_3f2504e04f8941d3.py::test_1798750899[1]"])


def test_lone_shards_then_run_each_of_its_cases(machine):
    machine.write(
        "test_x.py",
        """
        import pytest, uuid
        @pytest.mark.parametrize("key, n", [(uuid.uuid4().hex, n) for n in range(8)])
        def test_it(key, n): open("ran", "a").write(str(n))
        def test_other(): pass
        """,
    )
    for index in range(2):
        machine.ok("exec", f"--shard={index}/2", "--results=r", "--", "pytest")
    assert sorted((machine.cwd / "ran").read_text()) == list("01234567")
    assert "9 cases from 2 jobs on 1 host: 9 passed" in machine.run("merge", "r").stderr


def test_no_shard_prunes_anothers_snapshots_and_stale_ones_are_still_found(machine, plugins):
    plugins("syrupy")
    text = "import pytest\n@pytest.mark.parametrize('n', range({}))\ndef test_a(snapshot, n):\n"
    for name, count in (("x", 6), ("y", 1)):
        machine.write(f"test_{name}.py", f"{text.format(count)}    assert n == snapshot")

    def snapshots():
        files = (machine.cwd / "__snapshots__").iterdir()
        return sum(file.read_text().count("# name") for file in files)

    machine.ok("exec", "--shards=2", "--", "pytest", "--snapshot-update")
    assert snapshots() == 7
    machine.write("test_x.py", f"{text.format(5)}    assert n == snapshot")
    machine.load_no_plugins()
    suite = ["pytest", "-p", "syrupy", "--shard=0/2", "-n4"]
    result = machine.run(*suite)
    assert (result.returncode, "1 snapshot unused" in result.stdout) == (1, True), result.stdout
    machine.ok(*suite, "--snapshot-update")
    assert snapshots() == 6


@pytest.mark.parametrize(("limit", "status"), [(5, 0), (4, 6)])
def test_max_warnings_is_for_the_whole_suite(machine, limit, status):
    machine.write(
        "test_x.py",
        """
        import pytest, warnings
        warnings.warn("on import")
        @pytest.mark.parametrize("n", range(4))
        def test_it(n): warnings.warn("in a case")
        """,
    )
    command = ["pytest", f"--max-warnings={limit}"]
    sharded = machine.run("exec", "--shards=2", "--junit-xml=all.xml", "--", *command)
    assert sharded.returncode == machine.call(*command).returncode == status
    assert len(parse_valid(machine.cwd / "all.xml").findall("*/testcase")) == 4
    machine.load_no_plugins()
    assert machine.run(*command, "-n1").returncode == status


@pytest.mark.parametrize(
    ("environ", "is_told"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}, True),
        ({"SLURM_ARRAY_TASK_COUNT": "3"}, True),
        ({"SLURM_NTASKS": "2"}, False),  # a batch script
        ({"SLURM_STEP_NUM_TASKS": "1", "SLURM_ARRAY_TASK_COUNT": "1"}, False),
    ],
)
def test_only_several_slurm_tasks_are_warned(capfd, environ, is_told):
    slurm.warn_of_unsharded_tasks(environ)
    assert ("will run every case" in capfd.readouterr().err) == is_told
