"""Runs `roost dashboard --ray` on recorded replies: as a process, or over virtual time."""

import asyncio
import json
import sys
import time

from roost.ray_cluster import connection as calls
from roost.ray_cluster.reading import read
from roost.ray_cluster.waiting import PENDING_NODE_ASSIGNMENT
from roost.v1.control_plane_pb2 import GetMetricsResponse
from roost_cli.inputs import cluster_file
from roost_cli.inputs.source import ClusterSource
from roost_dashboard.metrics import scrape
from roost_dashboard.of_ray.answers import RayAnswerer
from tests.ray_cluster.replay import HERE
from tests.support.metrics import samples
from tests.support.waiting import wait_until

_COMMAND = """
import runpy
from roost_dashboard.of_ray import poller
poller.MIN_PAUSE_S, poller.MIN_OVERDUE_S = {}, {}
runpy.run_module("roost_cli", run_name="__main__")
"""


def file_of(cluster):
    return HERE / "clusters" / f"{cluster}.yaml"


def start_dashboard(sandbox, address, *options, pause_s=0.05, overdue_s=30):
    """Run the command with these times, and return its process and what `--link` says."""
    code = _COMMAND.format(pause_s, overdue_s)
    process = sandbox.spawn(sys.executable, "-c", code, "dashboard", "--ray", address, *options)
    wait_until(lambda: process.poll() is not None or list(sandbox.state_dir.glob("ray-*-url")))
    assert process.poll() is None, process.stderr.read()
    return process, sandbox.json("dashboard", "--link", "--ray", address)


class VirtualDashboard:
    """The dashboard's answers about a `Replay`, whose work has just begun to wait."""

    def __init__(self, ray, cluster=None):
        spec = cluster and cluster_file.load(ClusterSource(file_of(cluster))).cluster().spec
        self.ray, self.now_ms = ray, time.time_ns() // 10**6
        self._connection = calls.RayConnection(ray.address)
        self._answerer = RayAnswerer(ray.address, spec)
        self.submit_tasks_at(self.now_ms)
        for group in ray.reply(calls.GROUPS).groups:
            group.created_ms = self.now_ms

    def submit_tasks_at(self, time_ms):
        for task in self.ray.reply(calls.TASKS).tasks:
            task.progress.entered_ns[PENDING_NODE_ASSIGNMENT] = time_ms * 10**6

    def poll(self, after_s=5):
        self.now_ms += after_s * 1000
        reading = read(self._connection)
        reading.time_ms = self.now_ms
        self._answers = self._answerer.answers(reading, "2.60.0")
        return self

    @property
    def status(self):
        return json.loads(self._answers.status_json)

    def scraped(self):
        async def get_metrics():
            return GetMetricsResponse(text=self._answers.metrics_text)

        return asyncio.run(scrape(get_metrics)).decode()

    def metric(self, name, **labels):
        """Return the sum of the series that have these labels, or None if there is none."""
        found = samples(self.scraped(), f"roost_{name}")
        values = [each.value for each in found if labels.items() <= each.labels.items()]
        return sum(values) if values else None
