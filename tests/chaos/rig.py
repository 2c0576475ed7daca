"""A cluster under load, with a Redis and proxies of the test's own, and ways to find its parts."""

import contextlib
import os
import shutil
import signal
import sys
import time
from urllib.parse import urlsplit

import grpc
import psutil
import redis

from roost.state_dir.folder import CLUSTER_ID, StateDir
from tests.chaos import pace
from tests.chaos.journal import Journal
from tests.chaos.load import ApiClient, Driver, SubmittedJob
from tests.chaos.proxy import Proxy
from tests.chaos.witness import Witness
from tests.support.control_client import Control
from tests.support.redis import RestartableRedis
from tests.support.sandbox import Cluster
from tests.support.tampering import Tampering
from tests.support.waiting import wait_until

# A ROOST_HISTORY_SIZE that the load fills in a few seconds, so that the log is trimmed.
SMALL_HISTORY = "64Ki"
# One that a cluster takes minutes to fill. It still has a snapshot every few faults, which bounds
# what each check must fold.
LARGE_HISTORY = "1Mi"
STEADY_WORKERS = 2
FILE = {
    "max_workers": 4,
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {"CPU": 0}},
        "gpu": {
            "resources": {"CPU": 8, "GPU": 2},
            "min_workers": STEADY_WORKERS,
            "max_workers": STEADY_WORKERS,
        },
        "burst": {"resources": {"burst": 1}, "max_workers": 3, "idle_timeout_s": 0.5},
    },
}


class WatchedCluster(Cluster):
    """A cluster whose processes are listed many times a second, and so remembered."""

    # Until it has run its program, a new process has its parent's environment, without the mark.
    _SETTLED_AFTER_S = 5.0

    def __init__(self):
        super().__init__()
        # The machine's processes that are not this cluster's, and when each was first seen.
        self._others = {}

    def processes(self):
        now_s, pids = time.monotonic(), set(psutil.pids())
        self._others = {pid: seen_s for pid, seen_s in self._others.items() if pid in pids}
        found = []
        for pid in sorted(pids):
            if now_s - self._others.get(pid, now_s) < self._SETTLED_AFTER_S:
                with contextlib.suppress(psutil.Error):
                    if self.owns(process := psutil.Process(pid)):
                        found.append(process)
                        self._others.pop(pid, None)
                        continue
                self._others.setdefault(pid, now_s)
        return found


class Redis(RestartableRedis):
    """The cluster's Redis. `roost up` gets it as an outside Redis, so only the test restarts it."""

    @contextlib.contextmanager
    def full(self):
        """Make Redis refuse writes for lack of memory, during the block."""
        with redis.Redis.from_url(self.url) as client:
            client.config_set("maxmemory-policy", "noeviction")
            client.config_set("maxmemory", 1)
            try:
                yield
            finally:
                client.config_set("maxmemory", 0)


