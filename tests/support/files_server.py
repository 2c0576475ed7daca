"""A web server on loopback that gives the answers which a test has set."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.heard.append(self.headers)
        status, headers, body = self.server.answers.get(self.path, (404, {}, b""))
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def do_POST(self):
        self.server.posted.append(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        self.do_GET()

    do_PUT = do_POST

    def log_message(self, *_):
        pass


class FilesServer(ThreadingHTTPServer):
    """An HTTP or HTTPS server in a thread, which answers each request from `answers`."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        # By path: the status, headers and body.
        self.answers = {}
        # The headers of each request.
        self.heard = []
        # The body of each POST or PUT.
        self.posted = []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
