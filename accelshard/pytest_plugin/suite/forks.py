"""In a worker: letting its forks speak to the main process, as under pytest-forked they must."""

from __future__ import annotations

import marshal
import os
import socket
from _thread import start_new_thread  # so that a suite which counts its threads finds no more
from collections.abc import Callable
from contextlib import suppress
from os import close, fstat, getpid, pipe, read, write  # a suite may mock `os`
from socket import recv_fds, send_fds
from typing import Any

_LONGEST_MESSAGE = 1 << 16


class InWorker:
    """A function that runs in the worker even if a fork calls it, and that gives yes or no.

    A fork cannot use the worker's channel, since it has none of execnet's threads.
    """

    def __init__(self, function: Callable[..., bool]) -> None:
        self._function, self._pid = function, getpid()
        self._workers_end, self._forks_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._inode = fstat(self._forks_end.fileno()).st_ino
        # Or else a fork that outlives the worker would wait for its answer for ever.
        os.register_at_fork(after_in_child=self._workers_end.close)
        start_new_thread(self._answer_forks, ())

    def __call__(self, *arguments: Any) -> bool:
        if getpid() == self._pid:
            return self._function(*arguments)
        with suppress(OSError):
            # A daemon closes its descriptors, and may have opened another file in this one's place.
            if fstat(self._forks_end.fileno()).st_ino == self._inode:
                return self._call_worker(marshal.dumps(arguments))
        return False

    def _call_worker(self, message: bytes) -> bool:
        answer, for_answer = pipe()  # its own, since several forks may call at once
        try:
            try:
                send_fds(self._forks_end, [message], [for_answer], socket.MSG_NOSIGNAL)
            finally:
                close(for_answer)
            return bool(read(answer, 1))
        finally:
            close(answer)

    def _answer_forks(self) -> None:
        while True:
            message, descriptors, *_ = recv_fds(self._workers_end, _LONGEST_MESSAGE, 1)
            if not message:
                return
            with suppress(Exception):  # the fork may have died, and the next must still be heard
                if self._function(*marshal.loads(message)):
                    write(descriptors[0], b"y")
            for descriptor in descriptors:
                close(descriptor)