class Rig:
    """A context manager that runs a cluster and its load. Every fault and check is given one."""

    def __init__(self, history_size="", keep_logs_in=None):
        self._history_size, self._keep_logs_in = history_size, keep_logs_in

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._start_cluster(stack)
            self._start_load(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, failure, *_):
        with self._stack:
            if failure and not self._keep_logs_in:
                print(self.cluster.logs())
            elif failure:
                shutil.copytree(
                    self.cluster.state_dir / "logs", self._keep_logs_in, dirs_exist_ok=True
                )
                shutil.copy(self.journal.path, self._keep_logs_in)
                with contextlib.suppress(grpc.RpcError):
                    (self._keep_logs_in / "submitted.txt").write_text(self.job.said())
                history = self.cluster.roost("history", "--all")
                (self._keep_logs_in / "history.txt").write_text(history.stdout or history.stderr)
                status = self.cluster.roost("status", "--json")
                (self._keep_logs_in / "status.json").write_text(status.stdout or status.stderr)

    def _start_cluster(self, stack):
        self.cluster = cluster = WatchedCluster()
        # Redis outlasts the cluster, whose `roost down` deletes its keys.
        outside = stack.enter_context(contextlib.ExitStack())
        stack.callback(cluster.close)
        self.redis = Redis(cluster.folder / "redis")
        outside.callback(self.redis.kill)
        port = urlsplit(self.redis.url).port
        self.to_redis = outside.enter_context(contextlib.closing(Proxy(port)))
        url = f"{self.redis.url.rpartition('@')[0]}@{self.to_redis.address}"
        env = {"ROOST_REDIS_URL": url, "ROOST_HISTORY_SIZE": self._history_size}
        self.tampering = Tampering(cluster.folder)
        cluster.env |= env | self.tampering.env
        self.up()
        self.witness = Witness(self.redis.url, StateDir(cluster.state_dir).stored(CLUSTER_ID))
        stack.callback(self.witness.close)

    def _start_load(self, stack):
        cluster = self.cluster
        self.control = Control(cluster.address, cluster.token)
        stack.callback(self.control.channel.close)
        self.to_head = Proxy(int(cluster.address.rpartition(":")[2]))
        stack.callback(self.to_head.close)
        self.journal = Journal(cluster.folder / "journal")
        self.ask_for_a_round()
        self.local = Driver(cluster, self.journal, "local", cluster.address)
        self.remote = Driver(cluster, self.journal, "remote", self.to_head.address)
        self.drivers = self.local, self.remote
        self.job = SubmittedJob(self.control, self.journal)
        self.api = ApiClient(self.control, self.journal)
        self.api.start()
        stack.callback(self.api.stop, timeout_s=0)

    def up(self):
        self.cluster.up(FILE, "--gcs-replicas=2")

    def ask_for_a_round(self):
        """Have each part of the load begin a round now, or as soon as its present one is over."""
        pace.ask_for_a_round(self.journal.path)

    def running(self, module):
        """Return this cluster's processes that run `module`, each with its command line."""
        found = {}
        for process in self.cluster.processes():
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[1:4] == ["-P", "-m", module]:
                    found[process] = process.cmdline()
        # Between its fork and its exec, a child has its parent's command line.
        # One that has ended since has no parent.
        pids = {None, *(process.pid for process in found)}
        return {process: words for process, words in found.items() if _parent(process) not in pids}

    def instances(self):
        """Return the instance id and pid of each raylet that an autoscaler started."""
        return sorted(
            (word.partition("=")[2], process.pid)
            for process, words in self.running("roost_raylet").items()
            for word in words
            if word.startswith("--instance-id=")
        )

    def service(self, role, leader=False):
        """Wait for a live service of this role, and return its pid.

        For "gcs" the default is a standby.

        The status lists a dead service for a while, so the pid is checked against the running
        processes.
        """

        def find():
            status, own = self.control.status(), {p.pid for p in self.running(f"roost_{role}")}
            services = status.services if status else ()
            return [s.pid for s in services if s.pid in own and s.leader == leader]

        return wait_until(find, timeout_s=60, interval_s=0.15)[0]

    def signal(self, pid, number):
        """Send a signal if `pid` is a live process of this cluster. Return whether it was sent."""
        if pid != self.redis.process.pid and pid not in {p.pid for p in self.cluster.processes()}:
            return False
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
            return True
        return False

    @contextlib.contextmanager
    def paused(self, pid):
        self.signal(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(pid, signal.SIGCONT)

    @contextlib.contextmanager
    def two_autoscalers(self):
        with (self.cluster.state_dir / "logs" / "autoscaler-2.txt").open("a") as log:
            command = sys.executable, "-P", "-m", "roost_autoscaler"
            second = self.cluster.spawn(*command, stdout=log, stderr=log)
        try:
            wait_until(lambda: second.pid in [s.pid for s in self.status().services], 60, 0.2)
            yield second.pid
        finally:
            second.kill()
            second.wait()

    def status(self):
        return wait_until(self.control.status, timeout_s=60)


def _parent(process):
    with contextlib.suppress(psutil.Error):
        return process.ppid()
