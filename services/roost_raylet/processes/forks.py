"""The raylet's side of its fork server: it starts that server, and asks it to fork and signal.

Nothing here waits for a fork. A child's link and pipes exist at once, and its pid comes later.
"""

import abc
import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import structlog
from msgspec import msgpack

from roost_raylet.links.client_links import SocketLink
from roost_raylet.processes.fork_protocol import (
    FORK,
    FORK_TEMPLATE,
    FORKED,
    REPLY,
    REQUEST,
    TemplateSpec,
)

_STOP_TIMEOUT_S = 10.0
_POLL_S = 0.005

log = structlog.get_logger()


class Child:
    """The raylet's handle on a process that a fork server has been asked for."""

    def __init__(self) -> None:
        self.number = 0
        self.pid = 0
        self.on_forked: Callable[[], None] = lambda: None
        # Called once the child and all that it started are gone.
        self.on_exit: Callable[[int], None] = lambda code: None

    def close_link(self) -> None:
        """Handle the last messages of a child that has exited."""


class ChildProcess(Child):
    """A child whose first message makes it a worker, an installer or a command."""

    def __init__(self, link: SocketLink, stdout: int, stderr: int, tickets: Sequence[int]) -> None:
        super().__init__()
        self.link = link
        # Whoever asked for the child closes these four descriptors.
        self.stdout, self.stderr = stdout, stderr
        self.tickets_read, self.tickets_write = tickets

    def close_link(self) -> None:
        self.link.drain()
        self.link.close()


class ServerLink(abc.ABC):
    """Starts and signals child processes through one fork server: the node's, or a template."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._children: dict[int, Child] = {}
        # Each request, with the descriptors that go with it.
        self._unsent: deque[tuple[bytes, list[int]]] = deque()
        self._replies = bytearray()
        self._socket: socket.socket | None = None
        self._has_replied = False

    def fork(self) -> ChildProcess:
        """Ask for a new child. Raises OSError if this process is out of file descriptors."""
        ours, theirs = socket.socketpair()
        link, their_link = ours.detach(), theirs.detach()
        opened = [link, their_link]

        def pipe() -> tuple[int, int]:
            ends = os.pipe()
            opened.extend(ends)
            return ends

        try:
            stdout, their_stdout = pipe()
            stderr, their_stderr = pipe()
            tickets = pipe()
            # Both the raylet and the child read the pipe of tickets.
            their_tickets = os.dup(tickets[0])
        except OSError:
            _close(opened)
            raise
        for descriptor in (stdout, stderr, *tickets):
            os.set_blocking(descriptor, False)
        child = ChildProcess(SocketLink(socket.socket(fileno=link)), stdout, stderr, tickets)
        self._add(child, FORK, [their_link, their_stdout, their_stderr, their_tickets])
        return child

    def signal(self, child: Child, signal_number: int = signal.SIGKILL) -> None:
        """Send a signal to a child's process group, unless it has exited."""
        if child.number in self._children:
            self._request(child, signal_number, [])

    def is_dying(self, child: Child) -> bool:
        """True if a child is gone or has SIGKILL pending, which the server reports later."""
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{child.pid}/status").read_bytes().splitlines():
                if line.startswith(b"ShdPnd:"):
                    pending_signals = int(line.split()[1], 16)
                    return bool(pending_signals & (1 << (signal.SIGKILL - 1)))
        # Imported here, as it would slow down every raylet's start.
        import psutil

        return bool(child.pid) and not psutil.pid_exists(child.pid)

    def _connect(self, server: socket.socket) -> None:
        server.setblocking(False)
        self._socket = server
        self._loop.add_reader(server, self._read, server)

    def _add(self, child: Child, action: int, descriptors: list[int]) -> None:
        child.number = next(self._numbers)
        self._children[child.number] = child
        self._request(child, action, descriptors)

    def _request(self, child: Child, action: int, descriptors: list[int]) -> None:
        self._unsent.append((REQUEST.pack(child.number, action), descriptors))
        if len(self._unsent) == 1 and self._socket:
            self._write(self._socket)

    def _write(self, server: socket.socket) -> None:
        """Send the queued requests, until the socket is full."""
        while self._unsent:
            request, descriptors = self._unsent[0]
            try:
                if descriptors:
                    socket.send_fds(server, [request], descriptors)
                else:
                    server.send(request)
            except OSError:
                # The server is busy, or it has died, which `_read` will see.
                self._loop.add_writer(server, self._write, server)
                return
            self._unsent.popleft()
            _close(descriptors)
        self._loop.remove_writer(server)

    def _read(self, server: socket.socket) -> None:
        """Handle the server's replies, or its death."""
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
            self._has_replied = True
            if event == FORKED:
                self._children[number].pid = value
                self._children[number].on_forked()
            else:
                self._exited(number, value)

    def _exited(self, number: int, exit_code: int) -> None:
        """Report a child's exit, after handling the last messages that it sent."""
        child = self._children.pop(number)
        child.close_link()
        child.on_exit(exit_code)

    @abc.abstractmethod
    def _server_died(self) -> None:
        """Handle the end of the server's socket."""

    def _report_children_killed(self, unforked_code: int) -> None:
        """Kill what is left of a dead server's children, and report the exit of each."""
        for child in list(self._children.values()):
            if child.pid:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
            self._exited(child.number, -signal.SIGKILL if child.pid else unforked_code)

    def _disconnect(self) -> None:
        """Close the socket to the server, and drop the requests and replies under way."""
        if server := self._socket:
            self._loop.remove_reader(server)
            self._loop.remove_writer(server)
            server.close()
        self._socket = None
        self._replies.clear()
        while self._unsent:
            _, descriptors = self._unsent.pop()
            _close(descriptors)


