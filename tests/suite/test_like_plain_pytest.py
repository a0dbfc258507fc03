"""Generated suites that know nothing of accelshard, case by case against plain pytest."""

import random
import xml.etree.ElementTree as ET

import pytest

# The ways in which real suites ask for NEED devices. A case's body is BODY.
IDIOMS = [
    "def test_NAME(): BODY",
    "@pytest.mark.skipif(COUNT < NEED, reason='too few')\ndef test_NAME(): BODY",
    "@pytest.mark.skipif('COUNT < NEED', reason='too few')\ndef test_NAME(): BODY",
    "class TestNAME(unittest.TestCase):\n"
    "    @unittest.skipUnless(COUNT >= NEED, 'too few')\n    def test_it(self): BODY",
    "class TestNAME(unittest.TestCase):\n    @classmethod\n    def setUpClass(cls):\n"
    "        if COUNT < NEED: raise unittest.SkipTest('too few')\n    def test_it(self): BODY",
    "def test_NAME():\n    if COUNT < NEED: pytest.skip('too few')\n    BODY",
    "def test_NAME():\n    if COUNT < NEED: pytest.xfail('too few')\n    BODY",
    "@pytest.mark.xfail(COUNT < NEED, reason='too few')\n"
    "def test_NAME(): assert COUNT >= NEED; BODY",
    "@pytest.mark.xfail('COUNT < NEED', reason='too few')\n"
    "def test_NAME(): assert COUNT >= NEED; BODY",
    "class TestNAME:\n    sizes = [1, min(COUNT, NEED)]\n"
    "    def test_it(self): assert self.sizes[1] == min(NEED, 4); BODY",
    "@pytest.fixture(scope='module')\ndef mesh_NAME():\n"
    "    if COUNT < NEED: pytest.skip('too few')\ndef test_NAME(mesh_NAME): BODY",
    "def test_NAME():\n"  # a child rank
    "    ranks = 'test $(echo $CUDA_VISIBLE_DEVICES | tr , \" \" | wc -w) -ge NEED'\n"
    "    if subprocess.call(ranks, shell=True): raise unittest.SkipTest('too few')\n    BODY",
    "@pytest.mark.world_size(NEED)\ndef test_NAME(): BODY",
    "class TestNAME:\n    world_size = NEED\n    def test_it(self): BODY",
    "@pytest.mark.dropped_below(NEED)\ndef test_NAME(): BODY",
    "@pytest.mark.parametrize('ranks', range(1, min(COUNT, NEED) + 1))\ndef test_NAME(ranks): BODY",
    "@pytest.mark.parametrize('ranks', [NEED] * (COUNT >= NEED))\ndef test_NAME(ranks): BODY",
    "@pytest.mark.parametrize('mesh', [(COUNT, 1)])\ndef test_NAME(mesh): assert mesh[0] > 1; BODY",
    "if COUNT >= NEED:\n    def test_NAME(): BODY",
    "@pytest.mark.skipif(COUNT * 80 < NEED * 60, reason='needs more memory in all')\n"
    "def test_NAME(): BODY",
    "def test_NAME():\n    if IS_SHARED: pytest.skip('under 70 GiB are free')\n    BODY",
    "@pytest.mark.dependency()\ndef test_NAME_first(): pass\n"
    "@pytest.mark.dependency(depends=['test_NAME_first'])\n"
    "@pytest.mark.skipif(COUNT < NEED, reason='too few')\ndef test_NAME(): BODY",
]
# And for a whole file, whose name the conftest reads too.
FILES = {
    "plain": "",
    "skips": "if COUNT < NEED: pytest.skip('too few', allow_module_level=True)",
    "marked": "pytestmark = pytest.mark.skipif(COUNT < NEED, reason='too few')",
    "ignored": "",
    "fails": "assert COUNT >= min(NEED, 4)",
}
HEADER = """
import os, subprocess, time, unittest, pytest
COUNT = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
IS_SHARED = "XLA_PYTHON_CLIENT_PREALLOCATE" in os.environ
"""
CONFTEST = """
collect_ignore_glob = ["test_ignored*"] * (COUNT < 2)
time.sleep(SECONDS_TO_IMPORT)

def pytest_collection_modifyitems(items):
    for item in list(items):
        if (mark := item.get_closest_marker("dropped_below")) and COUNT < mark.args[0]:
            items.remove(item)
        if (mark := item.get_closest_marker("world_size")) and COUNT < mark.args[0]:
            item.add_marker(pytest.mark.skip(reason="too few"))

def pytest_runtest_setup(item):
    if COUNT < getattr(item.cls, "world_size", 0): pytest.skip("too few")
"""


def generate(machine, seed):
    """Every suite has every idiom. One that is slow to start has its collection remembered."""
    draw = random.Random(seed)
    slow = 0.55 * (seed % 2)
    machine.write("conftest.py", HEADER + CONFTEST.replace("SECONDS_TO_IMPORT", str(slow)))
    machine.write("pytest.ini", "[pytest]\nmarkers =\n world_size\n dropped_below")
    texts = {name: [top.replace("NEED", draw.choice("2348"))] for name, top in FILES.items()}
    homes = ["plain"] * len(IDIOMS) + draw.choices(list(FILES), k=len(IDIOMS))
    for number, (idiom, home) in enumerate(zip(IDIOMS * 2, homes, strict=True)):
        need = draw.choice("234" if number < len(IDIOMS) else "1248")
        body = draw.choice(["pass", "pass", "assert False", "pytest.skip('not here')"])
        case = idiom.replace("NAME", f"N{number}").replace("NEED", need).replace("BODY", body)
        texts[home].insert(draw.randint(1, len(texts[home])), case)
    for name, parts in texts.items():
        machine.write(f"test_{name}.py", "\n".join([HEADER, *parts]))


def outcomes(machine):
    cases = ET.parse(machine.cwd / "r.xml").iter("testcase")
    return sorted(
        (case.get("classname"), case.get("name"), [part.tag for part in case]) for case in cases
    )


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.sampled
def test_each_case_has_plain_pytests_outcome(suite, machine, seed):
    machine.simulate("4xh100", slots=4)
    machine.env["ACCELSHARD_ESTIMATES"] = "estimates.json"
    suite.load("dependency")
    generate(machine, seed)
    plain = machine.call("pytest", "--junitxml=r.xml", CUDA_VISIBLE_DEVICES="0,1,2,3")
    expected = outcomes(machine)
    assert len(expected) > len(IDIOMS), plain.stdout

    for _ in ("first", "second"):
        suite.run("-n", "2", status=plain.returncode)
        assert outcomes(machine) == expected
        found = []
        for shard in ("0/2", "1/2"):
            estimates = f"shard-{shard[0]}.json"
            options = "-n1", f"--shard={shard}", "--junitxml=r.xml"
            assert machine.run("pytest", *options, ACCELSHARD_ESTIMATES=estimates).returncode < 2
            # Every shard reports a module that skips itself.
            found += [case for case in outcomes(machine) if case[0] or case not in found]
        assert sorted(found) == expected
