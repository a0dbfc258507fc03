"""The ways in which shards could pass with a case failing or missing."""

import json
import re

import pytest

from support import suites
from support.suites import cases_in, outcomes_in

pytestmark = pytest.mark.usefixtures("plugins")


def has_passed(results):
    return not any(result.returncode for result in results)


@pytest.mark.parametrize(
    ("run_shards", "framework", "workers"),
    [
        ("together", "googletest", "0"),
        ("matrix", "googletest", "1"),
        ("bazel", "absltest", "0"),
        ("together", "absltest", "1"),
    ],
    indirect=["run_shards"],
)
def test_a_suite_that_a_case_starts_runs_whole(machine, run_shards, googletest, framework, workers):
    machine.write("absl_suite.py", suites.ABSLTEST_SUITE)
    command, cases = {
        "googletest": ([str(googletest)], suites.GOOGLETEST_CASES),
        "absltest": (["python", "absl_suite.py"], suites.ABSLTEST_CASES),
    }[framework]
    machine.write("conftest.py", "import os\nCOPY = os.environ.copy()")
    machine.write(
        "test_outer.py",
        f"""
        import conftest, pytest, subprocess
        @pytest.mark.parametrize("env", [None, conftest.COPY])
        def test_it(env): subprocess.run({command}, env=env, stdout=open("ran", "a"), check=True)
        """,
    )
    assert has_passed(run_shards(2, "pytest", "-n", workers))
    assert cases_in((machine.cwd / "ran").read_text()) == sorted(2 * cases)
    assert sum(len(outcomes_in(file)) for file in machine.cwd.glob("r-*")) == 2


def test_nor_does_it_get_the_filter_or_hide_an_early_exit(machine, googletest):
    machine.write("accelshard.toml", "[[exclude]]\ncases = '*.Peer'\nreason = 'r'")
    machine.write(
        "test_outer.py",
        f"""
        import os, subprocess
        def test_native(): subprocess.run(["{googletest}"], check=True); os._exit(0)
        """,
    )
    variables = {"TESTBRIDGE_TEST_ONLY": "native", "TEST_PREMATURE_EXIT_FILE": "flag"}
    result = machine.run("exec", "--", "pytest", "-s", **variables)
    assert (result.returncode, cases_in(result.stdout)) == (1, suites.GOOGLETEST_CASES[1:])


FROM_A_SET = """
import pytest
@pytest.mark.parametrize("config", list({(name, 64) for name in "abcdefghijkl"}))
def test_it(config): print("\\nran", config[0])
"""


@pytest.mark.oldest
def test_parameters_from_a_set_all_run(machine, run_shards):
    machine.write("test_set.py", FROM_A_SET)
    results = run_shards(3, "pytest", "-s")
    assert has_passed(results)
    assert cases_in("".join(result.stdout for result in results)) == list("abcdefghijkl")


def test_the_users_hash_seed_is_kept_and_an_unsharded_test_gets_none(machine):
    show = ["sh", "-c", 'touch "$TEST_SHARD_STATUS_FILE"; echo "[$PYTHONHASHSEED]"']
    assert machine.ok("exec", "--shard=0/2", "--", *show, PYTHONHASHSEED="7") == "[7]\n"
    assert "PYTHONHASHSEED" not in machine.environment()


def test_seeds_that_differ_are_an_error_where_they_lose_values(machine):
    machine.write("test_set.py", FROM_A_SET)
    result = machine.run("exec", "--shards=3", "--", "sh", "-c", "PYTHONHASHSEED={shard} pytest")
    assert (result.returncode, "same parameters to different cases" in result.stderr) == (125, True)
    result = machine.run("exec", "--shard=0/3", "--", "pytest", PYTHONHASHSEED="random")
    assert "each shard has its own hash seed" in result.stderr


OBJECTS = """
import dataclasses, os, pytest, types
@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    n: int
    def __hash__(self):  # as if by its address
        return (self.n + int(os.environ["TEST_SHARD_INDEX"])) % 8
configs = set(map(Config, range(8)))
@pytest.mark.parametrize("config", {values})
def test_it(config): print("\\nran", config.n)
@pytest.mark.parametrize("other", [{{"n": os.urandom(8)}} for _ in range(8)])
def test_with_random_values(other): pass
"""


def test_a_set_of_objects_stays_in_one_shard(machine, run_shards):
    machine.write("test_set.py", OBJECTS.format(values="configs"))
    results = run_shards(2, "pytest", "-s", "--accelshard-shard-by=case")
    assert has_passed(results)
    assert cases_in("".join(result.stdout for result in results)) == list("01234567")


