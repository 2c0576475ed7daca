"""In a new process: become what its first message says, inside its runtime environment."""

import contextlib
import itertools
import os
import re
import signal
import site
import socket
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from importlib.machinery import all_suffixes
from typing import NoReturn

from roost import protocol as p
from roost.protocol.wire import Unpacker, pack, printable
from roost.ray_compat import as_ray
from roost.sdk.client.transport import SocketTransport
from roost.sdk.worker.main import run_worker

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127
_WAYS_TO_A_FOLDER = (
    "No files are copied: put the folder on the node at the same path, by a mount or in its image, "
    "or submit from a folder that the node has, as in `cd / && roost submit ...`"
)
# The loader, the C library or the interpreter reads these once, as a process starts.
_READ_AT_START = re.compile(
    r"(DY)?LD_|MALLOC_|GLIBC_TUNABLES$|LANG$|LC_|PROTOCOL_BUFFERS_|PYTHON(?!(PATH|UNBUFFERED)$)"
)
# Pickles name its functions, so a worker must have the version that can read its driver's.
_PICKLER = "cloudpickle"
_NEVER_REPLACED = {"__main__", "roost", "roost_raylet", _PICKLER, *sys.stdlib_module_names}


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
        if first and isinstance(first[0], p.Command):
            _execute(first[0], transport)
    if len(first) < 2 or not isinstance(welcome := first[1], p.Welcome):
        return
    rest = itertools.chain.from_iterable(map(unpacker.feed, iter(transport.receive, b"")))
    order, messages = first[0], itertools.chain(first[2:], rest)
    if isinstance(order, p.StartWorker):
        if read_before is None and any(map(_READ_AT_START.match, welcome.variables)):
            _start_again(welcome.variables, link, tickets, read)
        _volunteer_for_oom_kills()
        _enter(order, welcome.variables)
        del first, read
        run_worker(transport, welcome, messages, tickets)
    if isinstance(order, p.Unpack | p.Install):
        from roost_raylet.environments import installer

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


def site_packages(venv: str) -> str:
    return sysconfig.get_path("purelib", "venv", {"base": venv})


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


def _enter(launch: p.StartWorker, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    if "TZ" in variables:
        time.tzset()
    tempfile.tempdir = None
    if launch.cwd:
        _change_folder(launch.cwd)
    if launch.folders:
        _prepend("PYTHONPATH", *launch.folders)
    own = [*launch.folders, *filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))]
    ahead = own.copy()
    if launch.venv:
        _activate(launch.venv)
        # The driver's packages must not hide the environment's. Its script's folder still may.
        ahead += [*launch.driver_path[:1], *sys.path]
    sys.path[:] = dict.fromkeys([*ahead, *launch.driver_path, *sys.path])
    packages = [site_packages(launch.venv)] if launch.venv else []
    replaced = {module for place in (*own, *packages) for module in _loaded_from(place)}
    if _PICKLER in replaced:
        print(f"roost: the node's {_PICKLER} is used, not the environment's", file=sys.stderr)
    for module in replaced - _NEVER_REPLACED:
        _forget(module)


def _change_folder(folder: str) -> None:
    """Most work uses no relative path, so a folder that has gone draws a warning and no failure."""
    try:
        os.chdir(folder)
    except OSError as error:
        problem = f"this worker cannot start in {folder!r}: {error.strerror}"
        print(f"roost: {problem}. Relative paths start at its raylet's folder.", file=sys.stderr)
    else:
        os.environ["PWD"] = folder


def _activate(venv: str) -> None:
    """As if this process had started from the virtual environment's own interpreter."""
    node_sites = {*site.getsitepackages(), site.getusersitepackages()}
    place = next((n for n, folder in enumerate(sys.path) if folder in node_sites), len(sys.path))
    sys.path[place:], behind = [], sys.path[place:]
    site.addsitedir(site_packages(venv))
    sys.path += behind
    sys.prefix = sys.exec_prefix = os.environ["VIRTUAL_ENV"] = venv
    sys.executable = os.path.join(venv, "bin", "python")
    _prepend("PATH", os.path.dirname(sys.executable))


def _prepend(variable: str, *folders: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [*folders, os.environ.get(variable)]))


def _loaded_from(folder: str, prefix: str = "") -> Iterator[str]:
    """The modules in a folder of which this process already has a version."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            path, stem = os.path.join(folder, name), name.partition(".")[0]
            if (loaded := sys.modules.get(prefix + stem)) is None:
                continue
            if name.removeprefix(stem) in all_suffixes() or os.path.isfile(f"{path}/__init__.py"):
                yield prefix + stem
            elif name == stem and getattr(loaded, "__file__", None) is None:
                # A namespace such as `google`, whose packages are replaced one by one.
                yield from _loaded_from(path, f"{prefix}{stem}.")


def _forget(module: str) -> None:
    """The next import finds the environment's version, while Roost goes on with the node's.

    So an environment may pin a protobuf that Roost's own generated code would refuse.
    """
    for name in [name for name in sys.modules if f"{name}.".startswith(f"{module}.")]:
        del sys.modules[name]
    parent, _, child = module.rpartition(".")
    if parent in sys.modules:
        vars(sys.modules[parent]).pop(child, None)


def _execute(command: p.Command, transport: SocketTransport) -> NoReturn:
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
            detail = f"its folder cannot be used: {place}: {_cause(error)}. {_WAYS_TO_A_FOLDER}"
            _give_up(transport, detail, _NOT_EXECUTABLE)
    try:
        os.execvpe(command.words[0], command.words, variables)
    except (OSError, ValueError) as error:
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        _give_up(transport, f"cannot run {command.words[0]!r}: {_cause(error)}", status)


def _cause(error: OSError | ValueError) -> str | None:
    return error.strerror if isinstance(error, OSError) else str(error)


def _give_up(transport: SocketTransport, detail: str, exit_status: int) -> NoReturn:
    """Put the cause in the job's output and in its record, and exit."""
    detail = printable(detail)
    print(detail, file=sys.stderr, flush=True)
    transport.send(pack([p.Exiting(detail)]))
    os._exit(exit_status)


if __name__ == "__main__":
    _resume(*map(int, sys.argv[1:]))
