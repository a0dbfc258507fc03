"""Generated suites have the same outcome for each case, sharded and whole."""

import json
import random

import pytest

from support.suites import outcomes_in

HEADER = """
import pytest

state = set()

@pytest.fixture(scope="module", params={params})
def model(request): return request.param

@pytest.fixture(scope="class")
def per_class(): yield

@pytest.fixture(scope="module")
def broken(): raise RuntimeError

@pytest.fixture
def leaky():
    yield
    raise RuntimeError
"""
BODIES = ["pass"] * 5 + ["assert False", "pytest.skip()", "pytest.xfail()"]
FIXTURES = ["", "", "model", "model", "per_class", "broken", "leaky"]
MARKS = [
    *[""] * 4,
    "parametrize('n', range(5))",
    "parametrize('n', list({('a', 1), ('b', 2), ('c', 3)}))",
    "skip",
    "xfail(strict=True)",
]
# A pair whose second case passes or fails only if the first has run in its process.
PAIRS = [
    ("xdist_group('{name}')", "xdist_group('{name}')"),
    ("dependency(name='{name}')", "dependency(depends=['{name}'], scope='session')"),
    ("filterwarnings('default')", "order(after='test_{name}_first')"),
    ("order(1)", "order(2)"),
]


def case(name, mark, fixture, body, indent=""):
    arguments = ["self" if indent else "", fixture, "n" if "parametrize" in mark else ""]
    lines = [f"@pytest.mark.{mark}"] if mark else []
    lines.append(f"def test_{name}({', '.join(filter(None, arguments))}): {body}")
    return "".join(f"{indent}{line}\n" for line in lines)


def generate_file(chance, file):
    def cases(count, indent=""):
        choices = (MARKS, FIXTURES, BODIES)
        return "".join(case(n, *map(chance.choice, choices), indent) for n in range(count))

    firsts = seconds = ""
    for n in range(chance.randint(0, 3)):
        name = f"{file}{n}"
        first, second = (mark.format(name=name) for mark in chance.choice(PAIRS))
        firsts += case(f"{name}_first", first, "", f"state.add('{name}')")
        relation = chance.choice(["in", "not in"])
        seconds += case(f"{name}_second", second, "", f"assert '{name}' {relation} state")
    text = HEADER.format(params=chance.choice([[0], [0, 1]])) + firsts + cases(chance.randint(1, 6))
    for n in range(chance.randint(0, 2)):
        text += f"class Test{n}:\n" + cases(chance.randint(1, 8), "    ")
    return text + seconds


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled
def test_each_case_has_the_same_outcome(machine, plugins, seed):
    plugins("pytest_dependency", "pytest_order.plugin")
    chance = random.Random(seed)
    for file in "abcd"[: chance.randint(1, 4)]:
        machine.write(f"test_{file}.py", generate_file(chance, file))
    command = [
        "pytest",
        "--tb=no",
        "--accelshard-shard-by",
        chance.choice(["auto", "auto", "case", "class"]),
    ]
    record = [
        "--junitxml=whole.xml",
        "--accelshard-store-durations",
        "--accelshard-durations=d.json",
    ]
    whole = machine.call(*command, *record, "--cache-clear")
    failures = machine.cwd / ".pytest_cache/v/cache/lastfailed"
    expected_failures = json.loads(failures.read_text())
    failures.unlink()
    names = json.loads((machine.cwd / "d.json").read_text())
    durations = {
        name: chance.lognormvariate(0, 1.5) for name in names if seed % 3 and chance.random() < 0.9
    }
    machine.write(".accelshard-durations.json", json.dumps(durations))

    total = chance.randint(2, 5)
    runs = [[f"--shards={total}"]] if seed % 2 else [[f"--shard={n}/{total}"] for n in range(total)]
    statuses = [
        machine.run("exec", *run, "--junit-xml=r{shard}.xml", "--", *command).returncode
        for run in runs
    ]

    expected = outcomes_in(machine.cwd / "whole.xml")
    assert len(expected) >= len(names) > 0
    assert (
        sorted(pair for n in range(total) for pair in outcomes_in(machine.cwd / f"r{n}.xml"))
        == expected
    )
    assert max(statuses) == whole.returncode
    # pytest itself forgets a strict xfail that passed, if its teardown then fails.
    assert json.loads(failures.read_text()).keys() >= expected_failures.keys()
