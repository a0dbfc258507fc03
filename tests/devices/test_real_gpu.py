"""On a host with a real NVIDIA GPU, PyTorch and JAX. Skipped anywhere else."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.machine import PATIENCE, read_line

pytestmark = pytest.mark.skipif(
    not (Path("/dev/nvidiactl").exists() and all(map(importlib.util.find_spec, ("torch", "jax")))),
    reason="needs an NVIDIA GPU, PyTorch and JAX",
)

TORCH = """
import torch
assert torch.ones(8, device="cuda").sum().item() == 8
print(torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid, flush=True)
"""
JAX = """
import jax
assert jax.numpy.ones(8).sum() == 8
[device] = jax.devices("gpu")
stats = device.memory_stats()
print(stats["bytes_limit"], stats["pool_bytes"], flush=True)
"""
COUNT = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""
MASKS = (
    "|0| 0|0 |0,|0,1|1,0|0,0|-1|0,-1|0x|00|+0|-0|a,0|,0|0.5|all|GPU-|{whole}|{upper}|"
    "{lower}|{bare}|{short}|{whole},0|0,{whole}| {whole}|{whole} |"
    "{whole}x|{whole},{whole}|GPU-{digits}"
)
CUPY = "import cupy; a = cupy.ones(1 << 30, 'int8'); print('fits'); cupy.ones(2 << 30, 'int8')"
STAY = "import sys; sys.stdin.read()"
# Each holds so many bytes.
HOLD = {
    "torch": "import torch; x = torch.ones({}, dtype=torch.int8, device='cuda'); x[0].item()",
    "jax": "import jax; x = jax.numpy.ones({}, 'int8').block_until_ready()",
}
COLLIDING = """
import os, time

def meet(mine, theirs):
    open(mine, "w").close()
    deadline = time.monotonic() + 120
    while "COLLIDE" in os.environ and not os.path.exists(theirs):
        assert time.monotonic() < deadline
        time.sleep(0.05)

def test_hog():
    {hog}
    time.sleep(1)  # for the sampler
    meet("full", "tried")

def test_victim():
    meet("ready", "full")
    try:
        {victim}
        time.sleep(1)
    finally:
        open("tried", "w").close()
"""
# For each framework, sound work and a device-side assert.
ASSERTING = {
    "torch": """
import torch
def work(): assert torch.ones(8, device="cuda").sum().item() == 8
def fault(): torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")].item()
""",
    "cupy": """
import cupy
def work(): assert cupy.ones(8).sum().item() == 8
def fault():
    source = 'extern "C" __global__ void check() { assert(threadIdx.x); }'
    cupy.RawKernel(source, "check")((1,), (1,), ())
    cupy.cuda.runtime.deviceSynchronize()
""",
}
SPOILING = """
import contextlib, os, pytest

def test_wrong(): work(); open("pid", "w").write(str(os.getpid())); assert False
def test_same_worker(): assert open("pid").read() == str(os.getpid())
def test_guilty(): fault()
def test_between(): work()
def test_guilty_in_silence(capfd):
    with contextlib.suppress(RuntimeError): fault()
    capfd.readouterr()
    assert False
