"""The supervisor's side of its link to the process that started it, and its signals.

`roost.local_cluster.supervisor_process` has the other side, and describes what is said.
"""

import contextlib
import os
import select
import signal
import sys

from roost.local_cluster.supervisor_process import DETACH


class StopRequested(Exception):
    """The supervisor got a signal to stop, or its starter closed its stdin."""


class Starter:
    """Listens to stdin and to signals, and answers on stdout. It takes over signal handling."""

    def __init__(self) -> None:
        # Whether stdin closed with no `DETACH`.
        self.has_left = False
        self._signals = _signal_pipe()
        self._watched = [self._signals, sys.stdin.fileno()]

    def say(self, line: str) -> None:
        with contextlib.suppress(OSError):  # The starter may be gone.
            os.write(sys.stdout.fileno(), f"{line}\n".encode(errors="replace"))

    def wait(self, timeout_s: float) -> bool:
        """Sleep until a child exits, the starter writes or time is up. True if it has detached.

        It returns True only once. Raises `StopRequested` when the cluster is to stop.
        """
        detached = False
        readable, _, _ = select.select(self._watched, [], [], timeout_s)
        for source in readable:
            data = os.read(source, 4096)
            if source == self._signals:
                if set(data) != {signal.SIGCHLD}:
                    raise StopRequested
            elif data == DETACH:
                self._watched.remove(source)
                detached = True
            elif not data:
                self.has_left = True
                raise StopRequested
        return detached


def _signal_pipe() -> int:
    """Return a pipe on which signals arrive as bytes, so that none cuts a start or stop in half."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    return reader
