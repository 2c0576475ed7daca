"""A real dashboard in front of a history of several days, which a virtual cluster has recorded."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc

from roost.core.model.errors import Refused
from roost.history import log_source
from roost.history.cost import CostReader
from roost.history.story import history
from roost.history.timeline import Timeline
from roost.state_dir.dashboard_key import sign_in_link
from roost.v1 import control_plane_pb2_grpc
from roost.v1.tasks_pb2 import ListTasksResponse
from tests.support.sample_history import START_MS, VirtualLog, cluster_of
from tests.support.sandbox import Sandbox

MINUTE_MS, HOUR_MS, DAY_MS = 60_000, 3_600_000, 86_400_000
# The only wait of the history, which lasts a minute, and the only time that workers run.
WAIT_MS = START_MS + 3 * DAY_MS + 50 * MINUTE_MS
END_MS = START_MS + 8 * DAY_MS
_TOKEN = "the-clusters-token"


def eight_days():
    """Return a log in which six workers come for one burst of tasks, and then leave."""
    cluster = cluster_of(w={"resources": {"CPU": 1, "GPU": 1}, "max_workers": 6})
    cluster.restart_gcs()
    cluster.now_ms = WAIT_MS
    cluster.tasks("burst", {"GPU": 1}, count=12, takes=50)
    cluster.wait(130)
    for instance_id in list(cluster.state.instances.live):
        cluster.drain(instance_id)
    cluster.wait(5)
    cluster.now_ms = END_MS
    log = VirtualLog(cluster)
    # The first batches are from before the virtual clock was set.
    log.first_ms = START_MS
    return log


class RecordedPlane(control_plane_pb2_grpc.ControlPlaneServicer):
    """Answers from a log with the GCS's own functions. While `away`, it refuses every call."""

    def __init__(self, log):
        self.log, self.away = log, False
        self._timeline, self._cost, self._lock = Timeline(), CostReader(), threading.Lock()

    def GetStatus(self, request, context):
        return self._answer(log_source.status, request, context)

    def GetHistory(self, request, context):
        return self._answer(history, request, context)

    def GetTimeline(self, request, context):
        return self._answer(self._timeline.answer, request, context)

    def GetCost(self, request, context):
        return self._answer(self._cost.answer, request, context)

    def Why(self, request, context):
        return self._answer(log_source.why, request, context)

    def ListTasks(self, request, context):
        return ListTasksResponse()

    def _answer(self, function, request, context):
        if self.away:
            context.abort(grpc.StatusCode.UNAVAILABLE, "no GCS leads")
        try:
            with self._lock:
                return function(self.log, request)
        except Refused as error:
            context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))


@contextlib.contextmanager
def recorded_cluster(log):
    """Give an object with the `plane`, and `started` as `open_tab` reads it from a cluster."""
    plane, server = RecordedPlane(log), grpc.server(ThreadPoolExecutor(4))
    control_plane_pb2_grpc.add_ControlPlaneServicer_to_server(plane, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with contextlib.closing(Sandbox()) as sandbox:
            env = {"ROOST_TOKEN": _TOKEN}
            process = sandbox.spawn_roost("dashboard", "--address", address, env=env)
            link = sign_in_link(json.loads(process.stderr.readline())["url"], _TOKEN)
            yield SimpleNamespace(plane=plane, started={"dashboard": {"link": link}})
    finally:
        server.stop(0).wait()
