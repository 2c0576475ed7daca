"""Taking a port, having enough sockets, and the URL of what is served there."""

import contextlib
import resource
import socket

from roost.core.model.errors import InvalidInput
from roost.net.addresses import (
    join_address,
)
from roost.system.errors import ClusterError

_MAX_OPEN_FILES = 65_536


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


def allow_more_files() -> None:
    """Raise this process's soft limit on open files, as far as is allowed and useful.

    The usual limit is 1,024, which a GCS's nodes or a raylet's workers soon use up.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
