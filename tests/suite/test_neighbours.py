"""Keeping workers out of each other's ports, cores and devices."""

import os
import socket

import pytest

from accelshard.pytest_plugin.suite import rendezvous

PORTS = ("MASTER_PORT", "PET_MASTER_PORT")
PAIR = f"""
@needs(gpus=2, exclusive=True)
def test_ring_{{}}():
    import socket
    servers = [socket.create_server(("127.0.0.1", int(os.environ[name]))) for name in {PORTS}]
    meet("listening", 2)
"""


def test_workers_get_ports_of_their_own_and_a_part_of_the_cores(suite):
    suite.conftest("""
        os.environ.setdefault("MASTER_PORT", "29500")
        def pytest_sessionstart(): os.environ.setdefault("PET_MASTER_PORT", "29400")
    """)
    for name in "ab":
        suite.write(PAIR.format(name), f"test_{name}.py")
    suite.run("-n", "2")
    threads = str(max(1, len(os.sched_getaffinity(0)) // 2))
    assert all(0 < int(call.env["OMP_NUM_THREADS"]) <= int(threads) for call in suite.calls())


def test_a_suite_that_forbids_one_of_those_is_told_how_to_go_without(suite):
    suite.conftest("assert os.environ.get('MASTER_PORT') != ''")
    suite.write("""
        @pytest.mark.parametrize("n", range(5))
        def test_it(n):
            is_clean = not {"OMP_NUM_THREADS", "MASTER_PORT"} & os.environ.keys()
            assert is_clean
    """)
    assert "`OMP_NUM_THREADS= accelshard pytest`" in suite.run("-n1", status=1)
    assert "were given" not in suite.run("-n1", OMP_NUM_THREADS="", MASTER_PORT="")


def test_what_the_user_set_stands(suite):
    suite.write("def test_it(): pass")
    given = {"MASTER_PORT": "1234", "PET_MASTER_PORT": "1235", "OMP_NUM_THREADS": "7"}
    suite.run(**given)
    assert suite.ran()["test_it"].env.items() >= given.items()


def test_no_port_is_given_twice_or_while_it_is_in_use(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        taken, free = busy.getsockname()[1], rendezvous.Ports()
        port = int(free.variables["MASTER_PORT"])
        monkeypatch.setattr(rendezvous, "_BLOCKS", range(port, taken + 1, taken - port))
        assert not rendezvous.Ports().variables
        free.close()


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (
            "def pytest_runtest_setup(): os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'",
            "the hook pytest_runtest_setup sets CUDA_VISIBLE_DEVICES=0,1 in gw",
        ),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'", "sets CUDA_VISIBLE_DEVICES=0,1 in gw"),
        ("del os.environ['CUDA_VISIBLE_DEVICES']", "unsets CUDA_VISIBLE_DEVICES in gw"),
        (
            "@pytest.fixture(autouse=True)\ndef pick(): os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'",
            "the fixture pick sets CUDA_VISIBLE_DEVICES=0,1 in gw",
        ),
    ],
)
def test_a_conftest_that_leaves_the_lease_is_an_error_before_any_case(suite, change, said):
    """The masks name two devices, since any single one may be the lease of the only worker."""
    suite.conftest(change)
    for name in "ab":
        suite.write("@needs(exclusive=True)\ndef test_it(): pass", f"test_{name}.py")
    output = suite.run("-n", "2", status=125)
    assert (said in output, "remove the code that picks devices" in output) == (True, True)
    assert not suite.calls()


def test_a_conftest_may_narrow_its_lease(suite):
    suite.conftest("os.environ['CUDA_VISIBLE_DEVICES'] = DEVICES[0]")
    suite.write("@needs(gpus=2)\ndef test_it(): pass")
    assert suite.run().count("warning: the suite changes CUDA_VISIBLE_DEVICES") == 1


def test_a_fixture_may_empty_the_environment(suite):
    suite.conftest("""
        @pytest.fixture(autouse=True)
        def clean(monkeypatch): monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    """)
    suite.write("def test_it(): pass")
    assert "1 case pointed the mask outside" in suite.run()


def test_a_case_that_leaves_the_lease_is_named_and_takes_no_other_along(suite):
    suite.write("""
        @pytest.fixture(scope="class")
        def hidden():
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            yield
            os.environ["CUDA_VISIBLE_DEVICES"] = MASK
        class TestHidden:
            def test_it(self, hidden): pass
        def test_hides(monkeypatch): monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        @__import__("unittest.mock").mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0,1")
        def test_borrows(): pass
        def test_lends(): subprocess.run("true", env={b"CUDA_VISIBLE_DEVICES": b"0,1"})
        def test_passes_on(): subprocess.run("true", env=dict(os.environ))
        def test_takes(): os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        def test_next(): assert os.environ["CUDA_VISIBLE_DEVICES"] == MASK
    """)
    output = suite.run("-n", "1")
    assert "3 cases pointed the mask outside the lease" in output
    assert (
        "devices: test_it.py::test_borrows test_it.py::test_lends test_it.py::test_takes\n"
        in output
    )