@pytest.mark.parametrize("n", range(5))
def test_later(n): work()
"""


@pytest.fixture
def host(machine):
    machine.env = os.environ | {"ACCELSHARD_STATE_DIR": str(machine.state)}
    machine.env["ACCELSHARD_ESTIMATES"] = str(machine.folder / "estimates.json")
    machine.env.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
    return machine


def used_mib():
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
    return json.loads(subprocess.check_output(["nvidia-smi", *query]))


def test_devices_agree_with_nvidia_smi(host):
    query = ["--query-gpu=uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    rows = subprocess.check_output(["nvidia-smi", *query], text=True).splitlines()
    assert rows == [
        f"{d['id']}, {d['name']}, {d['memory_bytes'] >> 20}, {int(d['arch'][2:]) / 10}"
        for d in host.devices()
    ]


@pytest.mark.parametrize("ids", ["auto", "uuid"])
def test_doctor_verifies_every_lease_with_the_real_driver(host, ids):
    count = sum(device["usable"] for device in host.devices())
    leases = count + (count > 1)
    assert f"{leases} of {leases} lease" in host.ok("doctor", "--verify", ACCELSHARD_IDS=ids)


@pytest.mark.parametrize("mask", MASKS.split("|"))
def test_a_mask_shows_as_many_devices_as_the_driver_counts(host, mask):
    uuid = host.devices()[0]["id"]
    forms = {"whole": uuid, "upper": uuid.upper(), "lower": uuid.lower(), "bare": uuid[4:]}
    mask = mask.format(**forms, short=uuid[:8], digits=uuid[4:].replace("-", ""))
    host.env["CUDA_VISIBLE_DEVICES"] = mask
    counted = host.call(sys.executable, "-c", COUNT).stdout
    assert sum(device["usable"] for device in host.devices()) == int(counted)


@pytest.mark.parametrize("ids", ["auto", "uuid"])
def test_pytorch_sees_exactly_the_leased_gpu(host, ids):
    output = host.ok("exec", "--ids", ids, "--", sys.executable, "-c", TORCH)
    assert output.split() == ["1", host.runs()[0]["devices"][0].removeprefix("GPU-")]


def test_no_lease_shows_no_gpu(host):
    code = "import torch; print(torch.cuda.is_available())"
    assert host.ok("exec", "--gpus", "0", "--", sys.executable, "-c", code) == "False\n"


def test_jax_and_pytorch_share_a_gpu_and_the_next_test_waits(host):
    host.env |= {"ACCELSHARD_SLOTS_PER_DEVICE": "6", "CUDA_VISIBLE_DEVICES": "0"}
    tests = [host.start("exec", "--", sys.executable, "-c", c + STAY) for c in (JAX, TORCH) * 3]
    lines = [read_line(test.stdout).split() for test in tests]
    assert all(int(pool_bytes) < 1 << 30 for _, pool_bytes in lines[::2])
    assert [count for count, _ in lines[1::2]] == ["1"] * 3
    waiter = host.request().queued()
    tests[0].stdin.close()
    assert tests[0].wait(PATIENCE) == 0
    waiter.granted()


def test_memory_caps_jax(host):
    code = JAX + "jax.numpy.ones(6 << 30, 'int8').block_until_ready()"
    result = host.run("exec", "--memory", "4GiB", "--", sys.executable, "-c", code)
    assert int(result.stdout.split()[0]) == pytest.approx(4 << 30, rel=0.05)
    assert "RESOURCE_EXHAUSTED" in result.stderr


def test_memory_caps_cupy(host):
    pytest.importorskip("cupy")
    result = host.run("exec", "--memory", "2GiB", "--", sys.executable, "-c", CUPY)
    assert result.stdout == "fits\n"
    assert "OutOfMemoryError" in result.stderr


def test_a_leaked_process_has_left_the_gpu_when_the_lease_ends(host):
    fill = "import torch, time; x = torch.ones(8 << 30, dtype=torch.int8, device='cuda')"
    script = f'(setsid "$0" -c "{fill}; print(flush=True); time.sleep(600)" &) | head -n 1'
    assert "leaked" in host.run("exec", "--", "sh", "-c", script, sys.executable).stderr
    assert used_mib() < 1024


def test_a_gpu_filled_from_outside_is_noticed(host):
    fill = "import torch; x = torch.empty(torch.cuda.mem_get_info()[0] // 5, device='cuda');"
    outsider = host.spawn(sys.executable, "-c", fill + "print('full', flush=True);" + STAY)
    assert read_line(outsider.stdout) == "full"
    assert "mostly filled" in host.ok("devices")


def test_xdist_workers_each_compute_on_the_gpu(host):
    host.write(
        "test_gpu.py",
        """
        import pytest, torch

        @pytest.mark.accelerator(vendor="nvidia", min_capability="6.0")
        @pytest.mark.parametrize("n", range(16))
        def test_sum(n, accelerators):
            assert torch.ones(n, device="cuda").sum() == n
            assert accelerators[0].id.endswith(str(torch.cuda.get_device_properties(0).uuid))
        """,
    )
    options = ["--slots-per-device", "4", "--", sys.executable, "-m", "pytest", "-n", "6"]
    output = host.ok("exec", *options, CUDA_VISIBLE_DEVICES="0")
    assert "lowered to 4" in output
    assert "16 passed" in output


def test_a_suite_gives_each_case_what_it_asks_for(host):
    host.write(
        "test_gpu.py",
        """
        import pytest, torch

        @pytest.mark.parametrize("count", [
            1,
            pytest.param(0, marks=pytest.mark.accelerator(gpus=0)),
            pytest.param(1, marks=pytest.mark.accelerator(exclusive=True)),
            pytest.param(2, marks=pytest.mark.accelerator(gpus=2)),
        ])
        def test_count(count):
            assert torch.cuda.device_count() == count
            assert torch.ones(3, device="cuda" if count else "cpu").sum() == 3
        """,
    )
    assert "3 passed, 1 skipped" in host.ok("pytest", CUDA_VISIBLE_DEVICES="0")


@pytest.mark.parametrize("framework", ASSERTING)
def test_a_device_side_assert_costs_one_case(host, framework):
    pytest.importorskip(framework)
    host.write("test_gpu.py", ASSERTING[framework] + SPOILING)
    result = host.run("pytest", "-n1", "-p", "no:randomly", CUDA_VISIBLE_DEVICES="0")
    assert "3 failed, 7 passed in" in result.stdout
    assert "test_guilty_in_silence, it has a spoilt context (CUDA error 710)" in result.stdout


@pytest.mark.parametrize("framework", HOLD)
def test_a_peak_is_a_known_allocation_and_the_context(host, framework):
    # JAX's default allocator takes more than it is asked for.
    host.env |= {"CUDA_VISIBLE_DEVICES": "0", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    idle = used_mib()
    empty = host.spawn(
        sys.executable, "-c", f"{HOLD[framework].format(8)}; print(flush=True);{STAY}"
    )
    read_line(empty.stdout)
    context = (used_mib() - idle) << 20
    empty.stdin.close()
    assert empty.wait(PATIENCE) == 0
    code = HOLD[framework].format(2 << 30) + "; import time; time.sleep(1)"
    host.ok("exec", "--measure", "--", sys.executable, "-c", code)
    assert host.runs()[0]["peak_memory_bytes"] == pytest.approx((2 << 30) + context, rel=0.1)


@pytest.mark.parametrize(("hog", "victim"), [("torch", "jax"), ("jax", "torch")])
def test_a_suite_that_overflows_fails_then_passes_on_retry_then_passes(host, hog, victim):
    def run(*options, **variables):
        for event in ("full", "tried"):
            (host.cwd / event).unlink(missing_ok=True)
        result = host.run("pytest", "-n2", *options, **variables)
        return result.returncode, result.stdout

    host.env["CUDA_VISIBLE_DEVICES"] = "0"
    most = host.devices()[0]["memory_bytes"] * 6 // 10
    holds = {"hog": HOLD[hog].format(most), "victim": HOLD[victim].format(most)}
    host.write("test_gpu.py", COLLIDING.format(**holds))
    status, output = run(COLLIDE="1", ACCELSHARD_ESTIMATES="elsewhere.json")
    assert status == 1, output
    assert (
        "test_victim ran out of memory on nvidia:0, beside test_gpu.py::test_hog, which" in output
    )
    status, output = run("--retry-oom", COLLIDE="1")
    assert (status, "1 passed on retry" in output) == (0, True), output
    status, output = run()
    assert (status, "2 passed" in output, "device memory" in output) == (0, True, False), output


def test_a_case_is_retried_after_its_worker_has_kept_memory(host):
    host.env["CUDA_VISIBLE_DEVICES"] = "0"
    [device] = [each for each in host.devices() if each["usable"]]
    host.write(
        "test_gpu.py",
        f"""
        import pytest
        kept = []
        @pytest.mark.accelerator(exclusive=True, arch={device["arch"]!r})
        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            {HOLD["torch"].format(device["memory_bytes"] * 6 // 10)}; kept.append(x)
        """,
    )
    assert "1 passed, 1 passed on retry" in host.ok("pytest", "-n1", "--retry-oom")


def test_strict_memory_stops_pytorch(host):
    code = HOLD["torch"].format(6 << 30) + "; import time; time.sleep(1)"
    command = ["--memory", "4GiB", "--", sys.executable, "-c", code]
    assert host.run("exec", *command).returncode == 0
    result = host.run("exec", "--strict-memory", *command)
    version = importlib.metadata.version("torch").split(".")
    is_capped = (int(version[0]), int(version[1])) >= (2, 10)
    assert result.returncode == 1
    assert ("out of memory" if is_capped else "that it states") in result.stderr
