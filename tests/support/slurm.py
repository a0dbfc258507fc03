"""A real Slurm cluster in namespaces of its own: a head, and nodes with stand-in GPUs."""

import collections
import contextlib
import os
import re
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import bazel, stand_ins
from support.machine import PATIENCE, ROOT, eventually, read_line

PATH = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")

CONFIG = """\
ClusterName=test
SlurmctldHost=head
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool-%n
SlurmdPidFile=/run/%n.pid
MailProg=/bin/true
MpiDefault=none
# These two need no cgroup.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
# A node may claim more than the host has.
SlurmdParameters=config_overrides
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
# With one, a node reports the end of a job in a message that wakes the scheduler.
Epilog=/bin/true
# Ended jobs stay for `wait` to see.
MinJobAge=3600
PartitionName=all Nodes=ALL Default=YES
NodeName=DEFAULT CPUs=16 RealMemory=65536
"""

# The first process of the outer pid namespace: when it ends, the kernel ends all the others.
HEAD = """\
hostname head
mount --bind hosts /etc/hosts
mount -t tmpfs -o mode=755 none /run
mkdir /run/munge /run/state /run/driver /run/tmp
ip link set lo up
ip link add name switch type bridge
ip address add 10.0.0.1/24 dev switch
ip link set switch up
head -c 128 /dev/urandom > /run/munge/key
munged --force --key-file /run/munge/key --seed-file /run/munge/seed --log-file "$PWD/munged.log"
slurmctld -D -i > head.log 2>&1 &
# A node that finds no controller is slow to try again.
until [ "$(ss -Hltn sport 6817)" ]; do kill -0 $!; sleep 0.02; done
exec 3< /proc/self/ns/net  # for the nodes to plug into
for node in $(cat nodes); do $UNSHARE sh -e node.sh "${node%=*}" "${node#*=}" "$@" & done
echo started
cat  # until the test closes the pipe, or dies
"""

NODE = """\
name=$1 address=$2
shift 2
exec > "$name.log" 2>&1
hostname "$name"
ip link set lo up
ip link add name eth0 type veth peer name "$name" netns /proc/self/fd/3
nsenter --net=/proc/self/fd/3 ip link set "$name" master switch up
ip address add "$address/24" dev eth0
ip link set eth0 up
mount --bind "$name" /run/driver
mount -t tmpfs none /dev/shm
mount -t tmpfs none /run/tmp
for kept; do mkdir -p "/run$kept"; mount --bind "$kept" "/run$kept"; done
mount --rbind /run/tmp /tmp
slurmd -D 3<&- &
wait  # and reap the orphans
"""


def require_slurm():
    probe = [*UNSHARE, "true"]
    if os.geteuid() or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs root, for the namespaces of a cluster")
    programs = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "ss")
    if not all(shutil.which(program, path=PATH) for program in programs):
        bazel.unavailable("Slurm (Debian: slurmctld, slurmd, iproute2) is not installed")


