"""Which failures count as out of memory."""

import pytest

from accelshard.memory.exhaustion import of_assertion, of_error, of_log
from accelshard.memory.trace import Usage

OOM = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB"
ON_MIG = "NVML_SUCCESS == r INTERNAL ASSERT FAILED at CUDACachingAllocator.cpp"
HANDLED = "the autotuner skips a candidate: CUDA out of memory"


@pytest.mark.parametrize(
    ("message", "counts"),
    [
        ("AssertionError: wrong result\nassert 1 == 2", False),
        (f"AssertionError: Traceback:\n  {OOM}\nassert 1 == 0", True),
        (f"AssertionError: Traceback:\n      assert run() == 1\n  {OOM}\nassert 1 == 0", True),
        (f"AssertionError: 1 != 0 : Traceback:\n  File x\n    run()\n{OOM}", True),
        (f"AssertionError: {HANDLED}\n      assert a == b\n  AssertionError\nassert 1 == 0", False),
        (f"AssertionError: 'the[9 chars]' != 'the[9 chars]'\n  {HANDLED}\n- 41\n+ 42", False),
        ("AssertionError: the server's reply: " + "line\\n" * 1000, False),
        (f"AssertionError: {OOM}\n" + "AssertionError: wrong\n" * 1000, False),
        (f"Failed: the engine died: {OOM}", True),
        (f"AssertionError: {HANDLED}\n  AssertionError: wrong result\nassert 1 == 0", False),
        (f"AssertionError: {HANDLED}\n  MemoryError\nassert 1 == 0", False),
        (f"assert '{HANDLED}' == 'done'\n  \n  - done\n  + {HANDLED}", False),
        (f"AssertionError: assert 'done' in Result({HANDLED})", False),
        (f"AssertionError: 'done' not found in \"it's {HANDLED}\"", False),
        (f"AssertionError: 'the au[9 chars]' != 'done'\n- {HANDLED}\n+ done", False),
    ],
)
def test_an_assertion_counts_only_if_it_is_itself_about_memory(message, counts):
    assert bool(of_assertion(message)) == counts


@pytest.mark.parametrize(
    ("message", "output", "fullness", "words"),
    [
        (OOM, "", 0, OOM),
        (ON_MIG, "", 0, ON_MIG),
        (OOM, "AssertionError: in another rank", 0, OOM),
        ("RuntimeError: the engine failed to start", f"loading\n{OOM}\nbye", 0, OOM),
        ("CalledProcessError: 1", f"{HANDLED}\n[rank0]: AssertionError", 1, None),
        (f"ProcessRaisedException:\n{OOM}\nDuring handling\nAssertionError: wrong", "", 1, None),
        ("MemoryError", HANDLED, 1, None),
        (f"{OOM}\nDefaultCPUAllocator: can't allocate memory", "", 1, None),
        (
            "RuntimeError: cuSolver internal error",
            "",
            0.95,
            "RuntimeError: cuSolver internal error",
        ),
        ("RuntimeError: cuSolver internal error", "", 0.8, None),
        ("RuntimeError: it failed", "pool: could not allocate", 0.8, "pool: could not allocate"),
        ("RuntimeError: it failed", "pool: could not allocate", 0.3, None),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", HANDLED, 1, None),
        ("KeyError: 'loss'", "", 1, None),
    ],
)
def test_another_failure_counts_by_its_words_or_by_a_full_device(message, output, fullness, words):
    shortage = of_error(message, output, Usage(part=fullness, of_others=fullness))
    assert (shortage and shortage.words) == words


@pytest.mark.parametrize(
    ("log", "counts"),
    [
        (OOM, True),
        (f"        raise {OOM}\n>   raise {OOM}", False),
        # pytest
        (f"E       {OOM}\n\nt.py:5: RuntimeError", True),
        (f"E       {OOM}\n\nE       assert 1 == 2\n\nt.py:9: AssertionError", False),
        (f"E   Failed: DID NOT RAISE <class 'ValueError'>\n{HANDLED}", False),
        (f"/src/t.py:6: assert 1 == 2\n{HANDLED}", False),
        (f"{HANDLED}\nFAILED t.py::test_it - assert 1 == 2", False),
        (f"E   AssertionError: it died: {OOM}\n\nt.py:9: AssertionError", True),
        (f"\x1b[1m\x1b[31mE   assert 1 == 2\x1b[0m\n{HANDLED}", False),
        (f"{HANDLED}\n  | ExceptionGroup: 1\n    | AssertionError: wrong", False),
        # unittest
        (f"ERROR: test_a (T.test_a)\n{OOM}", True),
        (f"{HANDLED}\nFAIL: test_a (T.test_a)\nAssertionError: 1 != 2", False),
        (f"{HANDLED}\nTraceback (most recent call last):\nAssertionError\n", False),
        # googletest and C
        (f"t.cc:2: Failure\nExpected:\n  status\n    Which is: {OOM}\n[  FAILED  ] T.A", True),
        (f"t.cc:2: Failure\n  Actual: {OOM}\nt.cc:3: Failure\nExpected equality", False),
        (f"t.cc:2: Failure\nExpected equality\n    Which is: 41\n{HANDLED}", False),
        (f"{HANDLED}\nk.cu:9: block: [0,0,0] Assertion `index < size` failed.", False),
        (f'unknown file: Failure\nC++ exception with description "{OOM}" thrown', True),
        (f"{HANDLED}\nF0000 t.cc:2] Check failed: a == b (1 vs. 2)", False),
        (f"{HANDLED}\nt: t.c:2: main: Assertion `a == b' failed.", False),
        (f"{HANDLED}\nMemoryError", False),
    ],
)
def test_a_log_counts_unless_it_shows_another_cause(tmp_path, log, counts):
    (path := tmp_path / "log").write_bytes(b"\xff\n" + f"{log}\n".encode())
    assert bool(of_log(str(path), 0, Usage())) == counts
    assert not of_log(str(path), path.stat().st_size, Usage())


def test_a_device_that_the_test_has_filled_by_itself_is_no_evidence():
    usage = Usage(part=0.95, of_others=0.03)
    assert not of_error("RuntimeError: the loss is NaN", "", usage)
    assert of_error("RuntimeError: the pool could not allocate", "", usage)


def test_a_long_message_is_quoted_in_part():
    assert len(of_error(OOM + " and so on" * 1000, "", Usage()).words) == 303
