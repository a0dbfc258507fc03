"""Cases that run in a fork of their worker, or that make forks."""

import pytest

from support.recorded_suite import FORKS_EACH_CASE


def test_a_forked_case_has_its_deadline_and_its_own_stacks(suite):
    suite.load("pytest_timeout")
    suite.conftest(FORKS_EACH_CASE)
    suite.write("""
        @pytest.mark.timeout(1, func_only=True)
        def test_hangs(): print("all-" + "reduce"); hang()
        def test_next(): pass
    """)
    assert "1 failed, 1 passed" in suite.run("-n", "1", status=1)
    text = suite.failures()["test_hangs"]
    assert all(words in text for words in ("timeout of 1.0 s", "in hang\n", "all-reduce"))
    assert "_answer_forks" not in text


@pytest.mark.oldest
def test_a_conftest_that_leaves_the_lease_in_a_fork_is_an_error_before_any_case(suite):
    picks = "@pytest.fixture(autouse=True)\ndef pick(): os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'"
    suite.conftest(FORKS_EACH_CASE + picks)
    suite.write("def test_it(): pass")
    output = suite.run("-n", "1", status=125)
    assert "the fixture pick sets CUDA_VISIBLE_DEVICES=0,1" in output
    assert (suite.calls(), suite.failures()) == ([], {})
    assert "pointed the mask" not in output


@pytest.mark.parametrize("conftest", ["", FORKS_EACH_CASE], ids=["in-worker", "in-fork"])
def test_a_case_is_named_for_what_its_forks_do_to_the_mask(suite, conftest):
    suite.conftest(conftest)
    suite.write("""
        import multiprocessing, select, socket
        def run_ranks(work):
            ranks = [multiprocessing.get_context("fork").Process(target=work) for _ in range(4)]
            for rank in ranks: rank.start()
            for rank in ranks: rank.join()
            assert not any(rank.exitcode for rank in ranks)
        def pick(): os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        def pick_as_daemon():
            os.closerange(3, 100)
            sockets = [end for _ in range(48) for end in socket.socketpair()]
            pick()
            assert not select.select(sockets, [], [], 0)[0]
        def test_ranks(): run_ranks(pick)
        def test_daemons(): run_ranks(pick_as_daemon)
        def test_unsets(monkeypatch): monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        def test_innocent(): run_ranks(lambda: None)
    """)
    assert "devices: test_it.py::test_ranks test_it.py::test_unsets\n" in suite.run("-n", "1")
