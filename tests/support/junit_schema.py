"""What the schema of pytest's own JUnit files (Jenkins xUnit's junit-10.xsd) allows."""

from xml.etree import ElementTree

COUNTS = {"name", "tests", "failures", "errors"}
RESULTS = ("skipped", "error", "failure")
# By tag: the attributes that it must have, the others that it may have, and its children.
RULES = {
    "testsuites": (set(), {*COUNTS, "time"}, {"testsuite"}),
    "testsuite": (COUNTS, {"time", "skipped", "timestamp", "hostname"}, {"properties", "testcase"}),
    "testcase": ({"name"}, {"time", "classname"}, {*RESULTS, "flakyFailure", "system-out"}),
    "flakyFailure": ({"type"}, {"message"}, {"stackTrace"}),
    "properties": (set(), set(), {"property"}),
    "property": ({"name", "value"}, set(), set()),
    **dict.fromkeys(RESULTS, (set(), {"type", "message"}, set())),
    **dict.fromkeys(("system-out", "stackTrace"), (set(), set(), set())),
}


def parse_valid(path):
    root = ElementTree.parse(path).getroot()
    for element in root.iter():
        required, optional, children = RULES[element.tag]
        assert required <= element.attrib.keys() <= required | optional, element.attrib
        assert {child.tag for child in element} <= children, element.tag
    return root