@pytest.mark.parametrize(
    "values", ["list(configs)", "[types.SimpleNamespace(n=c.n) for c in configs]"]
)
def test_objects_in_different_orders_are_an_error_if_they_are_parted(machine, values):
    machine.write("test_set.py", OBJECTS.format(values=values))
    command = ["exec", "--shards=2", "--", "pytest"]
    result = machine.run(*command, "--accelshard-shard-by=case")
    assert (result.returncode, "cases of test_set.py::test_it," in result.stderr) == (125, True)
    machine.ok(*command, "--accelshard-shard-by=file")


@pytest.mark.sampled
def test_pytest_randomly_has_one_seed_in_all_shards(machine, plugins, run_shards):
    plugins("pytest_randomly")
    machine.write(
        "test_drawn.py",
        """
        import pytest, random
        @pytest.mark.parametrize("config", random.sample([{"n": n} for n in range(10)], 10))
        def test_it(config): print("\\nran", config["n"])
        """,
    )
    results = run_shards(2, "pytest", "-s")
    output = "".join(result.stdout for result in results)
    assert (has_passed(results), cases_in(output)) == (True, list("0123456789"))
    assert len(set(re.findall(r"--randomly-seed=\d+", output))) == 1
    assert "--randomly-seed=7\n" in run_shards(2, "pytest", "--randomly-seed=7")[0].stdout


FLAKY = """
import os, pytest
@pytest.mark.parametrize("n", range(8))
def test_it(n):
    with open("ran", "a") as log: print("ran", n, file=log)
    assert n not in (1, 2, 6) or os.path.exists(f"healed{n}")
"""


def ran(machine):
    cases = cases_in((machine.cwd / "ran").read_text())
    machine.write("ran", "")
    return "".join(cases)


def last_failed(machine):
    return sorted(json.loads((machine.cwd / ".pytest_cache/v/cache/lastfailed").read_text()))


@pytest.mark.parametrize(
    ("run_shards", "retry"),
    [
        ("together", "pytest --lf"),
        ("matrix", "accelshard exec --shards=3 -- pytest --lf"),
        ("bazel", "accelshard exec --shards=2 --exclusive --gpus=2 -- pytest --lf -n1"),
    ],
    indirect=["run_shards"],
)
@pytest.mark.sampled
def test_a_retry_runs_each_failure_once(machine, run_shards, retry):
    machine.write("test_flaky.py", FLAKY)
    assert not has_passed(run_shards(2, "pytest"))
    assert ran(machine) == "01234567"
    machine.write("healed1", "")
    assert machine.call(*retry.split()).returncode == 1
    assert ran(machine) == "126"
    assert last_failed(machine) == ["test_flaky.py::test_it[2]", "test_flaky.py::test_it[6]"]
    assert (machine.cwd / ".pytest_cache/.gitignore").exists()


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.parametrize(("shard", "failures"), [("0/2", "6"), ("1/2", "12")])
def test_a_matrix_job_retries_all_its_own_failures(machine, workers, shard, failures):
    machine.write("test_flaky.py", FLAKY)
    command = ["exec", "--shard", shard, "--", "pytest", "-n", workers]
    assert machine.run(*command).returncode == 1
    ran(machine)
    assert machine.run(*command, "--lf").returncode == 1
    assert ran(machine) == failures


@pytest.mark.sampled
def test_a_script_may_retry_inside_each_shard(machine, run_shards):
    machine.write("test_flaky.py", FLAKY)
    script = "pytest || { touch healed1 healed2 healed6; pytest --lf; }"
    machine.env["ACCELSHARD_EXCLUSIVE"], machine.env["ACCELSHARD_GPUS"] = "1", "2"  # one at a time
    assert has_passed(run_shards(4, "sh", "-c", script))
    assert len(ran(machine)) == 9
    assert last_failed(machine) == []


@pytest.mark.oldest
def test_a_retry_runs_what_a_crash_kept_from_running(machine):
    machine.write(
        "test_flaky.py",
        FLAKY.replace(
            "    assert", "    n != 4 or os.path.exists('fine') or os.abort()\n    assert"
        ),
    )
    assert machine.run("exec", "--shards=2", "--", "pytest").returncode
    ran(machine)
    machine.write("fine", "")
    assert machine.run("exec", "--shards=2", "--", "pytest", "--lf").returncode == 1
    assert ran(machine) == "124567"


@pytest.mark.parametrize("file", ["test_flaky.py", "conftest.py"])
def test_and_the_cases_of_a_shard_that_died_before_it_had_collected(machine, file):
    machine.write("test_flaky.py", FLAKY)
    crash = "import os\nif os.environ.get('TEST_SHARD_INDEX') == '0': os.abort()\n"
    machine.write(file, crash + FLAKY * (file == "test_flaky.py"))
    assert machine.run("exec", "--shards=2", "--", "pytest").returncode
    assert ran(machine) == "0123"
    assert machine.call("pytest", "--lf").returncode == 1
    assert ran(machine) == "124567"


