"""The user's flags mean to `accelshard bazel test` what they mean to Bazel."""

import os

import pytest

from accelshard.bazel.driver import locality, scrubbing
from accelshard.bazel.driver.command_line import CommandLine
from accelshard.bazel.driver.events import Events
from accelshard.bazel.driver.limits import Limits
from accelshard.cli.bazel import _with_values_joined

from support.machine import ROOT

THREE = 'test("one", tags = ["gpu"])\ntest("two", tags = ["multi_gpu"])\ntest("other")'


def request_with(options, tmp_path):
    request = Events(tmp_path / "none")
    request.options = options.split()
    return request


@pytest.mark.every_bazel
def test_a_value_that_looks_like_a_pattern_is_kept(workspace, machine):
    workspace.build_file('test("sort")', 'echo "mask=$TESTBRIDGE_TEST_ONLY $* $sort"')
    machine.simulate("1xh100")
    flags = "--test_arg sort sort --test_filter sort -k sort --test_env sort"
    workspace.drives(*flags.split(), sort="inherited")
    assert workspace.mask("sort") == "sort sort inherited"


@pytest.mark.parametrize(
    ("arguments", "patterns", "typed", "kept", "lasting"),
    [
        ("test a -c a", "a", ["-c a"], "test -c a", ""),
        ("test -k a -- a -b", "a a -b", ["-k"], "test -k", ""),
        ("test --test_filter -k a", "a", ["--test_filter -k"], "test --test_filter -k", ""),
        ("test --x --y y", "y", ["--x --y", "--y y"], "test --x --y", ""),
        ("test --test_filter a", "a", ["--test_filter a"], "test --test_filter a", "a"),
        ("--output_base test test test", "test", [], "test", ""),
    ],
)
def test_only_patterns_are_taken_from_the_command(arguments, patterns, typed, kept, lasting):
    line = CommandLine.of(arguments.split())
    assert line.without_patterns(patterns.split(), {*typed}) == (kept.split(), lasting.split())


def test_only_an_option_that_takes_a_value_is_joined_to_the_next():
    words = ["--copt", "--tags", "--use_opt", "--test_filter=x"]
    assert _with_values_joined(words) == ["--copt=--tags", *words[2:]]


CONFIGS = " ".join(
    f"--default_test_resources={x}" for x in ("accelshard_tests=1", "cpu=0", "memory=0")
)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", Limits()),
        ("--jobs=HOST_CPUS-1 --local_test_jobs=HOST_CPUS*.5", Limits(7, 4)),
        ("--jobs=auto*2 --local_test_jobs=3 --local_test_jobs=auto", Limits(16, 0)),
        ("--config=accelshard_jobs --jobs=40", Limits()),
        ("--local_resources=cpu=2 --local_resources=board=1", Limits(charges=("cpu=1",))),
        ("--local_cpu_resources=2", Limits(charges=("cpu=1",))),
        ("--local_ram_resources=900", Limits(charges=("memory=20,100,300,800",))),
        ("--default_test_resources=cpu=1,2,3,4", Limits(charges=("cpu=1,2,3,4",))),
        (CONFIGS, Limits()),
        (f"--default_test_resources=memory=9 {CONFIGS}", Limits(charges=("memory=9",))),
    ],
)
def test_each_spelling_of_a_limit_is_read(options, expected, tmp_path):
    assert Limits.of(request_with(options, tmp_path), cores=8) == expected


@pytest.mark.every_bazel
@pytest.mark.parametrize(
    "flags",
    [
        f"--local_test_jobs=HOST_CPUS*{1 / len(os.sched_getaffinity(0))}",
        "--local_resources=cpu=1",
        "--local_resources=memory=1000 --default_test_resources=memory=800",
    ],
)
@pytest.mark.sampled
def test_a_limit_on_tests_at_once_holds(workspace, machine, flags):
    busy = machine.state.parent / "busy"
    # No event says that Bazel has chosen not to start a test.
    workspace.build_file('test("a")\ntest("b")', f"mkdir {busy} && sleep 1 && rmdir {busy}")
    machine.simulate("1xh100").write("accelshard.toml", "jobs = 2")
    workspace.drives(*flags.split(), "//...")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--action_env=ACCELSHARD_GPUS=1 --action_env=PATH", {"ACCELSHARD_GPUS": "1"}),
        ("--test_env=ACCELSHARD_GPUS --action_env=ACCELSHARD_GPUS=1", {"ACCELSHARD_GPUS": None}),
        ("--action_env=CUDA_VISIBLE_DEVICES=1 --action_env==CUDA_VISIBLE_DEVICES", {}),
    ],
)
def test_our_variables_are_read_from_action_env_too(options, expected, tmp_path):
    assert request_with(options, tmp_path).test_env() == expected


