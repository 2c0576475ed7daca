"""A port for a service that opens its own socket."""

from roost.net.sockets import listen
from roost.system.errors import ClusterError


def free_port(host: str, preferred: int = 0) -> int:
    """Whoever knew a resumed cluster's port finds it there again, unless it has been taken."""
    try:
        with listen(host, preferred) as listener:
            return int(listener.getsockname()[1])
    except ClusterError:
        if preferred:
            return free_port(host)
        raise
