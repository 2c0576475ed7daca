"""Writes to a worker's stdout and stderr, whatever the user's code has done to them.

It also tells the host where a task's output ends.
"""

import contextlib
import fcntl
import os
import select
import sys
import termios

from roost import protocol as p
from roost.core.model.escapes import escaped
from roost.protocol.wire import END_MARK, printable
from roost.sdk.client.session import Session

_NO_BYTES = bytes(4)


class OutputBoundary:
    """Shows the host where one task's output ends. This is the per-task path.

    The pipes are asked, and not `sys.stdout`, so that C code and child processes count too. The
    raylet's `worker_output` has the other half.
    """

    def __init__(self, session: Session) -> None:
        # False in an actor whose calls overlap, as their output cannot be told apart.
        self.marks_ends = True
        self._session = session
        # These are copies, as the user's code may redirect the originals.
        self._stdout, self._stderr = os.dup(1), os.dup(2)
        self._readable = _poll_read_ends()

    def end_task(self, task_id: p.ObjectId) -> None:
        """Flush the output. If the host has yet to read some, mark its end and tell the host."""
        flush_output()
        try:
            if self._readable and not self._readable.poll(0, 1):
                return
            unread_stdout, unread_stderr = bytearray(4), bytearray(4)
            fcntl.ioctl(self._stdout, termios.FIONREAD, unread_stdout)
            fcntl.ioctl(self._stderr, termios.FIONREAD, unread_stderr)
            if unread_stdout == unread_stderr == _NO_BYTES:
                return
            printed = p.Printed(task_id, any(unread_stdout), any(unread_stderr))
            for pipe, is_unread in (self._stdout, printed.stdout), (self._stderr, printed.stderr):
                if is_unread and self.marks_ends:
                    os.write(pipe, END_MARK.format(task_id).encode())
        except OSError:
            # A `py_executable` has sent the output elsewhere, or a task has closed every file.
            return
        self._session.send(printed)


def _poll_read_ends() -> "select.epoll | None":
    """Return a poll of both pipes' read ends, which only Linux lets a writer open.

    It tells in one system call that a task has printed nothing. An actor's threads may ask at the
    same time, which `select.poll` would refuse.
    """
    try:
        ends = [os.open(f"/proc/self/fd/{each}", os.O_RDONLY | os.O_NONBLOCK) for each in (1, 2)]
        readable = select.epoll()
        for end in ends:
            readable.register(end, select.EPOLLIN)
    except OSError:
        return None
    return readable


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
