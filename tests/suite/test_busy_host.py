"""What a run does without, and what it waits for, while others hold devices."""

import pytest

from support.machine import PATIENCE, eventually

CASES = """
def test_plain(): {plain}
@pytest.mark.parametrize("n", [2, 4])
def test_at_least(n): len(DEVICES) >= n or pytest.skip("too few")
if len(DEVICES) == 4:
    def test_only_with_all(): pass
"""


def last_tries(suite):
    return {call.name: len(call.devices) for call in suite.calls()}


def is_waiting_for_all(machine):
    return 4 in [waiter["gpus"] for waiter in machine.status()["waiting"]]


@pytest.mark.parametrize("slots", [1, 2])
def test_a_shell_that_was_there_first_is_not_waited_for_and_is_named(suite, machine, slots):
    machine.simulate("4xh100", slots).hold("--exclusive", CUDA_VISIBLE_DEVICES="3")
    suite.write(CASES.format(plain="pass"))
    output = suite.run("-n", "1")
    assert "2 passed, 1 skipped" in output
    assert last_tries(suite) == {"test_plain": 1, "test_at_least[2]": 3, "test_at_least[4]": 3}
    assert "not waited for: nvidia:3 by sh (" in output.splitlines()[-1]
    assert "2 retries of skipped cases missed it, and the suite was collected without" in output


def test_the_rest_are_looked_with_when_they_come_free(suite, machine):
    shell = machine.hold("--exclusive")
    suite.write(CASES.format(plain="until(lambda: 'only_with_all' in open('ran').read())"))
    run = machine.start("pytest", "-n", "2")
    eventually(suite.calls)
    shell.release()
    assert run.wait(PATIENCE) == 0
    assert b"4 passed" in run.stdout.read()
    assert b"warning" not in run.stderr.read()


@pytest.mark.parametrize(
    ("options", "holder"),
    [
        (["--require-all"], {}),
        (["--shard=0/2"], {}),
        ([], {"TEST_TARGET": "//tests:a_bazel_test"}),
    ],
)
def test_when_a_held_device_is_waited_for(suite, machine, options, holder):
    neighbour = machine.hold("--exclusive", **holder)
    suite.write("if len(DEVICES) == 4:\n    def test_only_with_all(): pass")
    run = machine.start("pytest", "-n", "1", *options)
    assert any(b"waiting for 4 devices" in line for line in run.stdout)
    neighbour.release()
    assert b"1 passed" in run.stdout.read()


def test_a_shell_that_came_later_gets_its_device_and_is_waited_for(suite, machine):
    suite.write("""
        def test_first(): until(lambda: os.path.exists("go"))
        def test_all(): len(DEVICES) == 4 or pytest.skip("too few")
    """)
    run = machine.start("pytest", "-n", "1")
    eventually(suite.calls)
    shell = machine.hold("--exclusive")  # for which the idle collector gives way
    machine.write("go", "")
    eventually(lambda: is_waiting_for_all(machine))
    shell.release()
    assert run.wait(PATIENCE) == 0
    assert last_tries(suite)["test_all"] == 4


def test_a_retry_for_memory_does_without_a_device_that_a_shell_shares(suite, machine):
    machine.hold()
    suite.write("""
        def test_large(): "XLA_PYTHON_CLIENT_PREALLOCATE" in os.environ and pytest.skip("80GB")
    """)
    assert "1 retry of skipped cases missed it; --require-all would wait" in suite.run()
    assert last_tries(suite) == {"test_large": 3}


def test_what_only_a_narrow_view_has_is_not_reported(suite, machine):
    shell = machine.hold("--gpus", "3", "--exclusive")
    suite.write("""
        @pytest.mark.parametrize("n", [len(DEVICES)], ids=["all"])
        def test_mesh(n): assert n == 4
        @pytest.mark.parametrize("n", [len(DEVICES)])
        def test_world(n): pass
    """)
    run = machine.start("pytest", "-n", "1", "--require-all")
    eventually(lambda: len(suite.calls()) == 2)
    shell.release()
    assert b" 2 passed in " in run.stdout.read()


def test_a_node_id_that_the_free_devices_lack_is_waited_for(suite, machine):
    shell = machine.hold("--exclusive")
    suite.write(CASES.format(plain="pass"))
    run = machine.start("pytest", "--require-all", "test_it.py::test_only_with_all")
    assert any(b"waiting for 4 devices" in line for line in run.stdout)
    shell.release()
    assert b" 1 passed in " in run.stdout.read()


def test_a_case_that_exists_only_with_a_held_device_lacks_hardware(suite, machine):
    machine.hold()
    suite.write(CASES.format(plain="pass"))
    output = suite.run("--exclusive", "-k", "only_with_all")
    assert "it exists only with a device that another job holds" in output
    assert "1 skipped for lack of hardware" in output
