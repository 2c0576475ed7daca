"""Runs a Redis for one test, which stands for the outside Redis of ROOST_REDIS_URL."""

import contextlib
import socket
import subprocess
import tempfile
from pathlib import Path

from roost.state_dir.folder import StateDir
from roost_supervisor.redis_server import RedisServer
from tests.support.waiting import wait_until


@contextlib.contextmanager
def running_redis(*settings):
    """Run a Redis for the block, and yield its URL.

    `settings` are words of its command line, such as "--appendfsync", "no".
    """
    with tempfile.TemporaryDirectory(prefix="rt-redis-") as folder:
        server = RedisServer(StateDir(Path(folder)), "127.0.0.1")
        command = [*server.command, *settings]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
            try:
                wait_until(server.answers, interval_s=0.01)
                yield server.url
            finally:
                process.kill()


@contextlib.contextmanager
def taken_port():
    """Yield a loopback port that is bound, and on which nothing answers."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
