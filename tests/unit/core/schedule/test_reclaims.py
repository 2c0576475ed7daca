"""Tests how the searches for victims are paced. Transcripts cover what they find."""

from roost.core.model.quantities import to_amounts
from roost.core.model.spec import ClusterSpec, NodeType
from tests.virtual.cluster import VirtualCluster


def cluster_with_hopeless_waiters(count):
    """Return a full cluster, where this many kinds of actor need more than could be preempted."""
    cluster = VirtualCluster(ClusterSpec("c", "head", (NodeType("head"),), 0, min_runtime_ms=0))
    cluster.join("a", to_amounts({"CPU": 100}))
    cluster.actor("precious", {"CPU": 99})
    cluster.actor("cheap", {"CPU": 1}, preemptible=True)
    cluster.wait(1)
    for number in range(count):
        cluster.actor(f"large-{number}", {"CPU": 2 + number}, priority=2)
    return cluster


def test_a_fruitless_search_is_not_repeated_while_nothing_changes():
    cluster = cluster_with_hopeless_waiters(3)
    cluster.wait(15)
    assert cluster.state.demand("cheap").leases
    assert cluster.state.leader_local.review_ms is None


def test_many_hopeless_waiters_do_not_keep_a_later_one_from_preempting():
    cluster = cluster_with_hopeless_waiters(70)
    cluster.actor("small", {"CPU": 1}, priority=1)
    cluster.wait(20)
    assert cluster.state.demand("small").leases
