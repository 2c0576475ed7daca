"""Chooses which replicas to stop, when a deployment shrinks or a new replica needs resources.

`decide` calls these functions, which change nothing.
"""

from collections import Counter
from collections.abc import Callable

from roost.core.model.reasons import Outlook, ReasonCode
from roost.serve._control.state import (
    ApplicationState,
    ControllerState,
    DeploymentReplica,
    DeploymentState,
    ReleaseState,
    ReplicaPhase,
)

_ROUNDING = 1e-6
# Stopping a replica that serves would not end these waits.
_NOT_ABOUT_RESOURCES = (
    ReasonCode.CRASH_LOOP,
    ReasonCode.GCS_DOWN,
    ReasonCode.STORE_AWAY,
    ReasonCode.STORE_FULL,
)


def lacks_resources(replica: DeploymentReplica) -> bool:
    """True if a starting replica waits for resources that stopping other work could free."""
    if (reason := replica.reason) is None or reason.reason in _NOT_ABOUT_RESOURCES:
        return False
    return reason.outlook in (Outlook.QUEUED, Outlook.STUCK)


def stoppable_for(
    state: ControllerState,
    app: ApplicationState,
    deployment: DeploymentState,
    release: ReleaseState,
) -> list[DeploymentReplica]:
    """Return the replicas that may stop to make room for a deployment's, the best first.

    Those are its FINISHING replicas, its old ones and those whose node must leave, and then the old
    replicas of its callers and of the deployments that the release has dropped.
    """
    specs, own = release.specs or {}, deployment.id.name
    # Callers go outermost first, and before dropped deployments, so that no old caller loses its
    # callee.
    callers = [name for name in reversed(specs) if own in specs[name].callees]
    dropped = [name for name in app.deployments if name not in specs]
    stoppable = deployment.in_phase(ReplicaPhase.FINISHING)
    for name in (own, *callers, *dropped):
        donor = app.deployments[name]
        old = [
            replica
            for replica in donor.in_phase(ReplicaPhase.RUNNING)
            if name in dropped
            or not donor.is_up_to_date(replica)
            or (name == own and any(map(state.must_leave, replica.node_ids)))
        ]
        stoppable += sorted(old, key=stopping_order(state, donor)) if old else ()
    return stoppable


def nodes_to_vacate(state: ControllerState, deployment: DeploymentState) -> list[str]:
    """Return the draining nodes that a deployment would empty before its successors are up.

    It empties one at a time, and always keeps a running replica, as a launch takes long.
    """
    running = [replica.node_ids for replica in deployment.in_phase(ReplicaPhase.RUNNING)]
    if deployment.vacated_node or not running:
        return []
    kept = max(running, key=lambda ids: (not any(map(state.must_leave, ids)), ids))
    return sorted({id for ids in running for id in ids if state.must_leave(id)} - set(kept))


def stopping_order(
    state: ControllerState, deployment: DeploymentState
) -> Callable[[DeploymentReplica], tuple[object, ...]]:
    """Return a sort key that puts first the replicas that are best stopped.

    Those are the ones that are not up, then those on draining nodes, and then those whose nodes
    would be empty soonest. On one node, the newest goes first.
    """
    counts = Counter(key for each in deployment.live_replicas() for key in each.node_ids)
    shared = {
        key
        for app in state.apps.values()
        for other in app.deployments.values()
        if other is not deployment
        for replica in other.live_replicas()
        for key in replica.node_ids
    }
    pinned = {key for key in counts if key in shared or _has_other_use(state, deployment, key)}

    def order(replica: DeploymentReplica) -> tuple[object, ...]:
        return (
            replica.phase is ReplicaPhase.RUNNING,
            not state.is_on_draining_node(replica),
            not pinned.isdisjoint(replica.node_ids),
            sum(counts[key] for key in replica.node_ids),
            replica.node_ids,
            -replica.running_since_s,
        )

    return order


def _has_other_use(state: ControllerState, deployment: DeploymentState, node_id: str) -> bool:
    """True if the node is the head, or more of it is in use than this deployment's replicas use."""
    if (node := state.nodes.get(node_id)) is None:
        return False
    here = [replica for replica in deployment.replicas if node_id in replica.node_ids]
    return node.is_head or any(
        total - node.available.get(name, 0)
        > sum(replica.resources.get(name, 0) for replica in here) + _ROUNDING
        for name, total in node.total.items()
    )
