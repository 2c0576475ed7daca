"""Opens the kit server's port, and records where nodes reach it."""

import contextlib
import os
import socket

from roost.core.model.errors import InvalidInput
from roost.net.addresses import advertised_address
from roost.net.sockets import listen
from roost.state_dir.folder import KIT_ADDRESS, StateDir
from roost.system.errors import ClusterError


def open_kit_port(state_dir: StateDir, host: str) -> socket.socket:
    """Listen on the port in ROOST_KIT_ADDRESS, or else the last autoscaler's, or else any.

    A machine that is still being set up knows only the address from its launch.
    """
    name, _, port = (state_dir.get(KIT_ADDRESS) or "").rpartition(":")
    if os.environ.get(KIT_ADDRESS.variable, "").strip():
        if not (name and port.isdecimal()):
            raise InvalidInput(f"{KIT_ADDRESS.variable} must be HOST:PORT")
        return listen(host, int(port))
    listener = None
    with contextlib.suppress(ClusterError, ValueError):
        listener = listen(host, int(port))
    listener = listener or listen(host, 0)
    state_dir.store(KIT_ADDRESS, advertised_address(host, listener.getsockname()[1]))
    return listener