class Cluster:
    """Nodes n0, n1 and so on, with that many GPUs each. The daemons log in `folder`/slurm."""

    def __init__(self, folder, libraries, gpus=(2, 2, 4)):
        self.folder = folder
        self.files = folder / "slurm"
        self.nodes = [f"n{n}" for n in range(len(gpus))]
        (self.files / "sysroot/dev").mkdir(parents=True)
        self.env = {
            "PATH": PATH,
            "HOME": str(folder),
            "SLURM_CONF": str(self.files / "slurm.conf"),
            "ACCELSHARD_SYSROOT": str(self.files / "sysroot"),  # hides the host's real devices
            "LD_LIBRARY_PATH": "/run/driver",  # each node mounts its own there
        }
        files = {
            "head.sh": HEAD,
            "node.sh": NODE,
            "slurm.conf": CONFIG,
            "cgroup.conf": "CgroupPlugin=cgroup/v1\n",  # v2 would want systemd, even unused
            "hosts": "127.0.0.1 localhost\n10.0.0.1 head\n",
            "gres.conf": "",
            "nodes": "",
        }
        for n, (node, count) in enumerate(zip(self.nodes, gpus, strict=True)):
            uuids = [f"GPU-{i:x}a5e{n:04x}-1111-2222-3333-444455556666" for i in range(count)]
            stand_ins.install_nvml(libraries, self.files / node, [{"uuid": u} for u in uuids], {})
            files["hosts"] += f"10.0.0.{n + 2} {node}\n"
            files["nodes"] += f"{node}=10.0.0.{n + 2}\n"
            files["slurm.conf"] += f"NodeName={node} Gres=gpu:{count}\n"
            for i in range(count):  # Slurm wants a device for each, but never opens it
                os.mknod(self.files / node / f"nvidia{i}", stat.S_IFCHR, os.makedev(195, i))
                files["gres.conf"] += (
                    f"NodeName={node} Name=gpu File=/run/driver/nvidia{i} Flags=nvidia_gpu_env\n"
                )
        for name, text in files.items():
            (self.files / name).write_text(text)

    def __enter__(self):
        # A node's private /tmp must not hide these.
        needed = {str(self.folder), str(ROOT), sys.prefix, sys.base_prefix}
        kept = sorted(path for path in needed if path.startswith("/tmp/"))
        self._outer = subprocess.Popen(
            [*UNSHARE, "sh", "-e", "head.sh", *kept],
            env=self.env | {"UNSHARE": shlex.join(UNSHARE)},
            cwd=self.files,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            assert read_line(self._outer.stdout) == "started", f"see the logs in {self.files}"
            idle = ("sinfo", "--noheader", "--Node", "--format=%t")
            eventually(lambda: self._ok(*idle).split() == ["idle"] * len(self.nodes))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._outer.communicate(timeout=PATIENCE)

    def call(self, *command, cwd=None, **variables):
        """Run a command on the head. A job inherits its variables."""
        pids = f"/proc/{self._outer.pid}/ns/pid_for_children"
        enter = ["nsenter", f"--target={self._outer.pid}", "-n", "-m", "-u", f"--pid={pids}"]
        return subprocess.run(
            [*enter, "env", f"--chdir={cwd or self.folder}", *map(str, command)],
            env=self.env | variables,
            input="",
            capture_output=True,
            errors="surrogateescape",
            timeout=5 * PATIENCE,
        )

    def _ok(self, *command, **variables):
        result = self.call(*command, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def submit(self, *arguments, cwd=None, **variables):
        job = self._ok("sbatch", "--parsable", *arguments, cwd=cwd, **variables).strip()
        self._nudge()
        return job

    def _nudge(self):
        """The scheduler looks at the queue once a second, but also whenever an allocation ends."""
        self.call("salloc", "--priority=TOP", "--immediate", "true")

    def show(self, job):
        """What scontrol says of a job, or of each task of an array, in the order of the tasks."""
        lines = self._ok("scontrol", "--oneliner", "show", "job", job).splitlines()
        tasks = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
        return sorted(tasks, key=lambda t: int(re.match(r"\d+", t.get("ArrayTaskId", "0"))[0]))

    def wait(self, job):
        """Gives each task's exit code: -N after signal N, and None if it never ran."""

        def ended():
            tasks = self.show(job)
            return all(task["JobState"] in ENDED for task in tasks) and tasks

        return [_exit_code(task) for task in eventually(ended)]

    def kill_and_requeue(self, job):
        """`job` is a running job's id, or a task's, as in 12_3."""
        [task] = self.show(job)
        # All are stopped first, so that none sees another die. Slurm's stay so until the requeue,
        # or they would report a failure, and what depends on the job would start.
        stopped = {}
        while (found := _processes(self._outer.pid, int(task["JobId"]))).keys() - stopped.keys():
            _signal(found, signal.SIGSTOP)
            stopped |= found
        assert stopped, "the job has no processes yet"
        # Children first: the kernel wakes a stopped group that loses its parent.
        _signal([pid for pid in reversed(stopped) if not stopped[pid]], signal.SIGKILL)
        self._ok("scontrol", "requeue", job)
        _signal([pid for pid in stopped if stopped[pid]], signal.SIGCONT)
        eventually(lambda: self.show(job)[0]["JobState"] == "PENDING")
        # A node refuses a credential made in the same second as it revoked the last one.
        time.sleep(1.02 - time.time() % 1)
        self._ok("scontrol", "update", f"JobId={job}", "StartTime=now")
        self._nudge()


def _exit_code(task):
    status, number = map(int, task["ExitCode"].split(":"))
    return status or -number or (0 if task["JobState"] == "COMPLETED" else None)


def _signal(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _processes(outer, job):
    """The job's processes under `outer`, each with whether it is one of Slurm's supervisors."""
    children = collections.defaultdict(list)
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            children[int((path / "stat").read_text().rpartition(") ")[2].split()[1])].append(path)

    def walk(parent, inside):
        for path in children[parent]:
            with contextlib.suppress(OSError):
                is_slurms = (path / "cmdline").read_bytes().startswith(b"slurmstepd: [%d." % job)
                # An orphan has only its environment to show whose it is.
                marked = b"SLURM_JOB_ID=%d" % job in (path / "environ").read_bytes().split(b"\0")
                if belongs := inside or is_slurms or marked:
                    yield int(path.name), is_slurms
                yield from walk(int(path.name), belongs)

    return dict(walk(outer, False))
