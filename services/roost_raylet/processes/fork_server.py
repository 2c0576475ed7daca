"""The process that forks every worker, installer and command, and ends them with the raylet.

It has the SDK loaded, so a worker starts in milliseconds. It has no gRPC and no threads, which
a fork would not survive. It needs no signal to learn of the raylet's death: its socket closes.
"""

import contextlib
import ctypes
import gc
import os
import select
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import psutil

from roost.protocol.blob_files import remove_folder
from roost_raylet.processes import launch
from roost_raylet.processes.fork_protocol import (
    CHILD_DESCRIPTORS,
    EXITED,
    FORK,
    FORKED,
    REPLY,
    REQUEST,
)

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


class ForkServer:
    """Each child leads a process group, and adopts its own descendants' orphans while it lives.

    So a process that this server adopts has outlived its worker, whatever group it moved to.
    """

    def __init__(self, raylet: socket.socket) -> None:
        self._raylet = raylet
        self._pids: dict[int, int] = {}
        self._numbers: dict[int, int] = {}
        self._woken, self._wake = os.pipe()

    def serve(self) -> bool:
        """Until the raylet ends, or until SIGTERM. Returns whether it was the first."""
        _set(_SET_CHILD_SUBREAPER, 1)
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: None)
        with contextlib.suppress(ConnectionError):
            while True:
                ready = select.select([self._raylet.fileno(), self._woken], [], [])[0]
                if self._woken in ready:
                    if signal.SIGTERM in os.read(self._woken, 4096):
                        return False
                    self._reap()
                if self._raylet.fileno() in ready and not self._take_request():
                    break
        return True

    def end_all(self) -> None:
        for pid in self._numbers:
            _signal_group(pid, signal.SIGKILL)
        self._numbers.clear()
        self._end_orphans()

    def _take_request(self) -> bool:
        data, descriptors, _, _ = socket.recv_fds(self._raylet, REQUEST.size, CHILD_DESCRIPTORS)
        if not data:
            return False
        number, action = REQUEST.unpack(data)
        if action == FORK:
            self._fork(number, descriptors)
        elif number in self._pids:
            _signal_group(self._pids[number], action)
        return True

    def _fork(self, number: int, descriptors: list[int]) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            os.write(descriptors[2], f"cannot start a process: {error.strerror}\n".encode())
            self._raylet.sendall(REPLY.pack(number, EXITED, 1))
        else:
            if pid == 0:
                self._become_child(*descriptors)
            # The child does this too. Whichever is first, a signal to the group then finds it.
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            self._pids[number], self._numbers[pid] = pid, number
            self._raylet.sendall(REPLY.pack(number, FORKED, pid))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _become_child(self, link: int, stdout: int, stderr: int, tickets: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            _set(_SET_CHILD_SUBREAPER, 1)
            _set(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            launch.open_output()
            for descriptor in (stdout, stderr, self._woken, self._wake, self._raylet.detach()):
                os.close(descriptor)
            launch.become(link, tickets)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        """An exit is reported only when all that the child started is gone too."""
        exits = []
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = found
                if (number := self._numbers.pop(pid, None)) is not None:
                    del self._pids[number]
                    _signal_group(pid, signal.SIGKILL)
                    exits.append(REPLY.pack(number, EXITED, os.waitstatus_to_exitcode(status)))
        if exits:
            self._end_orphans()
            self._raylet.sendall(b"".join(exits))

    def _end_orphans(self) -> None:
        """Ending one makes orphans of its children, until none is left that may be signalled."""
        spared: set[int] = set()
        while orphans := {c.pid for c in psutil.Process().children()} - {*self._numbers, *spared}:
            for pid in orphans:
                try:
                    os.kill(pid, signal.SIGKILL)
                except PermissionError:
                    spared.add(pid)
            for pid in orphans - spared:
                os.waitpid(pid, 0)


def _set(option: int, value: int) -> None:
    if _prctl:
        _prctl(option, value, 0, 0, 0)


def _signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def main() -> None:
    descriptor, folder = int(sys.argv[1]), sys.argv[2]
    launch.preload()
    # Otherwise each worker's first collection would copy every page that it shares with this one.
    gc.freeze()
    server = ForkServer(socket.socket(fileno=descriptor))
    try:
        raylet_ended = server.serve()
    finally:
        server.end_all()
    if raylet_ended:
        remove_folder(Path(folder))
    os._exit(0)


if __name__ == "__main__":
    main()
