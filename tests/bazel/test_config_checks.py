"""What the generated configs refuse, and what they say of the tests that they leave out."""

import re
import shutil

import pytest

from accelshard.needs import ALL, Need
from accelshard.needs.tags import implied_need, known_tags

from support.machine import assert_refused

SINGLE, MULTI, MIXED = (f"--config={name}_gpu" for name in ("single", "multi", "mixed"))
OWN_FILTER = "--test_tag_filters=-slow"


def refused(workspace, *arguments):
    """The tests that a run names as short of devices. It must fail if there are any."""
    outcome = workspace.bazel("test", "--keep_going", *arguments)
    names = set(re.findall(r"^accelshard: //:(\S+) is tagged", outcome.output, re.MULTILINE))
    assert outcome.status == (1 if names else 0), outcome.output
    return names


@pytest.mark.every_bazel
def test_no_config_gives_a_test_fewer_devices_than_its_tags_ask_for(workspace, machine):
    workspace.build_file(
        """test("one", tags = ["gpu"])
        test("three", tags = ["requires-gpu-sm90:3"])
        test("twelve", tags = ["requires-gpu-nvidia:12", "multi_gpu"])
        test("odd", tags = ["requires-gpu-nvidia:11"])
        test("multi", tags = ["multiaccelerator"])
        test("on_cpu", tags = ["multiaccelerator", "jax_test_cpu"])
        test("ruled", tags = ["multi_gpu"])
        attrs_test("stated", gpus = 2)"""
    )
    machine.simulate("4xh100").write("accelshard.toml", "need = {targets = '//:r*d', gpus = 2}")
    workspace.generate()
    assert refused(workspace, SINGLE, "//...") == {"odd"}
    assert refused(workspace, MULTI, "//...") == {"twelve"}
    assert workspace.mask("three") == "0,1,2,3"
    wide = {"three", "twelve", "odd", "multi"}
    assert refused(workspace, MIXED, "//...") == wide
    assert refused(workspace, SINGLE, OWN_FILTER, "//...") == wide
    assert refused(workspace, "--config=cpu", OWN_FILTER, "//...") == wide | {"one"}
    lowered = refused(workspace, MULTI, "--test_env=ACCELSHARD_GPUS=2", "//...")
    assert lowered == {"three", "twelve"}
    assert refused(workspace, SINGLE, MULTI, "//:three") == set()  # the last config holds


@pytest.mark.every_bazel
def test_a_result_in_a_cache_does_not_get_a_test_past_the_check(workspace, machine):
    arguments = [SINGLE, OWN_FILTER, f"--disk_cache={machine.folder / 'disk'}", "//:t"]
    workspace.build_file('test("t")')
    workspace.generate("--simulate=2xh100")
    workspace.passes(*arguments)
    workspace.build_file('test("t", tags = ["multi_gpu"])')
    outcome = workspace.bazel("test", *arguments)
    assert outcome.status == 1
    assert "//:t is tagged multi_gpu, but --config=single_gpu would give it 1" in outcome.output
    assert workspace.drives(*arguments).named("PASSED") == {"t"}
    assert workspace.mask("t") == "0,1"


def test_all_devices_are_too_few_on_a_host_with_one(workspace):
    workspace.build_file('attrs_test("t", gpus = "all")')
    workspace.generate("--simulate=1xh100")
    assert refused(workspace, MIXED, OWN_FILTER, "//...") == {"t"}


@pytest.mark.every_bazel
def test_a_filtered_test_can_be_built_and_queried_but_not_run(workspace):
    workspace.build_file('test("one")\ntest("multi", tags = ["multi_gpu"])')
    workspace.generate("--simulate=1xh100")
    assert workspace.bazel("build", SINGLE, "//...").status == 0
    assert workspace.bazel("cquery", SINGLE, "//...").status == 0
    assert "//:multi is tagged multi_gpu" in workspace.bazel("run", SINGLE, "//:multi").output
    arguments = [SINGLE, "--nobuild_tests_only", "//..."]
    [entry] = re.findall(r"add (\S+) to --build_tag", workspace.bazel("test", *arguments).output)
    assert workspace.passes(f"--build_tag_filters={entry}", *arguments) == {"one"}


def test_starlark_reads_tags_as_python_does(workspace, machine):
    tags = [*known_tags(), "requires-gpu:0", "requires-gpu:x", "requires-gpu-sm90:31", "gpu:2"]
    cases = [[tag, *more] for tag in tags for more in ([], ["no_gpu"], ["multi_gpu", "no_gpu"])]
    counts = [implied_need(case, Need(gpus=ALL)).gpus or 0 for case in cases]
    expected = ["all" if count == ALL else count for count in counts]
    machine.write(
        "BUILD.bazel",
        f"""
        load("@accelshard//:accelshard/bazel/configs/tags.bzl", "devices_asked")
        [fail(c) for c, count in zip({cases}, {expected}) if devices_asked(c)[0] != count]
        filegroup(name = "agreed")
        """,
    )
    outcome = workspace.bazel("query", "//:agreed")
    assert outcome.status == 0, outcome.output


