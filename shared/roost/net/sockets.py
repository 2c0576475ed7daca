"""Opens listening TCP sockets, with errors that name the port at fault, and tries unix ones."""

import socket
from pathlib import Path

from roost.core.model.errors import InvalidInput
from roost.net.addresses import (
    join_address,
)
from roost.system.errors import ClusterError


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise an error that says why not. Port 0 picks a free one."""
    if not 0 <= port <= 65535:
        raise InvalidInput(f"port {port} is not between 0 and 65535")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen()
    except (OSError, TypeError) as error:
        listener.close()
        cause = getattr(error, "strerror", error)
        problem = f"cannot listen on {join_address(host, port)}: {cause}"
        raise ClusterError(f"{problem}. Choose another host or port.") from None
    return listener


def is_listening(path: str) -> bool:
    """True if a process on this machine accepts connections at this unix socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except OSError:
            return False
    return True


def can_listen(path: Path) -> bool:
    """True unless the path is too long for a unix socket, or its file system has none.

    It removes whatever is there.
    """
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.bind(str(path))
        except OSError:
            return False
    path.unlink()
    return True
