"""What `accelshard bazel test` costs before any test runs, beside plain Bazel."""

import json
import os
import statistics
import sys
import time

from harness import ACCELSHARD, bazel, host, row

from accelshard.bazel.driver.plan import make_plan
from accelshard.bazel.driver.targets import Target, Targets
from accelshard.bazel.host import Choices, Host
from accelshard.results.estimates import Estimates

TURNS = 7


def seconds(machine, *command):
    started = time.perf_counter()
    result = machine.call(*command)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return time.perf_counter() - started


def repeated(machine, *command):
    """The first two runs analyse, build and fill the cache."""
    return statistics.median([seconds(machine, *command) for _ in range(2 + TURNS)][2:])


def one_cached_test(machine, workspace):
    workspace.build_file('test("t", tags = ["gpu"])')
    plain = repeated(machine, workspace.launcher, "test", "//:t")
    ours = repeated(machine, ACCELSHARD, "bazel", "test", "//:t")
    result = f"{ours:.2f} s against {plain:.2f} s"
    row("  one cached test", result, "<= 1.5 s more", ours - plain <= 1.5)


def four_of_many(machine, workspace):
    tags = '["gpu", "chosen"] if n % 4000 == 0 else ["gpu"]'
    workspace.build_file(f'[test("t%d" % n, tags = {tags}) for n in range(16000)]')
    by_tag = "--test_tag_filters=chosen"
    plain_command = [workspace.launcher, "test", by_tag, "//..."]
    leanest = repeated(machine, *plain_command, "--build_tests_only")
    ours = {
        option: repeated(machine, ACCELSHARD, "bazel", "test", option, "//...")
        for option in (by_tag, "--tags=chosen")
    }
    plain = repeated(machine, *plain_command)  # last: building all 16,000 slows every later run
    row("  4 of 16,000, plain", f"{plain:.2f} s; {leanest:.2f} s with --build_tests_only")
    for option, took in ours.items():
        result = f"{took:.2f} s: {took / plain:.2f} x and {took / leanest:.1f} x those"
        row(f"  4 of 16,000, {option}", result, "<= 3 x plain", took <= 3 * plain)


def many_labels(machine, workspace):
    """Every test is named, and all but one are then left out, so that only the labels cost time."""
    took = []
    for count in (2000, 20_000):
        tags = '["rocm-only"] if n else []'
        workspace.build_file(f'[test("t%d" % n, tags = {tags}) for n in range({count})]')
        labels = [f"//:t{n}" for n in range(count)]
        took.append(repeated(machine, ACCELSHARD, "bazel", "test", *labels))
    result = f"{took[1]:.2f} s against {took[0]:.2f} s"
    row("  20,000 labels against 2,000", result, "<= 10 x", took[1] <= 10 * took[0])


def planning(machine):
    tests = [Target(f"//p{n % 500}:t{n}_test", ("gpu", f"tag{n % 50}")) for n in range(50_000)]
    needs = [f'{{targets = "//p{n % 500}:t{n}*", memory = "{n + 1}M"}}' for n in range(1000)]
    exclusions = [
        f'{{targets = {json.dumps(test.label)}, reason = "bug {n}"}}'
        for n, test in enumerate(tests[::50])
    ]
    machine.write(
        "accelshard.toml", f"need = [{','.join(needs)}]\nexclude = [{','.join(exclusions)}]"
    )
    os.chdir(machine.cwd)
    started = time.perf_counter()
    here = Host(Choices(settings={"simulate": "8xh100"}), machine.env)
    plan = make_plan(here, here.rules_for_tests, Targets(tests, []), Estimates())
    took = time.perf_counter() - started
    row(f"a plan for {len(plan.steps):,} of 50,000", f"{took:.2f} s", "< 5 s", took < 5)


def main():
    for version in bazel.VERSIONS:
        servers = bazel.Servers(version)
        print(f"Bazel {version}")
        try:
            with host(4) as machine:
                workspace = servers.workspace(machine)
                one_cached_test(machine, workspace)
                many_labels(machine, workspace)
                four_of_many(machine, workspace)
        finally:
            servers.shut_down()
    with host(4) as machine:
        planning(machine)


if __name__ == "__main__":
    main()
