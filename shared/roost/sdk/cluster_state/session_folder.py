"""The folder in which Ray's libraries keep their logs, and stage files before they upload them.

Each node has one, inside its raylet's private folder, so it is removed when the raylet ends. It is
made when it is first asked for.
"""

import atexit
import functools
import os
import shutil
import tempfile

from roost import protocol as p
from roost.sdk.client import runtime
from roost.sdk.client.session import Session
from roost.sdk.client.transport import RemoteTransport


def session_name() -> str:
    """Return a name for the cluster, which is the same in all of its processes."""
    return f"session_{_cluster_id(runtime.session())}"


def temp_dir() -> str:
    """Return the folder that has the session folder."""
    transport = runtime.session().transport
    if isinstance(transport, RemoteTransport):
        return _made(_own_temp_dir(os.getpid()))
    return _made(os.path.join(transport.folder, "tmp"))


def session_dir() -> str:
    return _made(os.path.join(temp_dir(), session_name()))


def logs_dir() -> str:
    return _made(os.path.join(session_dir(), "logs"))


@functools.lru_cache(maxsize=1)
def _cluster_id(session: Session) -> str:
    return session.ask(p.GetClusterId()).id


@functools.cache
def _own_temp_dir(pid: int) -> str:
    """Return a folder that ends with this process, for a driver whose raylet's is out of reach."""
    folder = tempfile.mkdtemp(prefix="roost-driver-")

    @atexit.register
    def remove() -> None:
        # A forked child inherits the handler, and must leave its parent's folder alone.
        if os.getpid() == pid:
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def _made(folder: str) -> str:
    """Return a folder, after making it and any parent that a cleaner has removed, as private."""
    if not os.path.isdir(folder):
        _made(os.path.dirname(folder))
        os.makedirs(folder, mode=0o700, exist_ok=True)
    return folder
