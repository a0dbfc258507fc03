"""Bazel's own py_test, cc_test and sh_test, with their real stubs and runfiles."""

import shutil
from pathlib import Path

import pytest

from support import bazel, pythons, suites
from support.bazel import Outcome
from support.machine import ACCELSHARD
from support.suites import cases_in

pytestmark = [
    pytest.mark.every_bazel,
    pytest.mark.parametrize("bazel_version", [bazel.NATIVE_VERSION], indirect=True),
]

CALL_PYTEST = """
if __name__ == "__main__":
    raise SystemExit(pytest.main(["-s", "-W", "error", __file__]))
"""

THREE_RULES = """
load("@accelshard//bazel:defs.bzl", "accelerator_test")

GTEST = ["-lgtest_main", "-lgtest", "-pthread"]

accelerator_test(cc_test, name = "cc", srcs = ["sort_test.cc"], linkopts = GTEST, shard_count = 2)
accelerator_test(py_test, name = "py", srcs = ["suite.py"], main = "suite.py", shard_count = 3)
accelerator_test(sh_test, name = "sh_pair", srcs = ["mask.sh"], gpus = 2)
accelerator_test(sh_test, name = "sh_too_wide", srcs = ["mask.sh"], gpus = 4)
sh_test(name = "sh", srcs = ["mask.sh"], tags = ["gpu"])
sh_test(name = "sh_tagged", srcs = ["mask.sh"], tags = ["multi_gpu"])
py_test(name = "py_tagged", tags = ["multi_gpu"], srcs = ["suite.py"], main = "suite.py")
"""

USES_THE_PLUGIN = """
import pytest

@pytest.mark.accelerator(gpus=2)
def test_pair():
    raise AssertionError("one device was leased")

def test_fixture(accelerators):
    assert [device.vendor for device in accelerators] == ["nvidia"]
"""


@pytest.fixture
def native(workspace, machine):
    workspace.use_native_rules(pythons.without_accelshard(machine, workspace.path / "venv"))
    machine.write(".bazelignore", "venv")
    return workspace


@pytest.fixture
def project(native, machine, googletest):
    """Asks for `googletest` only to learn that it and a compiler are installed."""
    shutil.copy(Path(suites.__file__).with_name("sort_test.cc"), native.path)
    machine.write("suite.py", suites.PYTEST_SUITE + CALL_PYTEST)
    machine.write("mask.sh", '#!/bin/sh\necho "mask=$CUDA_VISIBLE_DEVICES"', 0o755)
    machine.write("BUILD.bazel", THREE_RULES)
    machine.write(
        "accelshard.toml",
        """
        [[exclude]]
        targets = ["//:cc", "//:py"]
        cases = ["*Radix", "*radix"]
        reason = "miscompiles"
        """,
    )
    machine.simulate("2xh100")
    return native


def outcomes(workspace, name):
    """For each case in the XML, the reason that it was skipped, or None."""
    return {
        case.get("name"): next((skip.get("message") for skip in case.iter("skipped")), None)
        for case in workspace.reported_cases(name)
    }


def assert_each_ran_as_declared(project):
    for name, cases in (("cc", suites.GOOGLETEST_CASES), ("py", suites.PYTEST_CASES)):
        assert cases_in(project.log(name)) == [c for c in cases if "radix" not in c.lower()]
    assert len(project.reported_cases("cc")) == len(suites.GOOGLETEST_CASES) - 1
    assert len(project.reported_cases("py")) == len(suites.PYTEST_CASES)
    assert "miscompiles" in outcomes(project, "py")["test_radix"]
    assert cases_in(project.log("py_tagged")) == suites.PYTEST_CASES
    assert project.mask("sh") in ("0", "1")
    assert project.mask("sh_pair") == project.mask("sh_tagged") == "0,1"


def test_the_configs_check_sees_each_rules_env(project, machine):
    rules = {"cc": '["sort_test.cc"], linkopts = GTEST', "py": '["suite.py"], main = "suite.py"'}
    need = "gpus = 2, resource_tag = True"
    wide = [
        f'accelerator_test({kind}_test, "{kind}_wide", srcs = {srcs}, {need})'
        for kind, srcs in (rules | {"sh": '["mask.sh"]'}).items()
    ]
    machine.write("BUILD.bazel", "\n".join([THREE_RULES, *wide]))
    project.generate()
    labels = ["//:cc_wide", "//:py_wide", "//:sh_wide"]
    assert len(project.passes("--config=mixed_gpu", *labels)) == 3
    assert "is tagged" in project.bazel("test", "--config=mixed_gpu", "//:sh_tagged").output


def test_one_command_runs_all_three_rules(project, machine):
    outcome = Outcome(machine.run("bazel", "test", "--test_output=errors", "//..."))
    assert outcome.status == 0, outcome.output
    assert outcome.named("PASSED") == {"cc", "py", "py_tagged", "sh", "sh_pair", "sh_tagged"}
    assert_each_ran_as_declared(project)


def test_generated_configs_run_all_three_rules(project):
    project.generate()
    assert project.passes("--config=single_gpu", "//...") == {"cc", "py", "sh"}
    assert project.passes("--config=multi_gpu", "//...") == {"py_tagged", "sh_pair", "sh_tagged"}
    assert_each_ran_as_declared(project)


@pytest.mark.parametrize("wrapper", [ACCELSHARD, "@accelshard"], ids=["installed", "module"])
def test_a_plain_py_test_that_calls_pytest_gets_the_plugin(native, machine, wrapper):
    machine.write("uses.py", USES_THE_PLUGIN + CALL_PYTEST)
    machine.write("no_pytest.py", "import sys\nassert 'accelshard' not in sys.modules")
    machine.write(
        "BUILD.bazel",
        '[py_test(name = name, srcs = [name + ".py"]) for name in ("uses", "no_pytest")]',
    )
    names = [name for name in machine.simulate("1xh100").env if name.startswith("ACCELSHARD_")]
    flags = [f"--run_under={wrapper}", *(f"--test_env={name}" for name in names)]
    assert native.passes(*flags, "//...") == {"uses", "no_pytest"}
    cases = outcomes(native, "uses")
    assert "needs 2 devices" in cases.pop("test_pair")
    assert cases == {"test_fixture": None}


def test_a_py_test_whose_case_exits_with_0_fails(native, machine):
    machine.write("exits.py", "import os, pytest\ndef test_it(): os._exit(0)" + CALL_PYTEST)
    machine.simulate("1xh100").write("BUILD.bazel", 'py_test(name = "exits", srcs = ["exits.py"])')
    assert native.passes("//:exits") == {"exits"}
    native.generate()
    assert native.bazel("test", "--config=single_gpu", "//:exits").named("FAILED") == {"exits"}
    assert "before its cases had run" in native.log("exits")
