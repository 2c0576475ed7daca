"""In a new process: become what its first message says, inside its runtime environment."""

import contextlib
import itertools
import os
import re
import signal
import socket
import sys
import tempfile
from typing import NoReturn

from roost import protocol as p
from roost.protocol.wire import Unpacker, pack, printable
from roost.ray_compat import as_ray
from roost.sdk.client.transport import SocketTransport
from roost.sdk.worker.main import run_worker
from roost_raylet.processes.activation import enter_environment

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127
_WAYS_TO_A_FOLDER = (
    "No files are copied: put the folder on the node at the same path, by a mount or in its image, "
    "or submit from a folder that the node has, as in `cd / && roost submit ...`"
)
# The loader, the C library or the interpreter reads these once, as a process starts.
_READ_AT_START = re.compile(
    r"(DY)?LD_|MALLOC_|GLIBC_TUNABLES$|LANG$|LC_|PROTOCOL_BUFFERS_|PYTHON(?!(PATH|UNBUFFERED)$)"
)


def become(link: int, tickets: int, read_before: bytes | None = None) -> None:
    """Returns only if the raylet has gone. `read_before` is from the program before an exec."""
    for descriptor in (link, tickets):
        os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=link)
    connection.settimeout(None)
    transport = SocketTransport(connection)
    unpacker, read = Unpacker(), bytearray(read_before or b"")
    first = unpacker.feed(bytes(read))
    while len(first) < 2 and (data := transport.receive()):
        read += data
        first += unpacker.feed(data)
        if first and isinstance(first[0], p.RunCommand):
            _execute(first[0], transport)
    if len(first) < 2 or not isinstance(welcome := first[1], p.Welcome):
        return
    rest = itertools.chain.from_iterable(map(unpacker.feed, iter(transport.receive, b"")))
    order, messages = first[0], itertools.chain(first[2:], rest)
    if isinstance(order, p.StartWorker):
        if read_before is None and any(map(_READ_AT_START.match, welcome.variables)):
            _start_again(welcome.variables, link, tickets, read)
        _volunteer_for_oom_kills()
        enter_environment(order, welcome.variables)
        del first, read
        if welcome.job.options.as_ray:
            as_ray.install()
        run_worker(transport, welcome, messages, tickets)
    if isinstance(order, p.Unpack | p.Install):
        from roost_raylet.processes import installer

        os.environ.update(welcome.variables)
        installer.run(order, transport, welcome, messages)


def _resume(link: int, tickets: int, handover: int) -> NoReturn:
    with open(handover, "rb") as file:
        read_before = file.read()
    del sys.argv[1:]
    preload()
    open_output()
    become(link, tickets, read_before)
    os._exit(1)


def preload() -> None:
    """Also so that all of Roost has the node's packages, before an environment replaces any."""
    for name in as_ray.PUBLIC_MODULES:
        __import__(name)


def open_output() -> None:
    """After a fork, the old streams take their descriptors for files, and would try to seek."""
    sys.stdout, sys.stderr = (
        open(number, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )


def _start_again(variables: dict[str, str], link: int, tickets: int, read: bytearray) -> NoReturn:
    """A new interpreter costs many times what a fork does, so it is only for those in need."""
    with tempfile.TemporaryFile() as handover:
        handover.write(read)
        handover.seek(0)
        descriptors = (link, tickets, handover.fileno())
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        words = [sys.executable, "-P", "-m", __name__, *map(str, descriptors)]
        early = {name: text for name, text in variables.items() if _READ_AT_START.match(name)}
        os.execve(sys.executable, words, os.environ | early)


def _volunteer_for_oom_kills() -> None:
    """If memory runs out too fast for the raylet, the kernel must take a worker and not it."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", 0) as score:
        score.write(b"1000")


def _execute(command: p.RunCommand, transport: SocketTransport) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    variables = os.environ | command.variables
    if folder := command.working_dir:
        try:
            os.chdir(folder)
            variables["PWD"] = os.getcwd()
        except (OSError, ValueError) as error:
            # In any other folder, the same words could name another program or other files.
            place = f"{folder!r} on {socket.gethostname()}"
            text = f"{place}: {_cause(error)}. {_WAYS_TO_A_FOLDER}"
            _give_up(transport, p.ExitKind.FOLDER_UNUSABLE, text, _NOT_EXECUTABLE)
    try:
        os.execvpe(command.words[0], command.words, variables)
    except (OSError, ValueError) as error:
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        text = f"cannot run {command.words[0]!r}: {_cause(error)}"
        _give_up(transport, p.ExitKind.COMMAND_NOT_RUN, text, status)


def _cause(error: OSError | ValueError) -> str | None:
    return error.strerror if isinstance(error, OSError) else str(error)


def _give_up(transport: SocketTransport, kind: p.ExitKind, text: str, exit_status: int) -> NoReturn:
    """Tell the raylet why the command cannot start, for the job's output and record, and exit."""
    transport.send(pack([p.Exiting(kind, printable(text))]))
    os._exit(exit_status)


if __name__ == "__main__":
    _resume(*map(int, sys.argv[1:]))
