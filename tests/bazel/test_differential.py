"""Flags from real CI, through plain Bazel and through `accelshard bazel test`, which must agree.

Each row is named for the project whose scripts or rc files give Bazel those flags. Labels, paths
and addresses are ours, and a large count is scaled down to this workspace's four tests.
"""

import os
import re
import shlex
from dataclasses import dataclass

import pytest

from support.machine import PATIENCE

BUILD = """test("radix", args = ["own"], tags = ["gpu", "jax_test_gpu"], size = "small")
    test("plain", tags = ["no_oss"], timeout = "long")
    test("cpu", tags = ["no_gpu"], size = "small")
    gpu_test("pair", gpus = 2, size = "large")
    test("failing", tags = ["manual"])
    test("sharded", tags = ["manual"], shard_count = 2)
    exports_files(["chain.sh"])"""

# A test stays until as many as expected have been seen at once. No event says that Bazel has chosen
# not to start one more, so under a limit the first few also linger.
SCRIPT = """# {salt}
exec 9< {folder}
test -z "$TEST_SHARD_STATUS_FILE" || touch "$TEST_SHARD_STATUS_FILE"
echo "output-of-$TEST_TARGET."
echo "$TEST_TARGET shard=$TEST_SHARD_INDEX args=$(printf '[%s]' "$@") timeout=$TEST_TIMEOUT" \\
  "filter=$TESTBRIDGE_TEST_ONLY variables=$MINE,$INHERITED,$CHAINED" >> {folder}/ran
own=$(mktemp {folder}/running.XXXXXX)
flock 9; ls {folder} | grep -c ^running >> {folder}/counts; flock -u 9
until test "$(sort -n {folder}/counts | tail -1)" -ge {at_once}; do
  test $((turns = turns + 1)) -lt {turns} || break; sleep 0.05
done
test "$(wc -l < {folder}/ran)" -gt {at_once} || sleep {linger}
rm "$own"
test "$TEST_TARGET" != //:failing
"""


@dataclass
class Row:
    source: str
    flags: str
    at_once: int = 0  # the limit that the flags set, if they set one
    status: int = 0
    rc: str = ""


ONE_CORE = f"HOST_CPUS*{1 / len(os.sched_getaffinity(0))}"
ROWS = [
    Row(
        "jax-cuda",
        "--test_env=MINE=platform --action_env=NCCL_DEBUG=WARN --color=yes --profile={out}.gz "
        "--jobs=4 --local_test_jobs=3 --test_env=JAX_ACCELERATOR_COUNT=4 //...",
        at_once=3,
    ),
    Row(
        "jax-targeted",
        "--strategy=TestRunner=local --flaky_test_attempts=1 --test_tag_filters=gpu "
        "--test_timeout=700 //...",
    ),
    Row(
        "jax-cpu",
        "--build_runfile_links=false --remote_download_regex='.*test\\.xml$' -- //... -//:cpu",
    ),
    Row(
        "jax-rocm",
        "--build_tag_filters=gpu,-manual --test_tag_filters=gpu,-manual --spawn_strategy=local "
        "--target_pattern_file=targets.txt",
    ),
    Row(
        "jax-rocm-rc",
        "//:radix //:failing",
        status=3,
        rc="test --test_timeout=920,2400,7200,9600 --flaky_test_attempts=3 --run_under=//:chain.sh",
    ),
    Row(
        "jax-rocm-dynamic",
        "--local_resources=cpu={one_core} --test_env=INHERITED //:radix //:pair",
        at_once=1,
    ),
    Row(
        "jax-rbe",
        "--jobs=200 --remote_cache={cache} --remote_timeout=3600 --remote_download_toplevel "
        "--spawn_strategy=worker,standalone,local //...",
    ),
    Row(
        "xla-cpu",
        "--build_tag_filters= --test_tag_filters= --verbose_failures --keep_going "
        "--nobuild_tests_only --jobs=150 --bes_upload_mode=fully_async -- //... //:failing",
        status=3,
    ),
    Row(
        "xla-h100",
        "--test_sharding_strategy=disabled --test_strategy=exclusive --build_tests_only "
        "--skip_incompatible_explicit_targets //:sharded //:pair",
        at_once=1,
    ),
    Row(
        "xla-rocm",
        "--disk_cache={out} --test_filter=-A.b:C.d --execution_log_compact_file={out}.zst "
        "--cache_test_results=yes --incompatible_strict_action_env //:sharded //:radix",
    ),
    Row("xla-rocm-rc", "--config=sgpu", rc="test:sgpu -- //... -//:cpu -//:plain"),
    Row(
        "tensorflow-rocm",
        "-k --test_tag_filters=-no_oss --test_timeout 600,900,2400,7200 --build_tests_only "
        "--test_size_filters=small,medium -- //...",
    ),
    Row(
        "tensorflow-sig-build",
        "--profile {out}.gz --test_lang_filters=script --build_event_json_file={out}.json "
        "--verbose_failures=true --test_summary=short //...",
    ),
    Row("pytorch", "--test_timeout=480 --test_output=all --test_filter '-*CUDA' :all"),
    Row("pytorch-xla", "--announce_rc --nocheck_visibility --spawn_strategy=standalone radix cpu"),
    Row(
        "tensorrt", "//:radix --define torchtrt_src=pre_built --jobs 2 --runs_per_test=3", at_once=2
    ),
    Row("ray-asan", "--jobs=1 --test_env=MINE='detect_leaks=0' //:radix //:cpu", at_once=1),
    Row("ray-segfault", r"""--run_under="bash -c 'export CHAINED=yes && \"$@\"' -" //..."""),
    Row(
        "envoy",
        "--jobs={one_core} --test_summary=terse --test_arg='-l trace' --test_env=MINE= "
        "--test_arg '--log-path /dev/null' //:radix //:pair",
        at_once=1,
    ),
    Row("drake-kcov", "--run_under //:chain.sh --local_test_jobs=1 //:radix //:cpu", at_once=1),
    Row("drake-ci", "--keep_going=yes --test_timeout=300,1500,4500,-1 //... //:missing", status=1),
    Row(
        "cockroach",
        "--symlink_prefix=_bazel/ --ui_event_filters=-DEBUG --test_tmpdir={out} "
        "--experimental_convenience_symlinks=ignore --build_event_binary_file={out}.bin //...",
    ),
    Row(
        "bazelci",
        "--curses=yes --terminal_columns=143 --show_timestamps --disk_cache= "
        "--sandbox_tmpfs_path=/tmp --build_event_json_file_path_conversion=false "
        "--build_event_json_file={out}.json //...",
    ),
    Row(
        "bazelci-cache",
        "--remote_cache={cache} --noremote_accept_cached --remote_download_minimal "
        "--remote_default_exec_properties=cache-silo-key=a --build_metadata=ROLE=CI //...",
    ),
    Row(
        "buildbuddy-deflake",
        "--runs_per_test=2 --test_runner_fail_fast --notest_keep_going //:radix",
    ),
    Row("abseil", "... --keep_going --test_tag_filters -no_oss --test_env MINE=/a/b"),
    Row(
        "iree",
        "--sandbox_base={shared} --remote_cache={cache} --noremote_upload_local_results "
        "//:radix //:plain //:cpu //:pair",
    ),
    Row("kubernetes", "--workspace_status_command true --sandbox_fake_username //..."),
    Row(
        "angular",
        "--nobuild_runfile_links --test_arg=--node_options=--inspect --test_output=streamed "
        "--test_timeout=9999 //:radix //:pair",
        at_once=1,
    ),
    Row(
        "dfinity",
        "--nosandbox_default_allow_network --strategy_regexp=radix=local --remote_cache={cache} "
        "--remote_upload_local_results=false --remote_local_fallback //...",
    ),
    Row("modular", "--local_test_jobs={one_core} --jobs=1000 //:radix //:cpu", at_once=1),
    Row(
        "dataproc",
        "--jobs=15 --local_resources=cpu=3 --local_resources=memory=15360 --noshow_progress "
        "--test_arg=--image_version=2 //...",
        at_once=3,
    ),
    Row("selenium", "--test_tag_filters=-exclusive-if-local //... -- -//:plain //:sharded"),
    Row("daml", "-j 200 //... --test_tag_filters '' --test_filter //... --test_arg //..."),
]


