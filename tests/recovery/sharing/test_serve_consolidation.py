"""Tests that Serve's replicas leave a half-used node, and that no request fails meanwhile."""

import pytest

import roost
from roost import serve
from tests.serve.deploying import Load, Probe, answers, controller_pid, serving, states_of
from tests.support.waiting import wait_until

CLUSTER = {
    "cluster_name": "serve",
    "max_workers": 2,
    "head_node_type": "head",
    "consolidation": {"after_s": 1},
    "available_node_types": {
        "head": {"resources": {"CPU": 0}},
        "worker": {"resources": {"CPU": 2}, "max_workers": 2, "price": 1},
    },
}


@roost.remote(num_cpus=1)
class Filler: ...


def workers():
    return {node["NodeID"] for node in roost.nodes() if node["Alive"] and not node["IsHead"]}


@pytest.mark.parametrize(
    "options", [{}, {"placement_group_bundles": [{"CPU": 1}]}], ids=["alone", "in groups"]
)
def test_two_half_used_nodes_become_one_under_traffic(start_cluster, options):
    with serving(start_cluster(CLUSTER)):
        filler = Filler.remote()
        roost.get(filler.__ray_ready__.remote())
        probe = Probe.options(num_replicas=2, ray_actor_options={"num_cpus": 1}, **options)
        handle = serve.run(probe.bind())
        before, controller = answers(handle.node, 2), controller_pid()
        with Load(handle.pid) as load:
            wait_until(lambda: len(set(load.results)) == 2)
            roost.kill(filler)
            wait_until(lambda: len(workers()) == 1, 90)
            wait_until(lambda: states_of() == {"RUNNING": 2} and len(set(load.results)) > 2)
        assert load.errors == []
        assert workers() < before
        assert controller_pid() == controller
