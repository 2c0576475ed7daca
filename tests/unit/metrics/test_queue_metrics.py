"""Tests that the metrics show each queue's share, use and waiting work."""

from dataclasses import replace

from roost.core.model.quantities import ONE
from roost.core.model.spec import NO_FILE, QueueSpec
from roost.core.views.answers import StateReader
from roost.metrics.exposition import MetricsCollector
from roost.metrics.gauges import read_gauges
from tests.virtual.cluster import VirtualCluster


def test_each_queue_has_its_series():
    cluster = VirtualCluster(replace(NO_FILE, queues=(QueueSpec("lab", limit={"CPU": ONE}),)))
    cluster.join("n", {"CPU": 4 * ONE})
    cluster.tasks("t", {"CPU": 1}, count=3, job=cluster.job("j", queue="lab"))
    cluster.settle()
    gauges = read_gauges(StateReader(cluster.state, cluster.now_ms))
    assert set(MetricsCollector(gauges, {}, []).text().splitlines()) >= {
        'roost_queue_share{queue="lab"} 0.25',
        'roost_queue_share{queue="default"} 0.0',
        'roost_queue_resource_used{queue="lab",resource="CPU"} 1.0',
        'roost_queue_waiting{queue="lab"} 2.0',
        'roost_waiting{outlook="queued",reason="QUEUE_LIMIT"} 2.0',
    }
