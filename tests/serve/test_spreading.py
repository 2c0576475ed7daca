"""How many replicas may start under max_replicas_per_node, and where."""

import pytest

from roost.core.model.reasons import Outlook
from roost.protocol import Reason
from roost.serve._build import Plan
from roost.serve._control.spreading import spread_of
from roost.serve._control.state import Deployment, Phase, Replica
from roost.serve._names import ReplicaName
from roost.serve._records import DeploymentId, Tuning
from roost.serve._settings import Settings

MODEL = DeploymentId("app", "Model")


def deployment(most, nodes, version="new"):
    """It has a running replica on each letter of `nodes`."""
    plan = Plan("new", Settings().updated({"max_replicas_per_node": most}), Tuning(None, 5), {})
    name = ReplicaName(MODEL, version, "0")
    replicas = [Replica(name, Phase.RUNNING, node_ids=(node,)) for node in nodes]
    return Deployment(MODEL, plan, wanted=9, replicas=replicas)


@pytest.mark.parametrize(
    ("most", "nodes", "full", "room"),
    [
        (None, "aa", "", 9),
        (1, "", "", 1),
        (1, "ab", "ab", 1),
        (3, "aaabbc", "a", 1),
        (2, "aa", "a", 2),
    ],
)
def test_no_node_could_pass_the_limit(most, nodes, full, room):
    assert spread_of(deployment(most, nodes)) == (set(full), room, [])


def test_an_older_version_fills_no_node():
    assert spread_of(deployment(1, "ab", "old")) == (set(), 1, [])


@pytest.mark.parametrize(
    ("avoids", "outlook", "misled"),
    [("ab", Outlook.QUEUED, True), ("ab", Outlook.COMING, False), ("a", Outlook.QUEUED, False)],
)
def test_a_blocked_replica_starts_afresh_once_a_node_has_room(avoids, outlook, misled):
    model, reason = deployment(1, "a"), Reason(reason="", outlook=outlook, detail="", fix="")
    waits = Replica(ReplicaName(MODEL, "new", "1"), avoids=frozenset(avoids), reason=reason)
    model.replicas.append(waits)
    assert spread_of(model) == ({"a"}, 0, [waits] * misled)


def test_it_cannot_go_with_bundles():
    with pytest.raises(ValueError, match="cannot go with placement_group_bundles"):
        Settings().updated({"max_replicas_per_node": 1, "placement_group_bundles": [{"CPU": 1}]})
