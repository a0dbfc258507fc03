"""Starting a worker's parent, and connecting execnet to it."""

from __future__ import annotations

import os
import socket
import subprocess
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from execnet import Gateway, gateway_bootstrap, gateway_io


class Connection(gateway_io.Popen2IOMaster):
    """Connects to a worker's parent.

    execnet's own class passes on no descriptor, and reads until every fork of the worker has ended.
    """

    def __init__(self, spec: Any, execmodel: Any, descriptors: Collection[int]) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # a conftest may have set a default timeout
        with theirs:
            theirs.setblocking(True)
            self.popen = subprocess.Popen(
                gateway_io.popen_args(spec),
                stdin=subprocess.PIPE,
                stdout=theirs.fileno(),
                pass_fds=descriptors,
            )
        reader = open(os.dup(self._socket.fileno()), "rb")  # noqa: SIM115 (`makefile` reads in Python)
        super(gateway_io.Popen2IOMaster, self).__init__(self.popen.stdin, reader, execmodel)

    def wait_and_hang_up(self) -> int | None:
        """Give the parent's exit status. What the worker has sent can still be read."""
        status = self.wait()
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)
        return status


def open_gateway(group: Any, spec: Any, descriptors: Collection[int]) -> Any:
    spec.execmodel = spec.execmodel or group.remote_execmodel.backend
    connection = Connection(spec, group.execmodel, descriptors)
    try:
        # Given a Python by name, execnet would send its own source for the worker to compile.
        gateway_bootstrap.bootstrap_import(connection, spec)
    except EOFError:  # it has died, as the gateway's first use will show
        connection.wait()
    gateway = Gateway(connection, spec)
    group._register(gateway)
    return gateway