class ForkClient(ServerLink):
    """Starts the node's fork server, and child processes through it.

    If the server dies, its children do too, and the next fork starts another server.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._none_left = asyncio.Event()
        self._start_server()

    def fork(self) -> ChildProcess:
        self._restart_if_dead()
        return super().fork()

    def fork_template(self, spec: TemplateSpec) -> tuple[Child, socket.socket]:
        """Ask for a template, and return it with the socket on which it takes requests."""
        self._restart_if_dead()
        with contextlib.ExitStack() as opened, tempfile.TemporaryFile() as file:
            file.write(msgpack.encode(spec))
            file.seek(0)
            ours, theirs = map(opened.enter_context, socket.socketpair())
            their_file = os.dup(file.fileno())
            opened.pop_all()
        self._add(child := Child(), FORK_TEMPLATE, [theirs.detach(), their_file])
        return child, ours

    async def end_children(self) -> None:
        """Kill every child, and wait a limited time for them to go."""
        self._none_left.clear()
        for child in list(self._children.values()):
            self.signal(child)
        if self._children:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._none_left.wait(), _STOP_TIMEOUT_S)

    async def close(self) -> None:
        """Disconnect from the server, which ends it, and wait a limited time for its exit."""
        self._disconnect()
        deadline = self._loop.time() + _STOP_TIMEOUT_S
        while self._server.poll() is None and self._loop.time() < deadline:
            await asyncio.sleep(_POLL_S)

    def _restart_if_dead(self) -> None:
        if self._socket is None:
            self._start_server()

    def _start_server(self) -> None:
        """Start the fork server, and read its messages from a socket pair."""
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps the modules in the current folder from standing in for Roost's own. With
            # -u, what C code prints is not held in a buffer that a worker's end would lose.
            command = [sys.executable, "-P", "-u", "-m", "roost_raylet.processes.fork_server"]
            self._server = subprocess.Popen(
                [*command, str(theirs.fileno()), str(self.folder)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connect(ours)

    def _exited(self, number: int, exit_code: int) -> None:
        super()._exited(number, exit_code)
        if not self._children:
            self._none_left.set()

    def _server_died(self) -> None:
        log.warning("the fork server has ended, and its workers with it")
        self._disconnect()
        self._server.kill()
        self._server.wait()
        self._report_children_killed(unforked_code=-signal.SIGKILL)


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
