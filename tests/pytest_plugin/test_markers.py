"""The marker, the fixture and excluded cases."""

import pytest

from support import suites
from support.stand_ins import UNKNOWN
from support.suites import cases_in

MARKED = """
import pytest

@pytest.mark.accelerator(gpus=2)
def test_pair(accelerators):
    assert [(d.vendor, d.index) for d in accelerators] == [("nvidia", 0), ("nvidia", 1)]

@pytest.mark.accelerator(vendor="amd")
def test_rocm(): assert False

@pytest.mark.accelerator(vendor="NVIDIA", min_capability="9.0")
def test_hopper(): pass

@pytest.mark.accelerator(min_capability=10.0)
def test_blackwell(): assert False

@pytest.mark.multiaccelerator
def test_jax_style(): pass
"""


@pytest.mark.oldest
@pytest.mark.parametrize("workers", ["0", "2"])
def test_cases_that_the_lease_cannot_serve_are_skipped_with_the_reason(machine, workers):
    machine.simulate("2xh100").write("test_marked.py", MARKED)
    output = machine.ok("exec", "--", "pytest", "-rs", "-n", workers)
    for words in (
        "needs 2 devices, and the lease has 1",
        "not made by amd",
        "below capability 10.0",
    ):
        assert words in output
    assert "3 cases skipped for lack of devices, and 1 multi-device case had only one" in output
    output = machine.ok("exec", "--gpus", "2", "--", "pytest", "-n", workers)
    assert "3 passed, 2 skipped" in output
    assert "warning: 2 cases skipped for lack of devices; `accelshard pytest` gives" in output


def test_a_later_architecture_does_not_stand_in_for_the_one_that_is_named(machine):
    machine.simulate("1xrtx5090").write(
        "test_kernels.py",
        """
        import pytest
        @pytest.mark.accelerator(min_capability="9.0")
        def test_portable(): pass
        @pytest.mark.accelerator(arch=["sm90", "sm100"])
        def test_data_centre(): assert False
        """,
    )
    output = machine.ok("exec", "--", "pytest", "-rs")
    assert ("1 passed, 1 skipped" in output, "sm120, not sm100 or sm90" in output) == (True, True)


def test_a_case_that_asks_for_more_of_a_device_than_the_lease_has_is_skipped(machine):
    machine.simulate("1xh100", slots=4).write(
        "test_sized.py",
        """
        import pytest
        @pytest.mark.accelerator(memory="10GiB")
        def test_small(): pass
        @pytest.mark.accelerator(memory="50%")
        def test_half(): pass
        @pytest.mark.accelerator(exclusive=True)
        def test_whole(): pass
        """,
    )
    output = machine.ok("exec", "--", "pytest", "-rs")
    assert "1 passed, 2 skipped" in output
    assert "needs 50% of a device, and the lease has 25%" in output
    assert "3 passed" in machine.ok("exec", "--exclusive", "--", "pytest")


def test_a_case_that_a_failed_memory_query_keeps_from_running_is_an_error(machine):
    machine.nvidia({"no_memory": UNKNOWN})
    machine.write(
        "test_sized.py",
        """
        import pytest
        @pytest.mark.accelerator(memory="1GiB")
        def test_sized(): pass
        @pytest.mark.accelerator(memory="1GiB", vendor="amd")
        def test_for_another_host(): pass
        """,
    )
    result = machine.run("exec", "--", "pytest")
    assert (result.returncode, "1 skipped, 1 error" in result.stdout) == (1, True)
    assert "nvidia:0 is faulty: its memory is unknown" in result.stdout


def test_on_the_cpu_every_marked_case_is_skipped(machine):
    machine.write("test_marked.py", MARKED)
    assert "1 passed, 4 skipped" in machine.ok("exec", "--", "pytest")


def test_a_mistyped_marker_is_an_error_not_a_skip(machine):
    machine.write("test_marked.py", MARKED.replace("gpus=2", "gpu=2"))
    result = machine.run("exec", "--", "pytest")
    assert result.returncode == 1
    assert "takes only gpus=" in result.stdout


@pytest.mark.oldest
def test_excluded_cases_are_skipped_with_their_reason(machine):
    machine.simulate("1xh100").write("test_suite.py", suites.PYTEST_SUITE)
    machine.write(
        "accelshard.toml",
        """
        [[exclude]]
        cases = ["TestSort.*", "test_plain[1]", "test_suite.test_plain[2]"]
        reason = "known to hang"
        [[exclude]]
        cases = ["test_plain"]
        when = { vendor = "amd" }
        reason = "not here"
        """,
    )
    output = machine.ok("exec", "--", "pytest", "-srs")
    assert cases_in(output) == ["test_plain[0]", "test_plain[3]", "test_plain[4]"]
    assert "excluded: known to hang" in output


@pytest.mark.parametrize(
    ("case", "excluded"),
    [
        ("sub/test_suite.py::test_plain[1]", ["test_plain[1]"]),
        ("./sub/test_suite.py::test_plain", suites.PYTEST_CASES[2:]),
        ("sub/test_suite.py::TestSort", suites.PYTEST_CASES[:2]),
        ("*::TestSort::test_m*", ["TestSort.test_merge"]),
        ("sub/test_suite.py", suites.PYTEST_CASES),
        ("test_suite.py::TestSort", []),
    ],
)
def test_an_exclusion_may_be_a_node_id(machine, case, excluded):
    machine.write("sub/test_suite.py", suites.PYTEST_SUITE)
    machine.write("accelshard.toml", f"[[exclude]]\ncases = '{case}'\nreason = 'r'")
    output = machine.ok("exec", "--", "pytest", "-s")
    assert sorted(cases_in(output) + excluded) == suites.PYTEST_CASES


def test_a_thousand_exclusions_take_a_few_lines(machine):
    name = "test_a_name_that_is_as_long_as_those_in_real_suites_of_numerical_kernels"
    machine.write(
        "test_many.py",
        f"import pytest\n@pytest.mark.parametrize('n', range(1010))\ndef {name}(n): pass",
    )
    entry = "[[exclude]]\ncases = 'test_many.py::{}[{}]'\nreason = 'it hangs on this hardware'\n"
    machine.write("accelshard.toml", "".join(entry.format(name, n) for n in range(1000)))
    result = machine.run("exec", "--", "pytest")
    assert "10 passed, 1000 skipped" in result.stdout
    assert "997 more exclusions" in result.stderr
    assert len(result.stderr.splitlines()) <= 6


@pytest.mark.parametrize("more", ["", "[[exclude]]\ncases = 'other'\nreason = 'r'"])
@pytest.mark.parametrize("options", ["-- pytest", "-- pytest -n2", "--shards 2 -- pytest"])
def test_a_case_that_a_need_in_the_file_names_is_skipped_on_too_little(machine, options, more):
    machine.simulate("2xh100").write(
        "test_it.py",
        """
        import pytest
        @pytest.mark.pair
        def test_marked(): assert False
        def test_named(): assert False
        @pytest.mark.pair
        @pytest.mark.accelerator(gpus=1)
        def test_whose_marker_wins(): pass
        """,
    )
    needs = "[[need]]\nmarkers = 'pair'\ngpus = 2\n[[need]]\ncases = '*_named'\nmemory = '50%'\n"
    machine.write("accelshard.toml", needs + more)
    output = machine.ok("exec", *options.split(), "-rsp")
    assert "needs 2 devices, and the lease has 1" in output
    assert "needs 50% of a device" in output
    assert "PASSED test_it.py::test_whose_marker_wins" in output
