"""Writes to a worker's stdout and stderr, whatever the user's code has done to them.

It also tells the host where a task's output ends.
"""

import contextlib
import fcntl
import os
import queue
import sys
import termios

from roost import protocol as p
from roost.core.model.escapes import escaped
from roost.protocol.wire import printable
from roost.sdk.client.session import Session

_NO_BYTES = bytes(4)


class OutputBoundary:
    """Keeps one task's output from running into the next one's. This is the per-task path.

    The pipes are asked, and not `sys.stdout`, so that C code and child processes count too.
    """

    def __init__(self, session: Session) -> None:
        # False in an actor whose calls overlap, as their output cannot be told apart.
        self.separates = True
        # True from `end_task` until `wait`, if the host has been asked to read.
        self.is_unread = False
        self.answers: queue.SimpleQueue[p.OutputRead] = queue.SimpleQueue()
        self._session = session
        # These are copies, as the user's code may redirect the originals.
        self._stdout, self._stderr = os.dup(1), os.dup(2)

    def end_task(self) -> None:
        """Flush the output, and if any is unread, have the host read it before the next message."""
        flush_output()
        try:
            if (
                fcntl.ioctl(self._stdout, termios.FIONREAD, _NO_BYTES) == _NO_BYTES
                and fcntl.ioctl(self._stderr, termios.FIONREAD, _NO_BYTES) == _NO_BYTES
            ):
                return
        except OSError:
            # A `py_executable` has sent the output elsewhere, or a task has closed every file.
            return
        self.is_unread = self.separates
        self._session.send(p.Printed(self.separates))

    def wait(self) -> None:
        """Return once the host has read the last task's output."""
        self.answers.get()
        self.is_unread = False


def flush_output() -> None:
    """Flush both streams. The user's code may have closed, replaced or deleted either."""
    for name in ("stdout", "stderr"):
        try:  # noqa: SIM105 (`suppress` costs more than the flush)
            getattr(sys, name).flush()
        except BaseException:
            pass


def print_error(text: str) -> None:
    """Write to the process's stderr, whatever the user's code has done to `sys.stderr`."""
    flush_output()
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(escaped(f"{printable(text)}\n", keep="\n\t").encode())
