"""What the benchmarks share. They borrow the tests' stand-in driver and offline Bazel."""

import argparse
import compileall
import contextlib
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import accelshard

from support import bazel, stand_ins
from support.machine import ACCELSHARD, Machine, eventually

__all__ = ["ACCELSHARD", "bazel", "eventually", "host", "peer_script", "row"]


def peer_script(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("peer", type=Path, help="JAX's build/parallel_accelerator_execute.sh")
    return parser.parse_args().peer.resolve(strict=True)


@contextlib.contextmanager
def host(gpus):
    """A machine with so many H100s, seen through the real nvidia-ml-py."""
    compileall.compile_dir(accelshard.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory(prefix="accelshard-benchmark-", dir="/dev/shm") as name:
        folder = Path(name)
        machine = Machine(folder, folder / "state", lambda: stand_ins.compile_libraries(folder))
        machine.nvidia(*[{}] * gpus)
        del machine.env["ACCELSHARD_SYSROOT"]
        try:
            yield machine
        finally:
            machine.stop_all()


def row(measure, result, target="", met=None):
    verdict = {None: "", True: "met", False: "MISSED"}[met]
    print(f"{measure:<44} {result:<44} {target:<16} {verdict}".rstrip(), flush=True)
