"""Tests how many replicas may start under max_replicas_per_node, and where."""

import pytest

from roost.core.model.reasons import Outlook
from roost.protocol import Reason
from roost.serve._common.actor_names import ReplicaName
from roost.serve._common.messages import DeploymentId, LiveConfig
from roost.serve._control.spreading import spread_of
from roost.serve._control.state import DeploymentReplica, DeploymentState, ReplicaPhase
from roost.serve._deploying.build import DeploymentSpec
from roost.serve._deploying.settings import DeploymentSettings

MODEL = DeploymentId("app", "Model")


def deployment(limit, nodes, version="new"):
    """Return a deployment with a running replica on the node of each letter in `nodes`."""
    spec = DeploymentSpec(
        "new",
        DeploymentSettings().updated({"max_replicas_per_node": limit}),
        LiveConfig(None, 5),
        {},
    )
    name = ReplicaName(MODEL, version, "0")
    replicas = [DeploymentReplica(name, ReplicaPhase.RUNNING, node_ids=(node,)) for node in nodes]
    return DeploymentState(MODEL, spec, target_replicas=9, replicas=replicas)


@pytest.mark.parametrize(
    ("limit", "nodes", "full", "max_starts"),
    [
        (None, "aa", "", 9),
        (1, "", "", 1),
        (1, "ab", "ab", 1),
        (3, "aaabbc", "a", 1),
        (2, "aa", "a", 2),
    ],
)
def test_no_node_could_pass_the_limit(limit, nodes, full, max_starts):
    assert spread_of(deployment(limit, nodes)) == (set(full), max_starts, [])


def test_an_older_version_fills_no_node():
    assert spread_of(deployment(1, "ab", "old")) == (set(), 1, [])


@pytest.mark.parametrize(
    ("avoided_nodes", "outlook", "is_stale"),
    [("ab", Outlook.QUEUED, True), ("ab", Outlook.COMING, False), ("a", Outlook.QUEUED, False)],
)
def test_a_blocked_replica_starts_afresh_once_a_node_is_not_full(avoided_nodes, outlook, is_stale):
    model, reason = deployment(1, "a"), Reason(reason="", outlook=outlook, detail="", fix="")
    waits = DeploymentReplica(
        ReplicaName(MODEL, "new", "1"), avoided_nodes=frozenset(avoided_nodes), reason=reason
    )
    model.replicas.append(waits)
    assert spread_of(model) == ({"a"}, 0, [waits] if is_stale else [])


@pytest.mark.parametrize(
    "other", [{"max_replicas_per_node": 1}, {"placement_group_bundles": [{"CPU": 1}]}]
)
def test_a_fallback_that_names_a_node_cannot_go_with_it_nor_any_with_bundles(other):
    options = {"fallback_strategy": [{"label_selector": {"ray.io/node-id": "a"}}]}
    with pytest.raises(ValueError, match="cannot go with"):
        DeploymentSettings().updated({"ray_actor_options": options} | other)


def test_it_cannot_go_with_bundles():
    with pytest.raises(ValueError, match="cannot go with placement_group_bundles"):
        DeploymentSettings().updated(
            {"max_replicas_per_node": 1, "placement_group_bundles": [{"CPU": 1}]}
        )
