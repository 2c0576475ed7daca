"""Runs a Redis for one test, which stands for the outside Redis of ROOST_REDIS_URL."""

import contextlib
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from roost.local_cluster.stored_cluster import REDIS_FOLDER
from roost.state_dir.folder import LOOPBACK, StateDir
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


class RestartableRedis:
    """A Redis in `folder` that the test restarts on the same port, with the data that it likes."""

    def __init__(self, folder):
        self._folder = folder
        self._server = RedisServer(StateDir(folder), LOOPBACK)
        self.url = self._server.url
        self.data = folder / REDIS_FOLDER / "appendonlydir"
        self.start()

    def start(self):
        command = self._server.command
        self.process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        wait_until(self._server.answers, interval_s=0.01)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def copy_data(self):
        """Return a copy of its files as they are at this moment, for `restart_with`."""
        copy = Path(tempfile.mkdtemp(dir=self._folder))
        self.process.send_signal(signal.SIGSTOP)
        try:
            shutil.copytree(self.data, copy, dirs_exist_ok=True)
        finally:
            self.process.send_signal(signal.SIGCONT)
        return copy

    def restart_with(self, copy):
        """Kill it if it runs, and start it from a copy, which is used up, or with None empty."""
        self.kill()
        shutil.rmtree(self.data)
        if copy:
            copy.rename(self.data)
        self.start()


@contextlib.contextmanager
def taken_port():
    """Yield a loopback port that is bound, and on which nothing answers."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