def test_a_need_covers_the_same_tests_for_the_check_as_for_the_wrapper(workspace, machine):
    workspace.build_file('exports_files(["test.sh"])')
    for package in ("a", "a/b", "ab", "c"):
        machine.write(
            f"{package}/BUILD",
            'load("//:macros.bzl", "test")\n'
            '[test(name, src = "//:test.sh", tags = ["multi_gpu"]) for name in ("x_y", "x")]',
        )
    machine.write(
        "accelshard.toml",
        """need = [
            {targets = ['//a/...', '//c:x*y', '//ab:x'], gpus = 2, memory = '1%'},
            {targets = '//a/b:x', gpus = 'all'},
        ]""",
    )
    workspace.generate("--simulate=2xh100")
    output = workspace.bazel("test", "-k", SINGLE, OWN_FILTER, "//...").output
    on_one = {run["label"] for run in machine.runs() if len(run["devices"]) == 1}
    assert set(re.findall(r"(\S+) is tagged", output)) == on_one == {"//ab:x_y", "//c:x"}
    workspace.generate("--simulate=1xh100")  # the later need wins, and all is now too few
    output = workspace.bazel("test", "-k", SINGLE, OWN_FILTER, "//a/...").output
    assert re.findall(r"(\S+) is tagged", output) == ["//a/b:x"]


@pytest.mark.every_bazel
@pytest.mark.parametrize("options", [[], ["--remote"]], ids=["installed", "module"])
@pytest.mark.sampled
def test_a_stale_file_fails_with_the_command_that_mends_it(workspace, machine, options):
    workspace.build_file('test("t")')
    machine.simulate("2xh100")
    machine.write("accelshard.bazelrc", machine.ok("bazelrc", "--tags=-it's", *options))
    names = [f"--test_env={name}" for name in machine.env if name.startswith("ACCELSHARD_")]
    rule = "[[tool.accelshard.exclude]]\ntargets = '//:t'\nwhen.vendor = 'amd'\nreason = 'r'\n"
    for file, text, is_stale in (
        ("pyproject.toml", "[project]\nname = 'mine'", False),
        ("pyproject.toml", rule, True),
        ("pyproject.toml", f"# why\n{rule}[[tool.accelshard.need]]\ncases='a'\ngpus=2", False),
        ("accelshard.toml", "need = {targets = '//:t', gpus = 2}", True),
        ("accelshard.toml", None, True),
    ):
        workspace.passes(SINGLE, *names, "//:t")  # which is then cached
        machine.write(file, text) if text else (workspace.path / file).unlink()
        outcome = workspace.bazel("test", SINGLE, *names, "//:t")
        assert outcome.status == is_stale, outcome.output
        if is_stale:
            [command] = re.findall("is stale against .*; run `(.*)`", outcome.output)
            assert machine.call("sh", "-c", command).returncode == 0
    workspace.passes(SINGLE, *names, "//:t")
    machine.write("accelshard.toml", "job = 1")
    assert "unknown key 'job'" in workspace.bazel("test", SINGLE, *names, "//:t").output


@pytest.mark.parametrize("options", [[], ["--remote"]], ids=["installed", "module"])
def test_a_configuration_file_below_the_root_is_checked_too(workspace, machine, options):
    workspace.build_file('test("t")')
    machine.simulate("1xh100").write("ci/accelshard.toml", "jobs = 1")
    generate = f"cd ci && accelshard bazelrc -o ../accelshard.bazelrc {' '.join(options)}"
    assert machine.call("sh", "-c", generate).returncode == 0
    workspace.passes("--config=cpu", "//:t")
    machine.write("ci/accelshard.toml", "jobs = 2")
    [command] = re.findall("run `(.*)`", workspace.bazel("test", "--config=cpu", "//:t").output)
    assert machine.call("sh", "-c", command).returncode == 0
    workspace.passes("--config=cpu", "//:t")


def test_a_copy_of_the_workspace_is_checked_against_its_own_file(bazel_servers, machine):
    first = bazel_servers.workspace(machine)
    first.generate("--simulate=2xh100")
    copy = bazel_servers.workspace(machine, "second")
    copy.build_file('test("t")')
    shutil.copy(first.path / "accelshard.bazelrc", copy.path)
    copy.passes(SINGLE, "//:t")
    machine.write("accelshard.toml", "need = {targets = '//:t', gpus = 2}")
    assert f"is stale against {copy.path}/" in copy.bazel("test", SINGLE, "//:t").output


@pytest.mark.every_bazel
def test_the_checks_change_neither_the_workspace_nor_its_builds(workspace, machine):
    """A build that analyses first, or has two package paths, would not see the undeclared file."""
    machine.write("include/undeclared.h", "")
    rule = "genrule(name = 'g', outs = ['o'], cmd = 'cp include/undeclared.h $@', local = True)"
    machine.write("a/BUILD", rule)
    before = set(workspace.path.rglob("*"))
    workspace.generate("--simulate=1xh100")
    assert set(workspace.path.rglob("*")) - before == {workspace.path / "accelshard.bazelrc"}
    outcome = workspace.bazel("build", SINGLE, "//a:g")
    assert outcome.status == 0, outcome.output


