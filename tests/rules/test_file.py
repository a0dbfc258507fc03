"""accelshard.toml, as people write it and as they get it wrong."""

import json

import pytest

from support.machine import assert_refused

CLEAN = """
[[exclude]]
targets = ["//tests:sort_test"]
when = { vendor = "amd", arch = "gfx90a" }
reason = "radix sort miscompiles"
"""
LISTED = [{"targets": ["//tests:sort_test"], "cases": [], "reason": "radix sort miscompiles"}]


def listed(machine, spec="1xmi210"):
    return json.loads(machine.ok("exclusions", "--json", "--simulate", spec))["exclusions"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("exclude", "Exclude").replace("reason", "REASON").replace("amd", "AMD"),
        CLEAN.replace('"gfx90a"', '[" GFX90A "]').replace(
            '["//tests:sort_test"]', '"@//tests:sort_test "'
        ),
    ],
)
def test_the_file_reads_the_same_however_it_was_typed(machine, text):
    (machine.cwd / "accelshard.toml").write_bytes(text.encode())
    assert listed(machine) == LISTED


def test_exclusions_are_listed_only_where_they_hold(machine):
    machine.write("accelshard.toml", CLEAN)
    assert listed(machine, "1xmi300x") == listed(machine, "1xh100") == []
    machine.simulate("1xmi210")
    assert "radix sort miscompiles" in machine.ok("exclusions")
    assert machine.ok("exclusions", "--patterns") == "-//tests:sort_test\n"


def test_the_nearest_configuration_upward_is_used(machine):
    machine.write("pyproject.toml", CLEAN.replace("exclude", "tool.accelshard.exclude"))
    machine.cwd = machine.write("a/b/pyproject.toml", "[tool]\nother = 1").parent
    assert listed(machine) == LISTED


def test_no_file_is_read_inside_a_bazel_test(machine):
    machine.write("accelshard.toml", "not TOML")
    machine.ok("/bin/true", BAZEL_TEST="1")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("slots = 3", "unknown key 'slots'"),
        ("jobs = 0", "jobs: '0'"),
        ("slots-per-device = true", "slots-per-device: 'True'"),
        ("jobs = 1\nJobs = 2", "given twice"),
        ("tags = ['a b']", "tags: 'a b'"),
        ("jobs = ", "not valid TOML"),
        ("need = 3", "expected a table"),
        ("[[need]]\ngpus = 2", "give targets"),
        ("[[need]]\ntargets = ['tests:a']\ngpus = 2", "number 1: targets: 'tests:a'"),
        ("[[need]]\ntargets = ['//a']\nmemory = 10", "memory: '10'"),
        ("[[need]]\ntargets = '//a'\ncases = 'A.b'\ngpus = 2", "in separate needs"),
        ("[[need]]\nmarkers = 'gpu_2 or gpu_4'\ngpus = 2", "one marker's name"),
        ("[[exclude]]\ncases = ['A.b']", "reason is missing"),
        ("[[exclude]]\nreason = 'r'", "give targets, cases or both"),
        ("[[exclude]]\ntargets = ['//a']\ncases = []\nreason = 'r'", "cases: give one or more"),
        ("[[exclude]]\ntargets = ['//a:b*']\nreason = 'r'", "Bazel cannot leave out"),
        ("[[exclude]]\ncases = ['A.b:C.d']\nreason = 'r'", "one Class.method glob"),
        ("[[exclude]]\ncases = ['A.b|C.d']\nreason = 'r'", "is a regular expression"),
        (CLEAN.replace("amd", "ati"), "when.vendor: 'ati'"),
        (CLEAN.replace("gfx90a", "mi210"), "when.arch: 'mi210'"),
        (CLEAN.replace("arch", "model"), "when: unknown key 'model'"),
        ("# caf\udce9", "not UTF-8"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(machine, text, words):
    (machine.cwd / "accelshard.toml").write_text(text, errors="surrogateescape")
    assert_refused(machine.run("/bin/echo"), "accelshard.toml: ", words)


def test_rules_past_100_kb_are_refused(machine):
    cases = json.dumps([f"Suite.Case{number:05}" for number in range(7000)])
    machine.write("accelshard.toml", f"[[exclude]]\ncases = {cases}\nreason = 'r'")
    for arguments in (["bazelrc"], ["/bin/echo"]):
        assert_refused(machine.run(*arguments), "limit of 100 KB")


@pytest.mark.parametrize(
    ("target", "mask"),
    [
        ("//tests/collective:a", "0,1"),
        ("@@//tests/collective/deep:a", "0,1"),
        ("//tests:psum_big", "0,1"),
        ("//tests:psum_huge", "0,1,2"),
        ("@@xla+//lib:lib", "0,1"),
        ("//tests/collectives:a", "0"),
        ("//lib:lib", "0"),
    ],
)
def test_a_need_is_matched_on_the_target_and_a_later_one_wins(machine, target, mask):
    machine.simulate("4xh100").write(
        "accelshard.toml",
        """
        [[need]]
        targets = ["//tests/collective/...", "//tests:psum_*", "@xla//lib"]
        gpus = 2
        [[need]]
        targets = ["//tests:psum_huge"]
        gpus = 3
        """,
    )
    assert machine.mask(TEST_TARGET=target) == mask
    assert machine.mask(TEST_TARGET=target, ACCELSHARD_GPUS="1") == "0"
