"""Makes a new child of the fork server a worker, an installer or a command, by its first message.

It runs in the child. A worker whose variables only a new interpreter would read starts one, with
this module as `__main__`. One with a `py_executable` has that run `bootstrap`.
"""

import contextlib
import importlib
import itertools
import os
import socket
import sys
import tempfile
from collections.abc import Sequence
from typing import NoReturn

import roost
import roost_raylet
from roost import protocol as p
from roost.protocol.records import PYTHON
from roost.protocol.wire import Unpacker
from roost.ray_compat import as_ray
from roost.ray_compat.public_modules import PUBLIC_MODULES
from roost.sdk.client.transport import SocketTransport
from roost.sdk.worker.main import run_worker
from roost.sdk.worker.title import begin_titles
from roost_raylet.processes.activation import change_folder, enter_folder, set_import_path
from roost_raylet.processes.command import execute_command
from roost_raylet.processes.fork_protocol import READ_AT_START, TemplateSpec


def run_child(
    link: int,
    tickets: int,
    read_before: bytes | None = None,
    interpreter_path: Sequence[str] = (),
    *,
    from_template: bool = False,
) -> None:
    """Read the first messages and take on that role. Returns only if the raylet has gone.

    After an exec, `read_before` has the bytes that the earlier interpreter had read from the link,
    and `interpreter_path` is the `sys.path` that a `py_executable` began with.
    """
    for descriptor in (link, tickets):
        os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=link)
    connection.settimeout(None)
    transport = SocketTransport(connection)
    transport.let_raylet_trace(with_forks=True)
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
        begin_titles("worker")
        if read_before is None:
            _raise_oom_score()
            _start_other_interpreter(request, welcome.variables, (link, tickets), read)
        del first, read
        if from_template:
            _leave_template(request)
        else:
            if not request.py_executable:
                enter_folder(request, welcome.variables)
            set_import_path(request, welcome.variables, interpreter_path)
            if welcome.job.options.as_ray:
                as_ray.install(welcome.job.options.ray_version)
        run_worker(transport, welcome, messages, tickets, request.setup_hook)
    if isinstance(request, p.Unpack | p.Install):
        from roost_raylet.processes import installer

        os.environ.update(welcome.variables)
        installer.run(request, transport, welcome, messages)


def prepare_template(spec: TemplateSpec) -> None:
    """Enter the environment of a template's workers, and import their library."""
    open_output()
    begin_titles("template")
    enter_folder(spec.launch, spec.variables)
    set_import_path(spec.launch, spec.variables, ())
    as_ray.install(spec.ray_version)
    # Each worker then fails in the same way, and its actor's owner gets the error.
    with contextlib.suppress(Exception):
        importlib.import_module(spec.library)


def _leave_template(request: p.StartWorker) -> None:
    """Renew what a worker must not take from its template."""
    # The folder may have been removed and made again.
    if request.cwd:
        change_folder(request.cwd)
    # Every trial would draw the same numbers. Python's own `random` is seeded at each fork.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def resume(descriptors: Sequence[int], interpreter_path: Sequence[str] = ()) -> NoReturn:
    """Go on in the new interpreter that `_exec` has started."""
    link, tickets, saved_input = descriptors
    with open(saved_input, "rb") as file:
        read_before = file.read()
    del sys.argv[1:]
    preload()
    open_output()
    run_child(link, tickets, read_before, interpreter_path)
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
    # Train would otherwise take them for redirected, and show each line twice.
    vars(sys).update(__stdout__=sys.stdout, __stderr__=sys.stderr)


def _start_other_interpreter(
    request: p.StartWorker, variables: dict[str, str], pipes: tuple[int, int], read: bytearray
) -> None:
    """Exec the worker's `py_executable`, or a new interpreter if only one would read its variables.

    That costs many times what a fork does, so this returns for a worker that needs neither.
    """
    if request.py_executable:
        folder = os.path.dirname(os.path.abspath(__file__))
        # An editable installation may be found by a hook that the other interpreter lacks.
        roots = [os.path.dirname(package.__path__[0]) for package in (roost, roost_raylet)]
        node_path = os.pathsep.join(dict.fromkeys([*sys.path, *roots]))
        arguments = [os.path.join(folder, "bootstrap.py"), PYTHON, node_path]
        shell = ["/bin/sh", "-c", f'exec {request.py_executable} "$@"', "py_executable"]
        enter_folder(request, variables)
        # `uv run` would look for its project around the script, and so miss the user's.
        os.environ.setdefault("UV_PROJECT", os.curdir)
        _exec([*shell, *arguments], {}, pipes, read)
    if early := {name: text for name, text in variables.items() if READ_AT_START.match(name)}:
        _exec([sys.executable, "-P", "-u", "-m", __name__], early, pipes, read)


def _exec(
    words: list[str], variables: dict[str, str], pipes: tuple[int, int], read: bytearray
) -> NoReturn:
    """Run a program in this one's place, and pass it the link, the tickets and what was read."""
    with tempfile.TemporaryFile() as saved_input:
        saved_input.write(read)
        saved_input.seek(0)
        descriptors = (*pipes, saved_input.fileno())
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        os.execve(words[0], [*words, *map(str, descriptors)], os.environ | variables)


def _raise_oom_score() -> None:
    """Have the kernel kill this worker first, if memory runs out too fast for the raylet to act."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", 0) as score:
        score.write(b"1000")


if __name__ == "__main__":
    resume(list(map(int, sys.argv[1:])))