def test_checks_that_have_gone_from_the_cache_make_the_file_stale(machine):
    machine.simulate("1xh100").write("MODULE.bazel", "")
    machine.ok("bazelrc", "-o", ".bazelrc")
    shutil.rmtree(machine.folder / ".cache")
    assert "is stale" in machine.run("doctor").stdout
    unwritable = machine.run("bazelrc", XDG_CACHE_HOME="/proc/none")
    assert (unwritable.returncode, "set XDG_CACHE_HOME" in unwritable.stderr) == (125, True)


def package_of(machine, name, text=""):
    machine.write(
        f"{name}/BUILD",
        f"""
        load("//:macros.bzl", "test")
        test("{name.replace("/", "_")}", src = "//:test.sh", visibility = ["//visibility:public"])
        {text}
        """,
    )


@pytest.mark.every_bazel
def test_excluding_packages_spares_the_tests_that_their_suites_list(workspace, machine):
    workspace.build_file('exports_files(["test.sh"])')
    package_of(machine, "kept")
    package_of(machine, "old", 'test_suite(name = "smoke", tests = ["//kept", ":old"])')
    package_of(machine, "old/below")
    package_of(machine, "retired", 'test_suite(name = "own")')
    machine.simulate("1xh100").write(
        "accelshard.toml", "exclude = {targets = ['//old/...', '//retired/...'], reason = 'r'}"
    )
    machine.write(".bazelrc", "import %workspace%/accelshard.bazelrc")  # which is not there yet
    workspace.generate()
    assert workspace.passes(SINGLE, "//...") == {"kept"}
    assert workspace.drives(MIXED, "//...").output.endswith("4 tests: 1 passed, 3 left out\n")
    patterns = machine.ok("exclusions", "--patterns").split()
    assert patterns == ["-//old/below:all", "-//old:old", "-//retired/..."]

    package_of(machine, "retired", 'test_suite(name = "own", tests = ["//kept"])')
    assert "is stale" in machine.run("doctor").stdout


def test_a_wildcard_that_bazel_cannot_be_asked_about_is_refused(machine):
    machine.simulate("1xh100").write("MODULE.bazel", "")
    machine.write("accelshard.toml", "exclude = {targets = '//old/...', reason = 'r'}")
    assert_refused(machine.run("bazelrc", ACCELSHARD_BAZEL="missing"), "set ACCELSHARD_BAZEL")


def test_bazelrc_and_doctor_name_the_tests_that_no_config_runs(workspace, machine):
    workspace.build_file(
        """test("one", tags = ["gpu"])
        test("multi", tags = ["multi_gpu"])
        test("both", tags = ["gpu", "no_gpu"])
        test("by_hand", tags = ["manual", "rocm-only"])
        test("amd", tags = ["gpu", "rocm-only"])
        test("eight", tags = ["requires-gpu:8"])
        test("odd", tags = ["requires-gpu:11"])
        test("internal", tags = ["no_oss"])
        test("member")
        test("untagged")
        test_suite(name = "suite", tests = ["member"])
        gpu_test("large", memory = "200GiB")"""
    )
    machine.simulate("12xh100").write(
        "accelshard.toml", "exclude = {targets = '//:suite', reason = 'r'}"
    )
    said = machine.run("bazelrc", "-o", "accelshard.bazelrc", "--tags=-no_oss", "--unselected")
    for output in (said.stderr, machine.ok("doctor")):
        named = set(re.findall(r"no config runs //:(\w+): ", output))
        assert named == {"amd", "odd", "internal", "member", "large"}, output
    by_preset = machine.run("bazelrc", "--preset=xla", "--unselected").stderr
    assert ("//:internal" in by_preset, "//:untagged" in by_preset) == (True, False)  # it is cpu's
    machine.write("broken/BUILD", "(")
    assert "some packages do not load" in machine.run("bazelrc", "--unselected").stderr


def test_doctor_fails_a_bare_wrapper_that_would_give_a_test_too_few(workspace, machine):
    workspace.build_file(
        """test("one", tags = ["gpu"])
        test("multi", tags = ["multi_gpu"])
        test("pair", tags = ["requires-gpu-nvidia:2", "slow"])
        gpu_test("stated", gpus = 2)"""
    )
    machine.simulate("2xh100")
    bare = "--run_under=@accelshard"
    for rc, short in (
        ("", []),
        (f"test {bare}", ["//:multi //:pair"]),
        (f"test:a {bare} --config=b\nbuild:b --test_tag_filters=-multi_gpu", ["//:pair"]),
        (f"test {bare} --test_tag_filters=+gpu,-slow\nbuild --test_tag_filters=slow", []),
        (f"test:a {bare} --test_env=ACCELSHARD_GPUS=all", []),
        ("test --run_under='@accelshard --gpus 2'", []),
    ):
        machine.write(".bazelrc", rc)
        result = machine.run("doctor")
        assert re.findall("too few devices to (.*)", result.stdout) == short, rc
        assert result.returncode == bool(short)
