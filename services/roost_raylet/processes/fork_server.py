"""The process that forks every worker, installer and command, and ends them with the raylet.

It has the SDK loaded, so a worker starts in milliseconds. It has no gRPC and no threads, which a
fork would not survive. Its socket closes when the raylet dies, even by `kill -9`, and it then kills
its children and removes the raylet's private folder.

A child may become a template: a fork server of its own, for one job's workers, which has imported
Tune, Train or Data for them.
"""

import contextlib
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
from msgspec import msgpack

from roost.protocol.blob_files import remove_folder
from roost.system.process_options import (
    SET_CHILD_SUBREAPER,
    SET_PARENT_DEATH_SIGNAL,
    set_process_option,
)
from roost_raylet.processes import launch
from roost_raylet.processes.fork_protocol import (
    CHILD_DESCRIPTORS,
    EXITED,
    FORK,
    FORK_TEMPLATE,
    FORKED,
    REPLY,
    REQUEST,
    TemplateSpec,
)


class ForkServer:
    """Forks and signals children as the raylet asks, and reports their exits.

    Each child leads a process group, and on Linux adopts its own descendants' orphans while it
    lives. So a process that this server adopts has outlived its worker, whatever group it moved to.
    """

    def __init__(self, raylet: socket.socket, *, is_template: bool = False) -> None:
        self._raylet = raylet
        self._is_template = is_template
        self._pid_by_number: dict[int, int] = {}
        self._number_by_pid: dict[int, int] = {}
        # Each signal writes its number to this pipe, which wakes `select`.
        self._wakeup_read, self._wakeup_write = os.pipe()

    def serve(self) -> bool:
        """Serve requests. Return True when the raylet has ended, or False on SIGTERM."""
        set_process_option(SET_CHILD_SUBREAPER, 1)
        os.set_blocking(self._wakeup_write, False)
        signal.set_wakeup_fd(self._wakeup_write, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: None)
        with contextlib.suppress(ConnectionError):
            while True:
                ready = select.select([self._raylet.fileno(), self._wakeup_read], [], [])[0]
                if self._wakeup_read in ready:
                    if signal.SIGTERM in os.read(self._wakeup_read, 4096):
                        return False
                    self._reap()
                if self._raylet.fileno() in ready and not self._handle_request():
                    break
        return True

    def end_all(self) -> None:
        """Kill every child, and all that they started."""
        for pid in self._number_by_pid:
            _signal_group(pid, signal.SIGKILL)
        self._number_by_pid.clear()
        self._end_orphans()

    def _handle_request(self) -> bool:
        """Carry out one request. Return False if the raylet's socket has closed."""
        data, descriptors, _, _ = socket.recv_fds(self._raylet, REQUEST.size, CHILD_DESCRIPTORS)
        if not data:
            return False
        number, action = REQUEST.unpack(data)
        if action in (FORK, FORK_TEMPLATE):
            self._fork(number, action, descriptors)
        elif number in self._pid_by_number:
            _signal_group(self._pid_by_number[number], action)
        return True

    def _fork(self, number: int, action: int, descriptors: list[int]) -> None:
        """Fork a child and report its pid. A failed fork is reported as an exit with status 1."""
        try:
            pid = os.fork()
        except OSError as error:
            if action == FORK:
                os.write(descriptors[2], f"cannot start a process: {error.strerror}\n".encode())
            self._raylet.sendall(REPLY.pack(number, EXITED, 1))
        else:
            if pid == 0:
                self._become_child(action, descriptors)
            # The child does this too. Whichever is first, a signal to the group then finds it.
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            self._pid_by_number[number], self._number_by_pid[pid] = pid, number
            self._raylet.sendall(REPLY.pack(number, FORKED, pid))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _become_child(self, action: int, descriptors: list[int]) -> NoReturn:
        """Set up the new child's signals, drop what is the server's, and give it its role."""
        try:
            os.setpgid(0, 0)
            set_process_option(SET_CHILD_SUBREAPER, 1)
            set_process_option(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            for signal_number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(signal_number, signal.SIG_DFL)
            for descriptor in (self._wakeup_read, self._wakeup_write, self._raylet.detach()):
                os.close(descriptor)
            if action == FORK:
                self._launch(*descriptors)
            else:
                _serve_as_template(*descriptors)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _launch(self, link: int, stdout: int, stderr: int, tickets: int) -> None:
        for descriptor, number in ((stdout, 1), (stderr, 2)):
            os.dup2(descriptor, number)
            os.close(descriptor)
        launch.open_output()
        launch.run_child(link, tickets, from_template=self._is_template)

    def _reap(self) -> None:
        """Report the children that have exited, once all that they started is gone too."""
        exits = []
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    break
                number = self._number_by_pid.pop(pid, None)
                if number is not None:
                    del self._pid_by_number[number]
                    _signal_group(pid, signal.SIGKILL)
                    exits.append(REPLY.pack(number, EXITED, os.waitstatus_to_exitcode(status)))
        if exits:
            self._end_orphans()
            self._raylet.sendall(b"".join(exits))

    def _end_orphans(self) -> None:
        """Kill the adopted processes that may be signalled. Each death can orphan more."""
        unkillable: set[int] = set()
        while True:
            children = {child.pid for child in psutil.Process().children()}
            orphans = children - self._number_by_pid.keys() - unkillable
            if not orphans:
                return
            for pid in orphans:
                try:
                    os.kill(pid, signal.SIGKILL)
                except PermissionError:
                    unkillable.add(pid)
            for pid in orphans - unkillable:
                os.waitpid(pid, 0)


def _serve_as_template(raylet: int, spec_file: int) -> None:
    """Do what the template's workers have in common, and then fork them as the raylet asks."""
    os.set_inheritable(raylet, False)
    with open(spec_file, "rb") as file:
        spec = msgpack.decode(file.read(), type=TemplateSpec)
    # An import makes next to no garbage, and each collection would visit all that it has made.
    gc.disable()
    launch.prepare_template(spec)
    gc.freeze()
    gc.enable()
    server = ForkServer(socket.socket(fileno=raylet), is_template=True)
    try:
        server.serve()
    finally:
        server.end_all()


def _signal_group(pid: int, signal_number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal_number)


def main() -> None:
    """Run the server. Its arguments are its socket's descriptor and the raylet's private folder."""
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
