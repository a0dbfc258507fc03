import pytest


@pytest.fixture(autouse=True)
def _two_gpus(machine):
    machine.simulate("2xh100")


@pytest.fixture
def plugins(machine):
    """Load only ours, xdist and those named, which halves the time that a pytest takes to start."""
    machine.load_plugins()
    return machine.load_plugins


@pytest.fixture(params=["together", "matrix", "bazel"])
def run_shards(request, machine):
    """Runs a command's shards in each of the three ways. Gives each call's result.

    The JUnit files are r-*.xml. "bazel" sets Bazel's variables; tests/bazel has the real one.
    """

    def run(total, *command):
        if request.param == "together":
            return [
                machine.run("exec", f"--shards={total}", "--junit-xml=r-all.xml", "--", *command)
            ]
        if request.param == "matrix":
            options = ["--junit-xml=r-{shard}.xml", "--"]
            return [
                machine.run("exec", f"--shard={n}/{total}", *options, *command)
                for n in range(total)
            ]
        return [machine.run("exec", "--", *command, **as_bazel(n, total)) for n in range(total)]

    def as_bazel(index, total):
        status, flag = machine.folder / f"status{index}", machine.folder / f"flag{index}"
        status.unlink(missing_ok=True)
        protocol = {"SHARD_INDEX": index, "TOTAL_SHARDS": total, "SHARD_STATUS_FILE": status}
        variables = {f"{p}_{k}": str(v) for p in ("TEST", "GTEST") for k, v in protocol.items()}
        xml = str(machine.cwd / f"r-{index}.xml")
        return variables | {
            "BAZEL_TEST": "1",
            "XML_OUTPUT_FILE": xml,
            "TEST_PREMATURE_EXIT_FILE": str(flag),
        }

    run.way = request.param
    return run