def test_and_those_that_xdist_gave_up_on(machine):
    machine.write(
        "test_flaky.py", FLAKY.replace("    assert", "    n != 4 or os.abort()\n    assert")
    )
    options = ["-n1", "--max-worker-restart=0"]
    assert machine.run("exec", "--shards=2", "--", "pytest", *options).returncode
    assert "".join(name[-2] for name in last_failed(machine)) == "124567"


def test_a_hook_that_exits_with_0_leaves_no_pass(machine, run_shards):
    machine.write("test_x.py", "def test_a(): pass\ndef test_b(): pass")
    machine.write("conftest.py", "import pytest\ndef pytest_runtestloop(): pytest.exit('bye', 0)")
    assert all(result.returncode for result in run_shards(2, "pytest"))


def test_a_case_may_mock_json(machine, run_shards):
    machine.write(
        "test_x.py",
        """
        import pytest, unittest.mock
        @pytest.fixture(scope="module")
        def stub():
            with unittest.mock.patch("json.dumps", return_value="stub"): yield
        @pytest.mark.parametrize("n", range(4))
        def test_it(stub, n): pass
        """,
    )
    assert has_passed(run_shards(2, "pytest"))


def test_a_file_that_failed_to_collect_is_retried_and_then_forgotten(machine):
    machine.write("test_flaky.py", "import missing\n" + FLAKY)
    assert machine.run("exec", "--shards=2", "--", "pytest").returncode == 2
    assert last_failed(machine) == ["test_flaky.py"]
    machine.write("missing.py", "")
    assert machine.run("exec", "--shards=2", "--", "pytest", "--lf").returncode == 1
    assert (ran(machine), len(last_failed(machine))) == ("01234567", 3)


def test_stepwise_drops_no_case(machine):
    machine.write("test_flaky.py", FLAKY)
    command = ["exec", "--shard=1/2", "--", "pytest", "--sw"]
    for _ in range(2):
        result = machine.run(*command)
        assert (result.returncode, ran(machine), "acts as -x" in result.stderr) == (1, "01", True)


@pytest.mark.parametrize(
    ("run_shards", "leave", "then"),
    [
        ("together", "os._exit(0)", "pytest test_y.py"),
        ("bazel", "os._exit(0)", "GOOGLETEST"),
        ("matrix", "pytest.exit('bye', 0)", "pytest test_y.py"),
        ("together", "pytest.exit('bye', 0)", "GOOGLETEST"),
    ],
    indirect=["run_shards"],
)
def test_an_early_exit_is_not_hidden_by_the_next_program(
    machine, run_shards, googletest, leave, then
):
    machine.write("test_x.py", f"import os, pytest\ndef test_a(): {leave}\ndef test_b(): pass")
    machine.write("test_y.py", "def test_y(): pass")
    script = f"pytest test_x.py && {then.replace('GOOGLETEST', str(googletest))}"
    assert not has_passed(run_shards(2, "sh", "-c", script))


@pytest.mark.parametrize(
    ("script", "status"), [("pytest && pytest -k b", 1), ("pytest; pytest", 0)]
)
def test_nor_in_a_bazel_test_without_shards_unless_that_is_a_retry(machine, script, status):
    machine.write(
        "test_x.py",
        """
        import os
        def test_a(): os.path.exists("once") or (open("once", "w"), os._exit(0))
        def test_b(): pass
        """,
    )
    variables = {"BAZEL_TEST": "1", "TEST_PREMATURE_EXIT_FILE": str(machine.folder / "flag")}
    assert machine.run("exec", "--", "sh", "-c", script, **variables).returncode == status


def test_different_collections_are_not_hidden_by_the_next_pytest(machine):
    machine.write(
        "test_x.py",
        """
        import os, pytest
        @pytest.mark.parametrize("n", [f"{os.environ['TEST_SHARD_INDEX']}-{n}" for n in range(4)])
        def test_it(n): pass
        """,
    )
    machine.write("test_y.py", "def test_y(): pass")
    for script in (
        "pytest test_x.py && pytest test_y.py",
        "pytest test_y.py; [ {shard} = 0 ] || pytest test_y.py -k nothing; true",
    ):
        result = machine.run("exec", "--shards=2", "--", "sh", "-c", script)
        assert (result.returncode, "collected different cases" in result.stderr) == (125, True)


@pytest.mark.sampled
def test_each_pytest_of_a_script_is_in_the_report_and_the_durations(machine, run_shards):
    machine.write("test_suite.py", suites.PYTEST_SUITE)
    storing = "pytest --accelshard-store-durations"
    script = f"{storing} -k plain && {storing} -k sort"
    assert has_passed(run_shards(2, "sh", "-c", script))
    assert sum(len(outcomes_in(file)) for file in machine.cwd.glob("r-*")) == 7
    if run_shards.way != "together":
        machine.ok("merge-durations")
    assert len(json.loads((machine.cwd / ".accelshard-durations.json").read_text())) == 7