@pytest.mark.every_bazel
def test_nothing_is_written_to_a_read_only_cache(workspace, machine, casd):
    workspace.build_file(THREE)
    address, blobs = casd()
    machine.simulate("2xh100")
    workspace.drives(f"--remote_cache={address}", "--noremote_upload_local_results", "//...")
    assert not [path for path in blobs.glob("**/objects/*/*") if path.stat().st_size]


@pytest.mark.every_bazel
def test_a_cache_may_be_down(workspace, machine, bazel_version):
    workspace.build_file(THREE)
    flags = [f"--remote_cache=unix://{machine.folder}/none", "--remote_retries=0"]
    flags += ["--remote_local_fallback"]
    flags += ["--incompatible_remote_local_fallback_for_remote_cache"] * (bazel_version >= "8")
    machine.simulate("2xh100")
    unawaited = [
        "--build_event_json_file=events",
        "--build_event_json_file_upload_mode=fully_async",
    ]
    for words in ([*flags, "//..."], [*flags, *unawaited, "//..."]):
        assert workspace.drive(*words).status == workspace.bazel("test", *words).status


@pytest.mark.every_bazel
def test_events_may_be_asynchronous(workspace, machine):
    workspace.build_file(THREE)
    flags = ["--bes_upload_mode=fully_async", "--build_event_json_file=events"]
    flags += [f"--build_event_{kind}_file_upload_mode=fully_async" for kind in ("json", "text")]
    machine.simulate("2xh100")
    assert workspace.drives(*flags, "//...").output.endswith("3 tests: 3 passed\n")


@pytest.mark.every_bazel
@pytest.mark.parametrize(
    "flag", ["--spawn_strategy=remote,worker", "--strategy_regexp=Testing.*=remote"]
)
def test_tests_run_here_where_only_remote_is_allowed(workspace, machine, executor, flag):
    workspace.build_file(THREE)
    machine.simulate("2xh100")
    workspace.drives(*executor, flag, "//...")
    assert (len(machine.runs()), workspace.mask("two")) == (3, "0,1")


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ("--spawn_strategy=remote,local", ""),
        ("--spawn_strategy=remote --strategy=TestRunner=local", ""),
        (
            "--spawn_strategy=local --strategy=TestRunner=remote",
            "--strategy=TestRunner=remote,sandboxed,local",
        ),
        ("--spawn_strategy=sandboxed", ""),
        ("--spawn_strategy=remote,sandboxed", "--strategy=TestRunner=remote,sandboxed,local"),
        ("--strategy==worker,remote", "--strategy=TestRunner=worker,remote,sandboxed,local"),
        ("--strategy_regexp=a=local", ""),
        (
            "--strategy_regexp=a=remote --strategy_regexp=ab=local",
            "--strategy_regexp=a=remote,sandboxed,local --strategy_regexp=ab=local",
        ),
    ],
)
def test_a_strategy_is_added_only_where_none_is_local(options, added, tmp_path):
    assert locality.strategy_flags(request_with(options, tmp_path)) == added.split()


@pytest.mark.every_bazel
def test_the_hermetic_sandbox_gets_the_wrapper_and_the_pool(workspace, machine):
    hidden = workspace.path / "MODULE.bazel"
    workspace.build_file(THREE, f'echo "mask=$CUDA_VISIBLE_DEVICES"; ! test -e {hidden}')
    system = [path for path in ("/bin", "/lib", "/lib64", "/usr", "/etc") if os.path.exists(path)]
    flags = ["--experimental_use_hermetic_linux_sandbox", "--spawn_strategy=linux-sandbox"]
    flags += [f"--sandbox_add_mount_pair={path}" for path in system]
    if "linux-sandbox' was requested" in workspace.bazel("test", *flags, "//:one").output:
        pytest.skip("this host has no linux-sandbox")
    machine.simulate("2xh100")
    workspace.drives(*flags, "//...")
    assert (len(machine.runs()), workspace.mask("two")) == (3, "0,1")


