"""Starts the real services with their default settings, and measures their CPU time and memory."""

import contextlib
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import redis

from roost.state_dir.first_spec import store_first_spec
from roost.state_dir.folder import REDIS_URL, TOKEN, StateDir
from roost.system.ids import new_id
from tests.bench.timing import cpu_s
from tests.support.redis import running_redis
from tests.support.sandbox import Sandbox

_CHECKOUT = Path(__file__).parents[3]


class Services:
    """The processes of one run by name: Redis, the GCS, the autoscaler, and the fleet's own."""

    def __init__(self, sandbox, redis_url, spec):
        self._sandbox, self.state_dir = sandbox, StateDir(sandbox.state_dir)
        self.state_dir.store(REDIS_URL, redis_url)
        self.state_dir.store(TOKEN, new_id())
        store_first_spec(self.state_dir, spec)
        url = urlsplit(redis_url)
        with redis.Redis(url.hostname, url.port, password=url.password) as client:
            redis_pid = client.info("server")["process_id"]
        self.processes = {"Redis": psutil.Process(redis_pid), "fleet": psutil.Process()}
        self.start("GCS", "roost_gcs")
        self.start("autoscaler", "tests.bench.scale.autoscaler")

    def start(self, name, module):
        with (self.state_dir.folder("logs") / name).open("w") as log:
            output = {"stdout": log, "stderr": subprocess.STDOUT}
            child = self._sandbox.spawn(sys.executable, "-m", module, cwd=_CHECKOUT, **output)
        self.processes[name] = psutil.Process(child.pid)

    def have_started(self):
        return "following the log" in (self.state_dir.folder("logs") / "autoscaler").read_text()

    def cpu_s(self):
        """Return each process's CPU time, with that of its children that have ended."""
        return {name: cpu_s(p) + sum(p.cpu_times()[2:4]) for name, p in self.processes.items()}

    def memory_bytes(self):
        return {name: each.memory_info().rss for name, each in self.processes.items()}

    def complaints(self):
        """Return the lines of the services' logs that are not at the info level."""
        logs = self.state_dir.folder("logs").iterdir()
        lines = (f"{log.name}: {line}" for log in logs for line in log.read_text().splitlines())
        return [line for line in lines if '"level": "info"' not in line]


@contextlib.contextmanager
def running_services(spec):
    with running_redis() as url, contextlib.closing(Sandbox()) as sandbox:
        services = Services(sandbox, url, spec)
        try:
            yield services
        finally:
            sys.stderr.writelines(f"{line}\n" for line in services.complaints()[-20:])
            for name in services.processes.keys() - {"Redis", "fleet"}:
                services.processes[name].kill()
