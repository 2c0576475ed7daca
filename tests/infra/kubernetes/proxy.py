"""A TCP relay in front of the test's API, to take it away and give it back."""

import contextlib
import json
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit


class Proxy(socketserver.ThreadingTCPServer):
    """The relay, with a kubeconfig that points at it."""

    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), _Relay)
        server = urlsplit(api.control_plane.url)
        self.target = (server.hostname, server.port or 443)
        # While it is down, every connection is closed.
        self.down = False
        self.connections, self.silenced = set(), set()
        config = json.loads(api.kubeconfig.read_text())
        config["clusters"][0]["cluster"] |= {
            "server": f"https://127.0.0.1:{self.server_address[1]}",
            "tls-server-name": "kubernetes.default.svc",
        }
        self.kubeconfig = api.kubeconfig.with_name("proxy.kubeconfig")
        self.kubeconfig.touch(mode=0o600)
        self.kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def silence(self):
        """Stop relaying on the open connections but keep them, as when a NAT forgets them."""
        self.silenced |= self.connections

    def close(self):
        self.down = True
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        proxy.connections.add(client)
        with contextlib.suppress(OSError), socket.create_connection(proxy.target) as server:
            other = {client: server, server: client}
            while not proxy.down:
                for end in select.select([] if client in proxy.silenced else other, [], [], 0.05)[
                    0
                ]:
                    if not (data := end.recv(65536)):
                        return
                    if client not in proxy.silenced:
                        other[end].sendall(data)
