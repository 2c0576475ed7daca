"""Finds the process at the other end of a unix socket."""

import socket
import struct

# A process's id, its user's and its group's.
_CREDENTIALS = struct.Struct("iII")


def peer_pid(connection: socket.socket) -> int:
    """Return the peer's id, or 0 if it is in another container or the system is not Linux."""
    if not hasattr(socket, "SO_PEERCRED"):
        return 0
    data = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(data)[0])
