"""Tests how a node's samples reach the status and the metrics, and never the log."""

import pytest

from roost.core.decide import decide
from roost.core.model.quantities import ONE
from roost.core.views import status as views
from roost.internal.reports_pb2 import NodeUse
from roost_cli.pages.use_page import idle_gpu_lines
from tests.support.metrics import samples, scraped
from tests.support.sample_history import cluster_of


@pytest.fixture
def cluster():
    """Give a node whose GPU 0 has an empty bundle, 1 an actor in a bundle, and 2 two tasks."""
    cluster = cluster_of(w={"resources": {"CPU": 1}, "max_workers": 0})
    cluster.join("n", {"GPU": 3 * ONE})
    cluster.group("ring", [{"GPU": 1}, {"GPU": 1}])
    cluster.actor("inner", {"GPU": 1}, inside="ring", bundle=1)
    cluster.tasks("map", {"GPU": 0.25}, count=2)
    cluster.wait(400)
    return cluster


def report(cluster, use=b""):
    sent = cluster.raylets["n"].report()
    sent.node.use = use
    return decide(cluster.state, [sent], cluster.now_ms)


def sample(cluster, second_task_idle_s):
    leases = cluster.state.leases.values()
    (actor,), (first, second) = ([x.id for x in leases if x.kind == k] for k in ("actor", "task"))
    use = NodeUse(used={"CPU": 2, "GPU": 0.9}, gpus={0: {"idle_s": 9000}, 1: {"busy": 0.9}, 2: {}})
    use.leases[actor].used.update(CPU=1, GPU=0.9)
    for id, idle_s in ((first, 350), (second, second_task_idle_s)):
        use.leases[id].used["CPU"] = 0.1
        if idle_s is not None:
            use.leases[id].gpu_idle_s[2] = idle_s
    return use.SerializeToString()


def status_of(cluster, later_ms=0):
    status = views.status(cluster.state, cluster.now_ms + later_ms)
    return status, next(node for node in status.nodes if node.id == "n")


def test_a_sample_is_no_change_and_stays_in_force_until_it_is_old(cluster, monkeypatch):
    report(cluster)
    monkeypatch.delattr("roost.core.decide.node_reports._follow")
    assert not report(cluster, sample(cluster, None)).events
    report(cluster)
    _, node = status_of(cluster)
    assert [dict(each.used) for each in (node, *node.holders)] == [
        {"CPU": 2, "GPU": 0.9},
        {"CPU": 1, "GPU": 0.9},
        {"CPU": 0.2},
    ]
    assert not status_of(cluster, later_ms=100_000)[1].used
    report(cluster, b"not a sample")
    assert not status_of(cluster)[1].used


@pytest.mark.parametrize(("second_task_idle_s", "is_listed"), [(None, 0), (20, 0), (310, 1)])
def test_a_holder_is_listed_once_all_its_work_on_a_gpu_is_long_idle(
    cluster, second_task_idle_s, is_listed
):
    report(cluster, sample(cluster, second_task_idle_s))
    status, _ = status_of(cluster)
    found = [(x.name, x.devices, x.amount, round(x.idle_s, -1)) for x in status.idle_gpus]
    assert found == [("ring", [0], 1, 400)] + [("map", [2], 0.5, 310)] * is_listed
    idle = samples(scraped(cluster), "roost_idle_held_gpus")
    assert sum(each.value for each in idle) == 1 + 0.5 * is_listed
    line = next(idle_gpu_lines(status, None)).plain
    assert line == "Group ring has left GPU 0 of node n idle for 6 min."
