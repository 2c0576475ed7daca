"""Taking a port, having enough sockets, and the URL of what is served there."""

import contextlib
import re
import resource
import socket

from roost.core.model.errors import InvalidInput
from roost.net.addresses import advertised_address, join_address
from roost.system.errors import ClusterError

_MAX_OPEN_FILES = 65_536
_URL = r"https?://(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:[0-9]{1,5})?(/[\w.~%:/-]*)?"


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


def web_url(host: str, port: int, tls: bool) -> str:
    """Return the URL at which others reach an HTTP server that listens on this host and port."""
    return f"{'https' if tls else 'http'}://{advertised_address(host, port)}"


def checked_url(url: str) -> str:
    """Return the value of --url without a final slash, or raise `InvalidInput`.

    The error does not repeat the URL, as it may contain a secret.
    """
    if not re.fullmatch(_URL, url, re.ASCII):
        raise InvalidInput("--url must be like https://example.com, with no password or query")
    return url.rstrip("/")


def checked_address(address: str) -> str:
    """Return the address if it is HOST:PORT, or raise `InvalidInput`.

    The error does not repeat the address, as it may be the dashboard's link with its key.
    """
    if not re.fullmatch(r"[^/\s]+:[0-9]+", address):
        raise InvalidInput("the cluster's address is not HOST:PORT: `roost up` prints the head's")
    return address


def allow_more_files() -> None:
    """Raise this process's soft limit on open files, as far as is allowed and useful.

    The usual limit is 1,024, which a GCS's nodes or a raylet's workers soon use up.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
