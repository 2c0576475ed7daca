"""Finds a free port for a service that opens its own socket."""

from roost.net.sockets import listen
from roost.system.errors import ClusterError


def free_port(host: str, preferred: int = 0) -> int:
    """Return `preferred` if it is free, and otherwise any free port.

    A resumed cluster prefers its earlier ports, so that whoever knew them finds it there again.
    """
    try:
        with listen(host, preferred) as listener:
            return int(listener.getsockname()[1])
    except ClusterError:
        if preferred:
            return free_port(host)
        raise
