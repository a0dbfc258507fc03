"""What `accelshard bazel test` takes from Bazel's caches, and what it must not."""

import pytest

THREE = 'test("one", tags = ["gpu"])\ntest("two", tags = ["multi_gpu"])\ntest("other")'


@pytest.mark.every_bazel
def test_repeating_or_choosing_other_targets_reruns_and_discards_nothing(workspace, machine):
    workspace.build_file(THREE)
    machine.simulate("2xh100")
    workspace.drives("//...")
    for arguments, names in (
        (["//..."], {"one", "two", "other"}),
        (["//:two"], {"two"}),
        (["--require-all", "--min-devices=2", "--tags=gpu", "//..."], {"one"}),
        (["--local_test_jobs=3", "//:other"], {"other"}),
    ):
        outcome = workspace.drives(*arguments)
        assert outcome.named("(cached)") == names
        assert "discarding" not in outcome.output


@pytest.mark.every_bazel
@pytest.mark.parametrize("cache", ["none", "disk", "remote"])
@pytest.mark.sampled
def test_a_need_that_a_tag_changes_is_never_served_an_old_pass(workspace, machine, request, cache):
    flags = []
    if cache == "disk":
        flags = [f"--disk_cache={machine.folder}/disk"]
    elif cache == "remote":
        flags = [request.getfixturevalue("executor")[0].replace("_executor", "_cache")]
    machine.simulate("3xh100")

    def rerun(*tags):
        workspace.build_file(f'test("t", tags = {[*tags]})\ntest("same", tags = ["multi_gpu"])')
        before = len(machine.runs())
        if flags:
            workspace.bazel("clean")
        workspace.drives(*flags, "//...")
        return {run["label"][3:]: len(run["devices"]) for run in machine.runs()[before:]}

    assert rerun("gpu") == {"t": 1, "same": 3}
    assert rerun("gpu") == {}
    assert rerun("multi_gpu") == {"t": 3}
    assert rerun("requires-gpu-nvidia:2") == {"t": 2}


def test_a_change_of_rules_or_hardware_reruns_but_other_hardwares_rules_do_not(workspace, machine):
    workspace.build_file(THREE)

    def is_cached(spec, rules=""):
        machine.nvidia(*spec)
        machine.write("accelshard.toml", rules)
        outcome = workspace.drives(f"--disk_cache={machine.folder}/disk", "//:two")
        return bool(outcome.named("(cached)"))

    assert not is_cached([{}] * 3)
    assert is_cached([{}] * 3, "exclude = {cases = 'A.b', when.vendor = 'amd', reason = 'r'}")
    assert not is_cached([{}] * 3, "exclude = {cases = 'A.b', reason = 'r'}")
    assert not is_cached([{}] * 3, "need = {targets = '//:two', memory = '10GiB'}")
    assert is_cached([{}] * 3, "need = {targets = '//:two', memory = '10240M'}")
    assert not is_cached([{}] * 2)
    assert not is_cached([{"sm": 100}] * 2)


@pytest.mark.every_bazel
def test_with_a_remote_executor_the_tests_still_run_on_this_host(workspace, machine, executor):
    workspace.build_file(THREE)
    machine.simulate("2xh100")
    workspace.drives(*executor, "//...")
    assert (len(machine.runs()), workspace.mask("two")) == (3, "0,1")


@pytest.mark.every_bazel
@pytest.mark.parametrize("flag", ["--repo_env", "--action_env"])
def test_asking_for_tags_fetches_no_repository_again(workspace, machine, flag):
    fetches = machine.state.parent / "fetches"
    machine.write(
        "repo.bzl",
        f"""
        def _fetch(ctx):
            ctx.execute(["sh", "-c", "echo >> {fetches}"])
            ctx.file("BUILD")
            ctx.file("tags.bzl", "TAGS = ['%s']" % ctx.os.environ.get("MINE", "gpu"))

        fetch = repository_rule(_fetch, environ = ["MINE"])
        """,
    )
    with (workspace.path / "MODULE.bazel").open("a") as module:
        module.write('use_repo_rule("//:repo.bzl", "fetch")(name = "generated")\n')
    workspace.build_file('load("@generated//:tags.bzl", "TAGS")\ntest("t", tags = TAGS)')
    machine.simulate("2xh100").write(".bazelrc", f"test:mine {flag}=MINE=multi_gpu")
    is_multi = workspace.bazel("test", "--config=mine", "--test_tag_filters=multi_gpu", "//:t")
    for _ in range(2):
        workspace.drives("--config=mine", "//:t")
    assert workspace.mask("t") == ("0,1" if is_multi.status == 0 else "0")
    assert fetches.read_text() == "\n"


@pytest.mark.every_bazel
def test_which_of_several_like_gpus_a_run_has_is_not_in_the_key(workspace, machine):
    workspace.build_file(THREE)
    machine.simulate("4xh100,2xl4").write(".bazelrc", "test --test_env=CUDA_VISIBLE_DEVICES")
    machine.env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"

    def is_cached(**variables):
        return len(workspace.drives("//...", **variables).named("(cached)")) == 3

    assert not is_cached(CUDA_VISIBLE_DEVICES="2,3")
    assert workspace.mask("two") == "2,3"
    assert is_cached(CUDA_VISIBLE_DEVICES="0,1")
    assert is_cached(**machine.hold("--gpus=2", "--exclusive", "--memory=50GiB").variables())
    assert not is_cached(CUDA_VISIBLE_DEVICES="4,5")
