"""Small suites whose cases say when they run."""

import re
from xml.etree import ElementTree

PYTEST_CASES = sorted(
    [f"test_plain[{n}]" for n in range(5)] + ["TestSort.test_radix", "TestSort.test_merge"]
)
PYTEST_SUITE = """
import os, pytest

def ran(name):
    with open(os.environ.get("RAN", "/dev/stdout"), "a") as log:
        print("\\nran", name, file=log)

@pytest.mark.parametrize("n", range(5))
def test_plain(n):
    ran(f"test_plain[{n}]")

class TestSort:
    def test_radix(self):
        ran("TestSort.test_radix")

    def test_merge(self):
        ran("TestSort.test_merge")
"""
GOOGLETEST_CASES = sorted(
    ["SortingTest.Radix", "SortingTest.Merge", "ScanTest.Sum", "ScanTest.Max", "CopyTest.Peer"]
)
ABSLTEST_CASES = ["ScanTest.test_sum", "SortingTest.test_merge", "SortingTest.test_radix"]
ABSLTEST_SUITE = """
from absl.testing import absltest

class Case(absltest.TestCase):
    def setUp(self):
        print("ran", self.id().removeprefix("__main__."))

class SortingTest(Case):
    def test_radix(self): pass
    def test_merge(self): pass

class ScanTest(Case):
    def test_sum(self): pass

absltest.main()
"""


def cases_in(output):
    """Each case as often as it ran."""
    return sorted(re.findall(r"^ran (\S+)$", output, re.MULTILINE))


def outcomes_in(junit_file):
    """Sorted pairs of a case's dotted name and passed, failure, error or skipped."""
    found = []
    for case in ElementTree.parse(junit_file).iter("testcase"):
        tags = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        found.append((f"{case.get('classname')}.{case.get('name')}", "+".join(tags) or "passed"))
    return sorted(found)
