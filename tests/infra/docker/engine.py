"""Runs `docker` commands for the tests, against the engine that DOCKER_HOST names."""

import contextlib
import http.server
import json
import os
import subprocess
import threading
from pathlib import Path

TOP = Path(__file__).parents[3]
COMMAND_TIMEOUT_S = 900


def docker(*words, check=True, **options):
    done = subprocess.run(
        ["docker", *map(str, words)],
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT_S,
        cwd=TOP,
        **options,
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def unique_name():
    return f"roost-test-{os.urandom(4).hex()}"


def inspect(*ids):
    return json.loads(docker("inspect", *ids).stdout)


def containers(*labels):
    filters = [f"--filter=label={label}" for label in labels]
    return docker("ps", "--all", "--quiet", *filters).stdout.split()


def nodes_of(cluster_id, *labels):
    return containers(f"roost.cluster-id={cluster_id}", *labels)


@contextlib.contextmanager
def built(*arguments, **options):
    """Build an image, and yield its name. The image is removed after the block."""
    name = unique_name()
    docker("build", "--tag", name, *arguments, **options)
    try:
        yield name
    finally:
        docker("rmi", "--force", name)


@contextlib.contextmanager
def empty_registry():
    """Run a registry that has no images, and yield its address and an event.

    The registry answers only while the event is set.
    """
    answering = threading.Event()
    answering.set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answering.wait()
            errors = [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]
            self.send_response(200 if self.path == "/v2/" else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"errors": errors}).encode())

        do_HEAD = do_GET

        def handle(self):
            # The engine tries TLS first, whose greeting may hold no end of line to wait for.
            if self.rfile.peek(1)[:1].isalpha():
                super().handle()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", answering
        finally:
            answering.set()
            server.shutdown()
