"""Debuggers, printing and benchmarks, which all want the terminal or the host to themselves."""

import json
import os
import pty
import select

import pytest

from support.machine import ACCELSHARD, PATIENCE

TWO_NEEDS = """
@pytest.fixture(autouse=True)
def alone():
    os.mkdir("busy"); yield; os.rmdir("busy")
@pytest.mark.parametrize("n", range(2))
def test_one(n): assert n == 0
@needs(gpus=2)
def test_two(): assert False
"""


@pytest.mark.oldest
def test_pdb_opens_in_each_needs_process_in_turn(suite):
    suite.write(TWO_NEEDS)
    commands = 'p f"on {len(DEVICES)}!"\nc\n' * 2
    output = suite.run("--pdb", "-n", "4", status=1, input=commands)
    assert ("on 1!" in output, "on 2!" in output, output.count("entering PDB")) == (True, True, 2)
    assert output.count("2 failed, 1 passed") == 1
    assert len({call.pid for call in suite.calls()}) == 2


def test_a_plugin_that_refuses_pdb_does_so_in_one_line(suite):
    suite.load("xdist", "rerunfailures")
    suite.write("def test_it(): pass")
    output = suite.run("--pdb", "--reruns=1", status=4)
    assert ("--reruns incompatible with --pdb" in output, "Traceback" in output) == (True, False)


def test_trace_stops_in_the_case_and_quitting_ends_the_run(suite):
    suite.write(TWO_NEEDS)
    output = suite.run("--trace", status=2, input="p 6 * 7\nq\n")
    assert ("(Pdb) 42" in output, "Quitting debugger" in output) == (True, True)
    assert len(suite.calls()) == 1


def test_a_breakpoint_has_the_terminal_and_outlasts_ctrl_c_and_the_deadline(suite, machine):
    suite.write("@needs(gpus=2)\ndef test_it():\n    breakpoint()")
    ours, theirs = pty.openpty()
    script = f'exec "$@" <> {os.ttyname(theirs)} >&0 2>&0'  # which becomes its terminal
    run = machine.spawn("sh", "-c", script, "sh", ACCELSHARD, "pytest", "-n0", "--case-timeout=2")

    def expect(words, typed=b""):
        os.write(ours, typed)
        shown = b""
        while words not in shown:
            assert select.select([ours], [], [], PATIENCE)[0], shown
            shown += os.read(ours, 4096)

    expect(b"(Pdb) ")
    expect(b"[True, 2]", b"p [os.isatty(0) and os.isatty(1), len(DEVICES)]\n")
    expect(b"42", b"p 6 * 7, time.sleep(2.5)\n")
    expect(b"KeyboardInterrupt", b"p print('asleep'), os.killpg(0, 2), time.sleep(5)\n")
    expect(b"1 passed", b"c\n")
    assert run.wait(PATIENCE) == 0
    os.close(ours)
    os.close(theirs)


@pytest.mark.oldest
@pytest.mark.parametrize("option", ["-s", "--capture=tee-sys"])
def test_what_cases_print_is_shown_while_they_run_side_by_side(suite, option):
    for name in "ab":
        suite.write(
            f"def test_{name}(): print('loss', '{name}'); meet('both', 2)", f"test_{name}.py"
        )
    output = suite.run(option, "-n", "2")
    assert [output.count(words) for words in ("loss a", "loss b", "passed in")] == [1, 1, 1]


def test_a_suite_may_replace_stdout_by_something_that_only_writes(suite):
    suite.write("""
        @pytest.fixture(scope="module", autouse=True)
        def quiet():
            real, sys.stdout = sys.stdout, type("Log", (), {"write": lambda *_: 0})()
            yield
            sys.stdout = real
        def test_a(): pass
        def test_b(): pass
    """)
    assert "2 passed" in suite.run("-s", "-n", "1")


def test_benchmarks_of_all_needs_are_saved_and_compared_together(suite, machine):
    suite.load("pytest_benchmark.plugin")
    suite.conftest("def pytest_benchmark_generate_machine_info(): return {}")
    suite.write("""
        class Shape: pass
        def measure(benchmark, seconds):
            ticks = iter([0, seconds] * 9)
            benchmark._timer = lambda: next(ticks)
            benchmark.pedantic(list, rounds=2)
        @pytest.mark.parametrize("shape", [Shape()])
        def test_one(benchmark, shape): measure(benchmark, 1)
        def test_two(benchmark):
            measure(benchmark, int(os.environ.get("SLOWDOWN", 1)))
            if len(DEVICES) < 2: pytest.skip("so it is measured twice")
    """)
    suite.run("--benchmark-autosave", "--benchmark-only", "--benchmark-cprofile=tottime")
    [saved] = machine.cwd.glob(".benchmarks/*/*.json")
    assert len(json.loads(saved.read_text())["benchmarks"]) == 2
    gate = "--benchmark-compare", "--benchmark-compare-fail=mean:100%"
    suite.run(*gate)
    assert "Performance has regressed" in suite.run(*gate, status=1, SLOWDOWN="20")