def observe(run, workspace, machine, casd, row, side):
    folder = machine.state.parent / side
    folder.mkdir()
    at_once, linger = row.at_once or 2, 0.7 if row.at_once else 0
    script = SCRIPT.format(
        salt=folder, folder=folder, at_once=at_once, linger=linger, turns=PATIENCE * 2
    )
    workspace.build_file(BUILD, script)
    address, blobs = casd(f"{side}-cas") if "{cache}" in row.flags else ("", folder / "none")
    places = {"cache": address, "out": folder / "out", "shared": machine.state.parent}
    outcome = run(*shlex.split(row.flags.format(one_core=ONE_CORE, **places)), INHERITED="yes")
    stored = [path.read_bytes() for path in blobs.glob("**/objects/*/*") if path.stat().st_size]
    most = max(map(int, (folder / "counts").read_text().split()))
    return outcome, {
        "status": outcome.status,
        "ran": sorted((folder / "ran").read_text().splitlines()),
        # With no limit of the user's, each tool has its own default.
        "at once": most if row.at_once else min(most, 2),
        # The actions differ by the wrapper, so only what they stored of the tests can be compared.
        "uploaded": bool(stored),
        "logs uploaded": sorted(re.findall(rb"output-of-//:\w+", b" ".join(stored))),
    }


@pytest.mark.every_bazel
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.source)
@pytest.mark.sampled
def test_the_one_command_does_what_plain_bazel_does(workspace, machine, casd, row):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("on one core, plain Bazel runs one test at a time")
    del machine.env["ACCELSHARD_SYSROOT"]  # it lies under /tmp, which one row hides
    machine.simulate("4xh100").write("accelshard.toml", "jobs = 4")
    machine.write("chain.sh", '#!/bin/sh\nCHAINED=yes exec "$@"', 0o755)
    machine.write("targets.txt", "//...\n-//:cpu\n")
    machine.write(".bazelrc", row.rc)

    def plain(*arguments, **variables):
        return workspace.bazel("test", *arguments, **variables)

    reference, expected = observe(plain, workspace, machine, casd, row, "plain")
    assert (expected["status"], expected["at once"]) == (row.status, row.at_once or 2), (
        reference.output
    )
    ours, found = observe(workspace.drive, workspace, machine, casd, row, "ours")
    assert found == expected, ours.output
