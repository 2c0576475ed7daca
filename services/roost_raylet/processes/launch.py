"""Makes a new child of the fork server a worker, an installer or a command, by its first message.

It runs in the child. A worker whose variables only a new interpreter would read starts one, with
this module as `__main__`.
"""

import contextlib
import itertools
import os
import re
import socket
import sys
import tempfile
from typing import NoReturn

from roost import protocol as p
from roost.protocol.wire import Unpacker
from roost.ray_compat import as_ray
from roost.ray_compat.public_modules import PUBLIC_MODULES
from roost.sdk.client.transport import SocketTransport
from roost.sdk.worker.main import run_worker
from roost_raylet.processes.activation import enter_environment
from roost_raylet.processes.command import execute_command

# The loader, the C library or the interpreter reads these once, as a process starts.
_READ_AT_START = re.compile(
    r"(DY)?LD_|MALLOC_|GLIBC_TUNABLES$|LANG$|LC_|PROTOCOL_BUFFERS_|PYTHON(?!(PATH|UNBUFFERED)$)"
)


def run_child(link: int, tickets: int, read_before: bytes | None = None) -> None:
    """Read the first messages and take on that role. Returns only if the raylet has gone.

    After an exec, `read_before` has the bytes that the earlier interpreter had read from the link.
    """
    for descriptor in (link, tickets):
        os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=link)
    connection.settimeout(None)
    transport = SocketTransport(connection)
    unpacker, read = Unpacker(), bytearray(read_before or b"")
    first = unpacker.feed(bytes(read))
    # A command gets one message. Any other child gets its request, and then Welcome.
    while len(first) < 2:
        data = transport.receive()
        if not data:
            return
        read += data
        first += unpacker.feed(data)
        if first and isinstance(first[0], p.RunCommand):
            execute_command(first[0], transport)
    request, welcome = first[:2]
    if not isinstance(welcome, p.Welcome):
        return
    # Every later message, as it arrives. A worker's tasks come through this, so it stays in C.
    batches = map(unpacker.feed, iter(transport.receive, b""))
    messages = itertools.chain(first[2:], itertools.chain.from_iterable(batches))
    if isinstance(request, p.StartWorker):
        if read_before is None and any(map(_READ_AT_START.match, welcome.variables)):
            _restart_interpreter(welcome.variables, link, tickets, read)
        _raise_oom_score()
        enter_environment(request, welcome.variables)
        del first, read
        if welcome.job.options.as_ray:
            as_ray.install()
        run_worker(transport, welcome, messages, tickets)
    if isinstance(request, p.Unpack | p.Install):
        from roost_raylet.processes import installer

        os.environ.update(welcome.variables)
        installer.run(request, transport, welcome, messages)


def _resume(link: int, tickets: int, saved_input: int) -> NoReturn:
    """Go on in the new interpreter that `_restart_interpreter` has started."""
    with open(saved_input, "rb") as file:
        read_before = file.read()
    del sys.argv[1:]
    preload()
    open_output()
    run_child(link, tickets, read_before)
    os._exit(1)


def preload() -> None:
    """Import Roost's public modules, and the hook of `--as-ray`.

    Workers then start sooner, and all of Roost has the node's packages before an environment
    replaces any.
    """
    for name in (*PUBLIC_MODULES, *as_ray.HOOK_MODULES):
        __import__(name)


def open_output() -> None:
    """Reopen stdout and stderr after a fork, as the old streams would try to seek in a pipe."""
    sys.stdout, sys.stderr = (
        open(number, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )


def _restart_interpreter(
    variables: dict[str, str], link: int, tickets: int, read: bytearray
) -> NoReturn:
    """Exec a new interpreter with the variables that are read at start, and pass it the link.

    That costs many times what a fork does, so it is only for workers that need it.
    """
    with tempfile.TemporaryFile() as saved_input:
        saved_input.write(read)
        saved_input.seek(0)
        descriptors = (link, tickets, saved_input.fileno())
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        words = [sys.executable, "-P", "-m", __name__, *map(str, descriptors)]
        early = {name: text for name, text in variables.items() if _READ_AT_START.match(name)}
        os.execve(sys.executable, words, os.environ | early)


def _raise_oom_score() -> None:
    """Have the kernel kill this worker first, if memory runs out too fast for the raylet to act."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", 0) as score:
        score.write(b"1000")


if __name__ == "__main__":
    _resume(*map(int, sys.argv[1:]))
