"""The memory sampler's share of a core, with 64 tests running on 8 GPUs."""

import time

import psutil
from harness import eventually, host, row

from support import sysfs
from support.gpus import Gpus

TESTS, GPUS, SECONDS = 64, 8, 30
# Each changes what it holds five times a second, under a shell, with 30 files open.
CHURN = """
files = [open(os.devnull) for _ in range(30)]
open(os.environ["TEST_SHARD_STATUS_FILE"], "w").close()
{begin}
tell("up" + os.environ["TEST_SHARD_INDEX"])
while True:
    for step in (1, -1):
        {change}
        time.sleep(0.2)
"""
NVML = CHURN.format(begin="allocate(500)", change="allocate(step)")
FDINFO = CHURN.format(
    begin="client = os.memfd_create('renderD128'); gpu = int(os.environ['ROCR_VISIBLE_DEVICES'])",
    change="os.pwrite(client, f'drm-client-id: {os.getpid()}\\ndrm-pdev: 0000:0{gpu + 1}:00.0\\n"
    "drm-total-vram: {500 + step} MiB\\n'.encode(), 0)",
)
CASES = f"""
import time, pytest, vram
@pytest.mark.parametrize("n", range({TESTS * 100}))
def test_it(n, worker_id):
    vram.tell("up" + worker_id); vram.allocate(100); time.sleep(1); vram.allocate(-100)
"""


def measure(name, gpus, run):
    while len(list(gpus.folder.glob("up*"))) < TESTS:
        assert run.poll() is None, run.stderr.read()
        time.sleep(1)
    family = psutil.Process(run.pid).children(recursive=True)
    [sampler] = [each for each in family if "accelshard.memory.sampler" in each.cmdline()]
    [trace] = [file.path for file in sampler.open_files() if file.path.endswith("/trace")]

    def so_far():
        with open(trace) as file:
            return sum(sampler.cpu_times()[:2]), file.read().count("looked")

    time.sleep(5)
    before = so_far()
    time.sleep(SECONDS)
    cpu, looks = ((after - first) / SECONDS for first, after in zip(before, so_far(), strict=True))
    row(name, f"{cpu:.2%} of a core, {looks:.1f} samples a second", "under 2%", cpu < 0.02)
    gpus.machine.stop_all()
    eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in family))


def shards(gpus, code):
    command = ["sh", "-c", '"$@"; exit', "sh", *gpus.program(code)]
    return gpus.machine.start(
        "exec", "--measure", "--slots-per-device=8", f"--shards={TESTS}", "--", *command
    )


def main():
    with host(0) as machine:
        gpus = Gpus(machine)
        gpus.install(*[{}] * GPUS)
        measure("NVML, shards", gpus, shards(gpus, NVML))
    with host(0) as machine:
        gpus = Gpus(machine)
        machine.nvidia()
        sysfs.kfd(machine.sysroot, *[{}] * GPUS)
        machine.env["ACCELSHARD_SYSROOT"] = str(machine.sysroot)
        machine.drm()
        measure("fdinfo, shards", gpus, shards(gpus, FDINFO))
    with host(0) as machine:
        gpus = Gpus(machine)
        gpus.install(*[{}] * GPUS)
        machine.write("test_it.py", CASES)
        machine.env |= {"PYTHONPATH": str(gpus.folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        measure("NVML, pytest workers", gpus, machine.start("pytest", "-qq", f"-n{TESTS}"))


if __name__ == "__main__":
    main()
