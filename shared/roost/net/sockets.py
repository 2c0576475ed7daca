"""Opens listening TCP sockets, with errors that tell the user which port is at fault."""

import socket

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
