"""Tests that real work moves to a cheaper node, and loses nothing on the way."""

import threading

import pytest

import roost
from roost import serve
from tests.support.driving import driving
from tests.support.sandbox import Cluster
from tests.support.waiting import wait_until

FILE = {
    "max_workers": 2,
    "head_node_type": "head",
    "consolidation": {"after_s": 1},
    "available_node_types": {
        "head": {"resources": {"CPU": 0}},
        "big": {"resources": {"CPU": 8}, "price": 4},
        "small": {"resources": {"CPU": 2}, "price": 2},
    },
}


@pytest.fixture
def cluster():
    cluster = Cluster()
    try:
        cluster.up(FILE)
        yield cluster
        print(cluster.logs())
    finally:
        cluster.close()


def test_a_replica_and_a_stream_of_tasks_go_on_through_a_move(cluster):
    @roost.remote(num_cpus=6)
    class Large:
        def node(self):
            return roost.get_runtime_context().get_node_id()

    @roost.remote(max_retries=0)
    def step():
        threading.Event().wait(0.05)
        return roost.get_runtime_context().get_node_id()

    @serve.deployment
    def model():
        return roost.get_runtime_context().get_node_id()

    def workers():
        nodes = cluster.status()["nodes"]
        return [each["type"] for each in nodes if each["state"] != "DEAD" and not each["head"]]

    with driving(cluster):
        large = Large.options(name="large").remote()
        big = roost.get(large.node.remote(), timeout=60)
        serve.start(proxy_location="Disabled")
        handle = serve.run(model.bind(), route_prefix=None)
        assert handle.remote().result(timeout_s=60) == big
        (reason,) = cluster.json("why", big)["node"]
        assert (reason["reason"], "large" in reason["detail"]) == ("UNMOVABLE_WORK", True)
        assert "actor large may not be stopped" in cluster.roost("why", big).stdout

        def both_have_moved():
            return roost.get(step.remote()) != big != handle.remote().result(timeout_s=60)

        assert roost.get(step.remote(), timeout=60) == big
        roost.kill(large)
        wait_until(both_have_moved, timeout_s=120, interval_s=0)
        wait_until(lambda: workers() == ["small"], timeout_s=120)
        assert "is to be emptied to save $2.00 an hour" in cluster.roost("history", big).stdout
