"""What a pytest shard keeps together."""

import json
from collections import defaultdict

import pytest

from support.suites import outcomes_in

pytestmark = pytest.mark.usefixtures("plugins")
CONFTEST = """
import os, pytest

@pytest.fixture(autouse=True)
def _where(request):
    with open("where", "a") as log:
        print(os.environ["TEST_SHARD_INDEX"], request.node.nodeid, file=log)
"""
COSTLY = """
import pytest

@pytest.fixture(scope="module", params={params})
def model(request):
    with open("loads", "a") as log: print(__name__, request.param, file=log)

@pytest.mark.parametrize("n", range(4))
def test_one(model, n): pass

@pytest.mark.parametrize("n", range(4))
def test_two(model, n): pass
"""


def placed(machine, *options, total=4):
    """The shards that ran each case."""
    machine.write("conftest.py", CONFTEST)
    log = machine.write("where", "")
    machine.ok("exec", "--shards", total, "--", "pytest", *options)
    shards = {}
    for line in log.read_text().splitlines():
        shard, case = line.split(" ", 1)
        assert shards.setdefault(case, shard) == shard
    return shards


def shards_of(shards, *words):
    found = {shard for case, shard in shards.items() if any(word in case for word in words)}
    assert found
    return len(found)


@pytest.mark.parametrize(
    ("run_shards", "files", "params"),
    [("together", "abcd", [0]), ("matrix", "a", [0, 1, 2, 3]), ("bazel", "a", [0, 1, 2, 3])],
    indirect=["run_shards"],
)
@pytest.mark.sampled
def test_a_module_fixture_is_built_once(machine, run_shards, files, params):
    for name in files:
        machine.write(f"test_{name}.py", COSTLY.format(params=params))
    assert {result.returncode for result in run_shards(4, "pytest")} == {0}
    assert len((machine.cwd / "loads").read_text().splitlines()) == 4


@pytest.mark.oldest
def test_a_recorded_fixture_is_not_built_again_for_a_small_gain(machine):
    durations = {}
    for name in "abcd":
        machine.write(f"test_{name}.py", COSTLY.format(params=[0]))
        durations |= {
            f"test_{name}.py::test_{f}[0-{n}]": 0.2 for f in ("one", "two") for n in range(4)
        }
        durations[f"test_{name}.py::test_one[0-0]"] = 5
    machine.write(".accelshard-durations.json", json.dumps(durations))
    machine.ok("exec", "--shards=3", "--", "pytest")
    assert len((machine.cwd / "loads").read_text().splitlines()) == 4


CLASSES = "".join(
    f"class Test{owner}:\n" + "".join(f"    def test_{n}(self): pass\n" for n in range(6))
    for owner in "AB"
)


@pytest.mark.parametrize(
    ("options", "of_file", "of_class"),
    [
        ("", 4, 2),
        ("--accelshard-shard-by=file", 1, 1),
        ("--accelshard-shard-by=Class", 2, 1),
        ("--accelshard-shard-by=case", 4, 4),
        ("--dist=loadfile", 1, 1),
        ("-n2 --dist=loadfile --accelshard-shard-by=case", 1, 1),
        ("-n2 --dist=loadscope", 2, 1),
    ],
)
@pytest.mark.sampled
def test_the_unit(machine, options, of_file, of_class):
    machine.write("test_a.py", CLASSES)
    shards = placed(machine, *options.split())
    assert (len(shards), shards_of(shards, "test_a"), shards_of(shards, "TestA")) == (
        12,
        of_file,
        of_class,
    )


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ("xdist_group('g')", "xdist_group(name='g')", ""),
        ("xdist_group('g')", "xdist_group('g')", "-n2 --dist=loadgroup"),
        ("dependency(name='made')", "dependency(depends=['made'], scope='session')", ""),
        ("dependency()", "dependency(depends=['test_a.py::test_bound'], scope='session')", ""),
        ("order(1)", "order(2)", ""),
        ("order('first')", "order(index=-1)", ""),
        ("filterwarnings('default')", "order(after='test_a.py::test_bound')", ""),
        ("order(before=['test_b.py::test_bound'])", "filterwarnings('default')", ""),
    ],
)
@pytest.mark.sampled
def test_declared_cases_are_never_parted_and_the_rest_still_spread(
    machine, plugins, first, second, options
):
    plugins("pytest_dependency", "pytest_order.plugin")
    for name, mark in (("a", first), ("b", second)):
        machine.write(
            f"test_{name}.py",
            f"import pytest\n@pytest.mark.{mark}\ndef test_bound(): pass\n{CLASSES}",
        )
    shards = placed(machine, *options.split())
    assert (len(shards), shards_of(shards, "test_bound"), shards_of(shards, "Test")) == (26, 1, 4)


CHAINS = """
import pytest

@pytest.mark.dependency()
@pytest.mark.parametrize("n", range(2))
def test_export(n): pass

class TestModel:
    @pytest.mark.dependency()
    def test_save(self): pass
    @pytest.mark.dependency(depends=["test_save"], scope="class")
    def test_load(self): assert False

@pytest.mark.dependency(depends=["test_export[0]", "test_export[1]"])
def test_reload(): assert False
"""


@pytest.mark.sampled
def test_a_case_that_depends_on_another_runs_and_fails(machine, plugins, run_shards):
    plugins("pytest_dependency")
    machine.write("test_chain.py", CHAINS)
    assert 1 in [result.returncode for result in run_shards(3, "pytest")]
    by_outcome = defaultdict(list)
    for case, outcome in (pair for file in machine.cwd.glob("r-*") for pair in outcomes_in(file)):
        by_outcome[outcome].append(case.rpartition(".")[2])
    assert sorted(by_outcome["failure"]) == ["test_load", "test_reload"]
    assert "skipped" not in by_outcome


@pytest.mark.parametrize(
    ("imported", "words"),
    [
        ("from pytest_dependency import depends", "a real bug"),
        ("from helper import needs as depends", "in another shard"),
    ],
)
def test_a_dependency_that_is_declared_as_the_case_runs_is_no_silent_skip(
    machine, plugins, imported, words
):
    plugins("pytest_dependency")
    machine.write("helper.py", "import pytest_dependency as p\ndef needs(*a): p.depends(*a)")
    machine.write(
        "test_chain.py",
        f"""
        import pytest
        {imported}
        @pytest.mark.dependency()
        def test_export(): pass
        def test_reload(request):
            depends(request, ["test_export"])
            raise RuntimeError("a real " + "bug")
        """,
    )
    result = machine.run("exec", "--shards=2", "--", "pytest")
    assert (result.returncode, words in result.stdout) == (1, True)
