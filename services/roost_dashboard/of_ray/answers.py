"""Turns each reading of a Ray cluster into the page's status and the text of the metrics.

It gives only the series that Ray has a true value for, so that no alert rests on a made-up zero.
"""

import json
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from roost.core.model.reasons import Outlook
from roost.core.model.spec import ClusterSpec
from roost.core.views.answers import StateReader
from roost.core.views.shorten import shorten
from roost.metrics.exposition import MetricsCollector
from roost.metrics.gauges import Gauges, read_gauges
from roost.metrics.series import FAILURES, MAX_NODE_TYPES, OTHER_TYPES, PLACEMENT, type_labels
from roost.ray_cluster.connection import version_warnings
from roost.ray_cluster.findings import Diagnosis, RayCode
from roost.ray_cluster.model import RayModel
from roost.ray_cluster.reading import RayReading
from roost.ray_cluster.tracker import RayTracker
from roost.ray_cluster.view import add_waiting, is_offered, status_of_nodes
from roost.ray_cluster.waiting import WaitingWork
from roost.rpc.as_json import to_json
from roost.rpc.message_limits import MAX_MESSAGE_BYTES
from roost.store.metric_totals import Totals
from roost.v1.status_pb2 import Service

_OF_EVERY_CLUSTER = (
    *("waiting", "oldest_waiting_seconds", "placement_seconds", "nodes"),
    *("resource_capacity", "resource_used", "resources_omitted"),
)
_WITH_CLUSTER_FILE = ("instances", "price_per_hour")
_WITH_AUTOSCALER_REPORT = (FAILURES, "services")
_RAY_REASONS = [*((code, code.outlook) for code in RayCode), (RayCode.NEEDS_NODE, Outlook.NEVER)]


class RayAnswers(NamedTuple):
    """What one reading gives the page and Prometheus."""

    status_json: bytes
    metrics_text: str


class RayAnswerer:
    """Answers for one Ray cluster. Give it the readings in order, as its counters compare them."""

    def __init__(self, address: str, spec: ClusterSpec | None) -> None:
        self._address, self._spec = address, spec
        self._tracker = RayTracker()
        self._totals: Totals = {}
        # Without a file, Ray's types are learnt as they appear. Each keeps its label.
        self._labels: dict[str, str] = {}

    def answers(self, reading: RayReading, version: str) -> RayAnswers:
        model = RayModel(reading, self._spec)
        waiting = WaitingWork(model)
        # The nodes are read first, as the diagnosis places on them whatever Roost would.
        self._learn_types(model)
        status = status_of_nodes(model)
        gauges = read_gauges(StateReader(model.state, reading.time_ms), self._labels)
        diagnosis, changes = self._tracker.track(waiting)
        for kind, waited_ms, times in changes.ended_waits:
            PLACEMENT.observe(self._totals, kind, waited_ms / 1000, times)
        for node_type in changes.failed_launches:
            key = FAILURES, self._labels.get(node_type, OTHER_TYPES)
            self._totals[key] = self._totals.get(key, 0) + 1
        status.cluster_name = f"Ray at {self._address}"
        add_waiting(status, diagnosis)
        shorten(status, MAX_MESSAGE_BYTES // 2)
        warnings = [*version_warnings(version), *diagnosis.mismatches]
        about = {"version": version, "unseen": diagnosis.unseen, "warnings": warnings}
        shown = json.dumps(to_json(status) | {"ray": about}, separators=(",", ":"))
        return RayAnswers(shown.encode(), self._metrics_text(model, gauges, diagnosis))

    def _learn_types(self, model: RayModel) -> None:
        state = model.state
        names: Iterable[str] = [
            *self._labels,
            *(state.spec.types if state.knows_node_types else ()),
            *(node.info.node_type for node in state.nodes.live.values()),
            *(failure.node_type for failure in model.reading.status.scaling.failures),
        ]
        names = dict.fromkeys(filter(None, names))
        # One more than has a label of its own, so that the shared label has its series.
        self._labels = type_labels(islice(names, MAX_NODE_TYPES + 1))

    def _metrics_text(self, model: RayModel, gauges: Gauges, diagnosis: Diagnosis) -> str:
        gauges.waiting.update(dict.fromkeys(_RAY_REASONS, 0))
        for subject, finding in diagnosis.entries:
            # Some of a long queue is always starting, and that is not slow while the queue moves.
            is_coming = finding.outlook is Outlook.COMING
            since_ms = self._tracker.unmoved_since_ms(subject.id) if is_coming else subject.since_ms
            waited_ms = diagnosis.time_ms - since_ms
            gauges.add_wait(finding.code, finding.outlook, finding.times, waited_ms)
        for name in [name for name in gauges.capacity if not is_offered(name)]:
            del gauges.capacity[name]
        names = list(_OF_EVERY_CLUSTER)
        if model.state.knows_node_types:
            names += _WITH_CLUSTER_FILE
        if model.reading.status.HasField("scaling"):
            names += _WITH_AUTOSCALER_REPORT
        roles = ["gcs", "autoscaler"] if self._tracker.autoscaler_runs else ["gcs"]
        services = [Service(role=role) for role in roles]
        return MetricsCollector(gauges, self._totals, services, only=names).text()
