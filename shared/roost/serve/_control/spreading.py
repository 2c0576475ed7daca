"""Enforces `max_replicas_per_node`, by naming the full nodes that a new replica must avoid.

A replica's node is known only once it runs. So no more replicas start at a time than could all land
on the fullest node that is not yet full.
"""

from collections import Counter
from typing import NamedTuple

from roost.core.model.reasons import Outlook
from roost.serve._control.state import DeploymentReplica, DeploymentState, ReplicaPhase


class Spread(NamedTuple):
    """Where a deployment's new replicas may go, and how many may start."""

    full_nodes: frozenset[str]
    # How many replicas may start now.
    max_starts: int
    # Starting replicas that are blocked, and avoid a node that is not full any more. They are
    # replaced, since a selector cannot be changed.
    stale_replicas: list[DeploymentReplica]


def spread_of(deployment: DeploymentState) -> Spread:
    """Return the deployment's spread. Old replicas do not count, so updates need no more nodes."""
    if not deployment.spec or not (limit := deployment.spec.settings.max_replicas_per_node):
        return Spread(frozenset(), deployment.target_replicas, [])
    current = list(filter(deployment.is_up_to_date, deployment.live_replicas()))
    starting = [replica for replica in current if replica.phase is ReplicaPhase.STARTING]
    counts = Counter(
        key for each in current if each.phase is ReplicaPhase.RUNNING for key in each.node_ids
    )
    full = frozenset(key for key, count in counts.items() if count >= limit)
    fullest = max((count for count in counts.values() if count < limit), default=0)
    stale_replicas = [
        replica
        for replica in starting
        if replica.avoided_nodes - full
        and replica.reason
        and replica.reason.outlook != Outlook.COMING
    ]
    return Spread(full, limit - fullest - len(starting), stale_replicas)
