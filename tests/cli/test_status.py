"""`accelshard status --watch`."""

import os
import pty
import signal

from support.machine import ACCELSHARD, PATIENCE


def test_status_watch_follows_the_pool_until_ctrl_c(machine):
    controller, terminal = pty.openpty()
    script = f"exec {ACCELSHARD} status --watch >{os.ttyname(terminal)}"
    watcher = machine.simulate("1xh100").spawn("sh", "-c", script, TERM="xterm", COLUMNS="120")

    def see(text):
        seen = b""
        while text not in seen:
            seen += os.read(controller, 4096)

    see(b"No leases")
    machine.hold(TEST_TARGET="//:newcomer")
    see(b"//:newcomer")
    watcher.send_signal(signal.SIGINT)
    see(b"\x1b[?1049l")  # the terminal's own screen is back
    assert watcher.wait(PATIENCE) == 0
    os.close(controller)
    os.close(terminal)