@pytest.mark.every_bazel
def test_a_private_dev_shm_is_refused_unless_the_pool_is_elsewhere(workspace, machine):
    workspace.build_file(THREE)
    machine.simulate("2xh100")
    outcome = workspace.drive("--sandbox_tmpfs_path=/dev/shm", "//...")
    assert (outcome.status, "would hide the leases" in outcome.output) == (125, True)
    assert not outcome.named("PASSED")
    machine.env["ACCELSHARD_STATE_DIR"] = str(machine.folder / "state")
    workspace.drives("--sandbox_tmpfs_path=/dev/shm", "//...")
    assert len(machine.runs()) == 3


def test_a_mount_over_the_pool_is_refused_in_any_spelling(workspace, machine):
    workspace.build_file(THREE)
    (link := machine.folder / "shm").symlink_to("/dev/shm")
    machine.simulate("2xh100")
    for flag in (
        f"tmpfs_path={link}",
        "block_path=/dev/shm",
        f"add_mount_pair={workspace.path}:/dev/shm",
    ):
        outcome = workspace.drive(f"--sandbox_{flag}", "//...")
        assert (outcome.status, f"{flag} would hide the leases" in outcome.output) == (125, True)
    workspace.drives("--sandbox_add_mount_pair=/dev/shm:/dev/shm", "//:one")


def test_a_test_that_cannot_see_the_pool_is_not_run(workspace, machine, as_root):
    private = '#!/bin/sh\nexec unshare -m sh -c \'mount -t tmpfs x /dev/shm && "$@"\' sh "$@"'
    machine.write("private.sh", private, 0o755)
    workspace.build_file('test("t")\nexports_files(["private.sh"])')
    machine.simulate("1xh100")
    outcome = workspace.drive("--spawn_strategy=local", "--run_under=//:private.sh", "//:t")
    assert (outcome.status, "cannot see any lease" in workspace.log("t")) == (3, True)
    assert "mask=" not in workspace.log("t")


@pytest.mark.every_bazel
def test_the_users_scrubbing_rules_reach_every_test(workspace, machine):
    machine.simulate("2xh100")

    def rerun(salt, script):
        workspace.build_file(THREE, script)
        machine.write(
            "scrub.cfg",
            f"""# rules {{ transform {{ salt: "a comment" }} }}
            rules: [<matcher {{ mnemonic: 'Test' "Runner|Other", label: ".*:(one|two)" }}
                transform: {{ salt: "{salt}";
                omitted_inputs: [".*(one|two).*", "test\\\\.sh"] }}>]""",
        )
        workspace.bazel("clean")
        flags = [f"--disk_cache={machine.folder}/disk", "--experimental_remote_scrubbing_config"]
        return {"one", "two", "other"} - workspace.drives(*flags, "scrub.cfg", "//...").named(
            "cached"
        )

    assert rerun("old", "true") == {"one", "two", "other"}
    assert rerun("old", "true # in an input that the rule omits") == {"other"}
    assert rerun("new", "true") == {"one", "two"}


def test_a_rule_with_no_matcher_is_narrowed_to_our_tests():
    rules = scrubbing.with_salts(
        'rules { matcher { label: "" } transform { salt: "}#" } }', {"L": "S"}
    )
    assert rules.splitlines()[-1] == (
        'rules { matcher { label: "L" mnemonic: "TestRunner" } transform { salt: "}#" " S" } }'
    )


@pytest.mark.every_bazel
def test_the_example_makes_plain_bazel_test_the_one_command(workspace, machine):
    workspace.build_file(THREE)
    wrapper = ROOT / "examples/bazel/tools/bazel"
    # As Bazelisk calls it. It is also first on PATH then, where accelshard looks for Bazel.
    machine.env |= {"BAZEL_REAL": str(workspace.launcher)}
    machine.env["PATH"] = f"{wrapper.parent}:{machine.env['PATH']}"
    machine.simulate("2xh100")
    startup = ["--nohome_rc", "--connect_timeout_secs", "60"]
    assert machine.call(wrapper, *startup, "test", "//...").stderr.endswith("3 passed\n")
    assert workspace.mask("two") == "0,1"
    assert machine.call(wrapper, "query", "test.sh").stdout == "//:test.sh\n"
    assert "asking Bazel" not in machine.call(wrapper, "help", "test").stderr
    assert workspace.drives("//...").output.count("asking Bazel") == 1


def test_a_mask_in_test_env_does_not_cancel_require_all(workspace, machine):
    workspace.build_file('test("one")\ntest("multi", tags = ["multi_gpu"])')
    machine.simulate("2xh100")
    arguments = ["--test_env=CUDA_VISIBLE_DEVICES=0", "//..."]
    assert workspace.drives(*arguments).named("PASSED") == {"one"}
    assert workspace.drive("--require-all", *arguments).status == 125
