"""Mixed requests from two users and several pid namespaces, under random SIGKILL and SIGSTOP.

Capacity is judged without the ledger. Each test connects to this program's socket and says which
devices it was shown; the kernel closes the connection when the test ends. So the connections open
at any moment are exactly the tests alive. Without root, there is one user and one namespace.

A test that starts while an earlier request is seen to be waiting counts as backfilled.
"""

import argparse
import contextlib
import os
import random
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from accelshard.base.statedir import StateDir
from accelshard.pool.ledger import LEASE, TICKET, Ledger, is_overdue, stamp_of

from support import users

DEVICES, SLOTS, AT_ONCE = 4, 4, 24
STUCK_AFTER = 90
KINDS = [(1, False)] * 12 + [(1, True)] * 3 + [(2, False), (2, True), (2, True), (4, True)]
TEST = """
import _socket, os, sys
link = _socket.socket(_socket.AF_UNIX)
link.connect(sys.argv[1])
seen = [os.environ["CUDA_VISIBLE_DEVICES"], os.environ["ACCELSHARD_SLOT"]]
link.send(" ".join([sys.argv[2], *seen]).encode())
link.recv(1)
os._exit(0)
"""


class Stress:
    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        self.is_root = os.geteuid() == 0
        self.accelshard = users.install_for_all(folder)
        subprocess.run([self.accelshard[0], "-m", "compileall", "-q", folder], check=True)
        self.state = folder / "state"
        self.state_dir = StateDir(str(self.state))
        self.address = str(folder / "socket")
        self.server = socket.socket(socket.AF_UNIX)
        self.server.bind(self.address)
        os.chmod(self.address, 0o777)
        self.server.listen(256)
        self.selector = selectors.DefaultSelector()
        self.selector.register(self.server, selectors.EVENT_READ)
        self.wrappers = {}  # process: when it started
        self.stopped = {}  # process: when to continue it
        self.tests = {}  # connection: slots by device, and when to end it
        self.numbers = {}  # connection: its ACCELSHARD_SLOT
        self.counts = Counter()

    def start_one(self):
        gpus, exclusive = self.random.choice(KINDS)
        slots = SLOTS if exclusive else 1
        test = [self.accelshard[0], "-IS", "-c", TEST, self.address, str(slots)]
        command = [*self.accelshard, *test]
        if self.is_root:
            command = users.as_user(self.random.choice([1, 2]), command)
            if self.random.random() < 0.5:
                command = ["unshare", "--pid", "--fork", "--mount-proc", *command]
        environment = {
            "PATH": "/usr/bin:/bin",
            "ACCELSHARD_STATE_DIR": str(self.state),
            "ACCELSHARD_SIMULATE": f"{DEVICES}xh100",
            "ACCELSHARD_SLOTS_PER_DEVICE": str(SLOTS),
            "ACCELSHARD_GPUS": str(gpus),
            "ACCELSHARD_EXCLUSIVE": str(exclusive),
        }
        process = subprocess.Popen(
            command, env=environment, cwd="/", start_new_session=True, stderr=subprocess.DEVNULL
        )
        process.harmed = False
        self.wrappers[process] = time.monotonic()
        if self.random.random() < 0.15:
            self.harm(self.random.choice(list(self.wrappers)))

    def harm(self, process):
        roll = self.random.random()
        if roll < 0.25:
            os.killpg(process.pid, signal.SIGSTOP)
            # Now and then, for long enough to be passed over in the queue.
            self.stopped[process] = time.monotonic() + (6 if roll < 0.005 else roll)
            self.counts["stops"] += 1
            return
        process.harmed = True
        self.counts["kills"] += 1
        family = [process.pid]
        with contextlib.suppress(OSError):
            for pid in family:
                family += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGCONT)
            os.kill(-process.pid if roll < 0.5 else self.random.choice(family), signal.SIGKILL)

    def serve(self):
        for key, _ in self.selector.select(0.005):
            if key.fileobj is self.server:
                self.selector.register(self.server.accept()[0], selectors.EVENT_READ)
            elif message := self.receive(key.fileobj):
                slots, mask, number = message.decode().split()
                held = dict.fromkeys(mask.split(","), int(slots))
                self.tests[key.fileobj] = (held, time.monotonic() + self.random.random() / 50)
                self.counts["leases"] += 1
                self.numbers[key.fileobj] = number
                self.counts["backfilled"] += self.has_passed_a_waiter(number)
                self.check_capacity()
            else:
                self.tests.pop(key.fileobj, None)
                self.numbers.pop(key.fileobj, None)
                self.selector.unregister(key.fileobj).fileobj.close()
        for link, (_, end) in self.tests.items():
            if time.monotonic() > end:
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_WR)

    @staticmethod
    def receive(link):
        with contextlib.suppress(ConnectionError):
            return link.recv(99)

    def check_capacity(self):
        loads, numbers = Counter(), Counter()
        for link, (held, _) in self.tests.items():
            # A test that has just ended reads as end-of-file; a live one would block.
            try:
                link.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
            except BlockingIOError:
                loads.update(held)
                numbers[self.numbers[link]] += 1
            except ConnectionError:
                pass
        self.counts["over"] += max(loads.values(), default=0) > SLOTS
        self.counts["twice"] += max(numbers.values(), default=0) > 1

    def has_passed_a_waiter(self, number):
        ledger = Ledger(self.state_dir)
        for lease in ledger.live(LEASE).values():
            if lease.slot == int(number):
                earlier = [name for name in ledger.live(TICKET) if stamp_of(name) < lease.arrival]
                return any(not is_overdue(self.state_dir.stat(name)) for name in earlier)
        return False

    def tend(self):
        now = time.monotonic()
        for process in [process for process, until in self.stopped.items() if until < now]:
            del self.stopped[process]
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGCONT)
        for process, started in list(self.wrappers.items()):
            if process.poll() is not None:
                self.counts["failed"] += bool(process.returncode) and not process.harmed
                del self.wrappers[process]
            elif now - started > STUCK_AFTER and not self.counts["stuck"]:
                self.counts["stuck"] = sum(now - t > STUCK_AFTER for t in self.wrappers.values())
                for other in self.wrappers:
                    other.harmed = True
                    os.killpg(other.pid, signal.SIGKILL)

    def run(self, leases):
        while (more := self.counts["leases"] < leases) or self.wrappers or self.tests:
            if self.counts["stuck"] or self.counts["failed"] > AT_ONCE:
                leases = 0
            if more and len(self.wrappers) < AT_ONCE:
                self.start_one()
            self.serve()
            self.tend()
        # A wrapper that was killed alone may have left a waiter or a starting test behind.
        deadline = time.monotonic() + 10
        while (left := self.live_entries()) and time.monotonic() < deadline:
            self.serve()
        self.counts["left"] = left

    def live_entries(self):
        live = 0
        for path in filter(Path.is_fifo, self.state.iterdir()):
            with (
                contextlib.suppress(FileNotFoundError),
                open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as fifo,
            ):
                live += fifo.read(1) is None
        return live


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="accelshard-stress-", dir="/dev/shm") as folder:
        os.chmod(folder, 0o777)
        stress = Stress(Path(folder), arguments.seed)
        stress.run(arguments.leases)
    counts = stress.counts
    who = "two users, in and out of pid namespaces" if stress.is_root else "one user"
    print(f"{counts['leases']} leases from {who}; {counts['backfilled']} backfilled")
    print(f"{counts['kills']} kills, {counts['stops']} stops")
    print(
        f"{counts['over']} over-capacity moments, {counts['stuck']} stuck waiters, "
        f"{counts['left']} leftover leases, {counts['twice']} slots held twice, "
        f"{counts['failed']} unprovoked failures"
    )
    sys.exit(any(counts[name] for name in ("over", "stuck", "left", "twice", "failed")))


if __name__ == "__main__":
    main()
