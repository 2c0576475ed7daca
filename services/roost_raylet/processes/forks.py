"""The raylet's side of its fork server."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import structlog

from roost_raylet.links.client_links import SocketLink
from roost_raylet.processes.fork_protocol import FORK, FORKED, REPLY, REQUEST

_STOP_PATIENCE_S = 10.0
_POLL_S = 0.005

log = structlog.get_logger()


class Child:
    """A process that becomes a worker, an installer or a command, by its first message."""

    def __init__(self, link: SocketLink, stdout: int, stderr: int, tickets: Sequence[int]) -> None:
        self.link = link
        # Whoever asked for the child closes these four.
        self.stdout, self.stderr = stdout, stderr
        self.tickets_out, self.tickets_in = tickets
        self.number = 0
        self.pid = 0
        self.on_forked: Callable[[], None] = lambda: None
        # Called once the child and all that it started are gone.
        self.on_exit: Callable[[int], None] = lambda code: None


class Forks:
    """If the fork server dies, its children do too, and the next request starts another."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._children: dict[int, Child] = {}
        self._unsent: deque[tuple[bytes, list[int]]] = deque()
        self._replies = bytearray()
        self._none_left = asyncio.Event()
        self._socket: socket.socket | None = None
        self._start_server()

    def fork(self) -> Child:
        """Raises OSError when this process is out of file descriptors."""
        if self._socket is None:
            self._start_server()
        ours, theirs = socket.socketpair()
        opened = [ours.detach(), theirs.detach()]
        try:
            for _ in range(3):
                opened += os.pipe()
            opened.append(os.dup(opened[-2]))
        except OSError:
            _close(opened)
            raise
        link, their_link, stdout, their_stdout, stderr, their_stderr, *tickets, their_tickets = (
            opened
        )
        for descriptor in (stdout, stderr, *tickets):
            os.set_blocking(descriptor, False)
        child = Child(SocketLink(socket.socket(fileno=link)), stdout, stderr, tickets)
        child.number = next(self._numbers)
        self._children[child.number] = child
        self._request(child, FORK, [their_link, their_stdout, their_stderr, their_tickets])
        return child

    def signal(self, child: Child, number: int = signal.SIGKILL) -> None:
        if child.number in self._children:
            self._request(child, number, [])

    async def end_children(self) -> None:
        self._none_left.clear()
        for child in list(self._children.values()):
            self.signal(child)
        if self._children:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._none_left.wait(), _STOP_PATIENCE_S)

    async def close(self) -> None:
        self._disconnect()
        deadline = self._loop.time() + _STOP_PATIENCE_S
        while self._server.poll() is None and self._loop.time() < deadline:
            await asyncio.sleep(_POLL_S)

    def _start_server(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps the modules in the current folder from standing in for Roost's own.
            command = [sys.executable, "-P", "-m", "roost_raylet.processes.fork_server"]
            self._server = subprocess.Popen(
                [*command, str(theirs.fileno()), str(self.folder)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        ours.setblocking(False)
        self._socket = ours
        self._loop.add_reader(ours, self._read, ours)

    def _request(self, child: Child, action: int, descriptors: list[int]) -> None:
        self._unsent.append((REQUEST.pack(child.number, action), descriptors))
        if len(self._unsent) == 1 and self._socket:
            self._write(self._socket)

    def _write(self, server: socket.socket) -> None:
        while self._unsent:
            request, descriptors = self._unsent[0]
            try:
                if descriptors:
                    socket.send_fds(server, [request], descriptors)
                else:
                    server.send(request)
            except OSError:
                # It is busy; or it has died, which `_read` sees.
                self._loop.add_writer(server, self._write, server)
                return
            _close(self._unsent.popleft()[1])
        self._loop.remove_writer(server)

    def _read(self, server: socket.socket) -> None:
        try:
            data = server.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._server_died()
        self._replies += data
        while len(self._replies) >= REPLY.size:
            number, event, value = REPLY.unpack_from(self._replies)
            del self._replies[: REPLY.size]
            if event == FORKED:
                self._children[number].pid = value
                self._children[number].on_forked()
            else:
                self._exited(number, value)

    def _exited(self, number: int, exit_code: int) -> None:
        child = self._children.pop(number)
        if not self._children:
            self._none_left.set()
        child.link.drain()
        child.link.close()
        child.on_exit(exit_code)

    def _server_died(self) -> None:
        log.warning("the fork server has ended, and its workers with it")
        self._disconnect()
        self._server.kill()
        self._server.wait()
        for child in list(self._children.values()):
            if child.pid:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
            self._exited(child.number, -signal.SIGKILL)

    def _disconnect(self) -> None:
        if server := self._socket:
            self._loop.remove_reader(server)
            self._loop.remove_writer(server)
            server.close()
        self._socket = None
        self._replies.clear()
        while self._unsent:
            _close(self._unsent.pop()[1])


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
