"""Detects a full disk, and answers on Redis' port for as long as it is full.

A Redis that syncs every write exits when one fails, and its clients would see only that it is away.
So the supervisor takes its port until there is space again, and refuses every command with the
cause. That reaches the services on other machines too.
"""

import contextlib
import errno
import os
import socket
import socketserver
import tempfile
import threading
from pathlib import Path

# With less than this, Redis would only exit again.
_MIN_FREE_BYTES = 256 * 1024
_CLIENT_TIMEOUT_S = 1.0
_POLL_S = 0.05


def lack_of_space(folder: Path) -> str:
    """Return the system's error message if the folder's disk or quota is full, or else nothing."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            # The bytes are random, as a file system may compress them.
            probe.write(os.urandom(_MIN_FREE_BYTES))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"{error.strerror} in {folder}"
    return ""


class DiskFullServer(socketserver.ThreadingTCPServer):
    """Gives every client one error in Redis' protocol, from threads of its own, until `close`."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str, port: int, problem: str) -> None:
        self.address_family = socket.getaddrinfo(host, port)[0][0]
        self._reply = f"-ERR {' '.join(problem.split())}\r\n".encode(errors="replace")
        super().__init__((host, port), socketserver.BaseRequestHandler)
        threading.Thread(target=self.serve_forever, args=(_POLL_S,), daemon=True).start()

    def finish_request(self, request: object, client_address: object) -> None:
        if isinstance(request, socket.socket):
            request.settimeout(_CLIENT_TIMEOUT_S)
            with contextlib.suppress(OSError):
                request.recv(4096)
                request.sendall(self._reply)

    def close(self) -> None:
        self.shutdown()
        self.server_close()
