"""--strict-memory outside the two front ends, and PyTorch's cap."""

from xml.etree import ElementTree

import pytest

from support.machine import assert_refused

CAP = "per_process_memory_fraction:0.25"
STRICT = ("--strict-memory", "--memory=4GiB")


@pytest.mark.parametrize(
    ("options", "mib", "status"),
    [
        (STRICT, 4096, 0),
        (STRICT, 4097, 1),
        (("--strict-memory", "--memory=25%"), 4097, 1),
        (("--measure", "--memory=4GiB"), 5000, 0),
        (("--measure", "--strict-memory"), 5000, 0),
        (("--exclusive", *STRICT), 5000, 1),
    ],
)
def test_only_a_stated_size_is_enforced_and_only_on_request(gpus, machine, options, mib, status):
    result = machine.run("exec", *options, "--", *gpus.program(f"allocate({mib}); seen()"))
    assert result.returncode == machine.runs()[0]["status"] == status
    assert ("over the 4.0 GiB that it states" in result.stderr) == bool(status)


def test_a_test_that_failed_keeps_its_own_status(gpus, machine):
    command = gpus.program("allocate(5000); seen(); sys.exit(9)")
    assert machine.run("exec", *STRICT, "--", *command).returncode == 9


def test_the_tests_own_report_gains_the_failure(gpus, machine):
    report = machine.write("r.xml", '<testsuite tests="1"><testcase name="own"/></testsuite>')
    command = gpus.program("allocate(5000); seen()")
    machine.run("exec", *STRICT, "--", *command, XML_OUTPUT_FILE=str(report))
    cases = ElementTree.parse(report).iter("testcase")
    assert [(case.get("name"), len(case)) for case in cases] == [("own", 0), ("--strict-memory", 1)]


def test_an_exclusive_test_gets_its_caps_only_when_it_is_held_to_them(gpus, machine):
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" in machine.environment("--exclusive", *STRICT)
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in machine.environment("--exclusive", STRICT[1])


def test_the_variable_serves_the_short_form_and_the_plugin(gpus, suite, machine):
    variables = {"ACCELSHARD_STRICT_MEMORY": "TRUE", "ACCELSHARD_MEMORY": "1G"}
    assert machine.run(*gpus.program("allocate(2000); seen()"), **variables).returncode == 1
    suite.load("accelshard")
    suite.write("import vram\ndef test_it():\n    vram.allocate(2000); vram.seen()")
    result = machine.call("pytest", "--accelshard", **variables)
    assert (result.returncode, "over the 1.0 GiB that it states" in result.stderr) == (1, True)
    assert (
        machine.call("pytest", "--accelshard", **variables | {"ACCELSHARD_MEMORY": "2G"}).returncode
        == 0
    )


@pytest.mark.parametrize("name", ["ACCELSHARD_STRICT_MEMORY", "ACCELSHARD_MEASURE"])
def test_a_bad_value_is_refused(machine, name):
    assert_refused(machine.run("exec", "--", "true", **{name: "4GiB"}), name, "1 or 0")


@pytest.mark.parametrize(
    ("users", "expected"),
    [
        (None, CAP),
        ("", CAP),
        ("expandable_segments:True", f"expandable_segments:True,{CAP}"),
        (" max_split_size_mb:128, ", f"max_split_size_mb:128,{CAP}"),
        ("per_process_memory_fraction:0.1", "per_process_memory_fraction:0.1"),
    ],
)
def test_pytorchs_cap_joins_the_users_settings(gpus, machine, users, expected):
    variables = {} if users is None else {"PYTORCH_ALLOC_CONF": users}
    assert machine.environment(*STRICT, **variables)["PYTORCH_ALLOC_CONF"] == expected


@pytest.mark.parametrize("options", [["--memory=4GiB"], ["--strict-memory"]])
def test_pytorch_has_no_cap_otherwise(gpus, machine, options):
    assert "PYTORCH_ALLOC_CONF" not in machine.environment(*options)


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"])
def test_a_variable_that_would_hide_the_cap_is_left_alone_with_a_warning(gpus, machine, name):
    result = machine.run("exec", *STRICT, "--", "env", **{name: "expandable_segments:True"})
    assert [line for line in result.stdout.splitlines() if line.startswith("PYTORCH")] == [
        f"{name}=expandable_segments:True"
    ]
    assert f"PyTorch gets no cap, since {name} is set" in result.stderr
