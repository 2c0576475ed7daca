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
import ssl
import tempfile
import threading
from pathlib import Path
from typing import Any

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

    def __init__(
        self, address: tuple[str, int] | Path, problem: str, tls: ssl.SSLContext | None = None
    ) -> None:
        """Listen at a host and port, or at the path of a unix socket."""
        if isinstance(address, Path):
            address.unlink(missing_ok=True)
            self.address_family = socket.AF_UNIX
        else:
            self.address_family = socket.getaddrinfo(*address)[0][0]
        self._tls = tls
        self._reply = f"-ERR {' '.join(problem.split())}\r\n".encode(errors="replace")
        where: Any = str(address) if isinstance(address, Path) else address
        super().__init__(where, socketserver.BaseRequestHandler)
        threading.Thread(target=self.serve_forever, args=(_POLL_S,), daemon=True).start()

    def finish_request(self, request: object, client_address: object) -> None:
        if isinstance(request, socket.socket):
            request.settimeout(_CLIENT_TIMEOUT_S)
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                if self._tls:
                    request = stack.enter_context(self._tls.wrap_socket(request, server_side=True))
                request.recv(4096)
                request.sendall(self._reply)

    def close(self) -> None:
        self.shutdown()
        self.server_close()
