"""Which replicas are best stopped, when a deployment shrinks or a new replica needs room."""

from collections import Counter
from collections.abc import Callable

from roost.core.model.reasons import Outlook, ReasonCode
from roost.serve._control.state import Deployment, Phase, Replica, State

_ROUNDING = 1e-6
# Stopping a replica that serves would not end these waits.
_NOT_ABOUT_ROOM = (
    ReasonCode.CRASH_LOOP,
    ReasonCode.GCS_DOWN,
    ReasonCode.STORE_AWAY,
    ReasonCode.STORE_FULL,
)


def lacks_room(replica: Replica) -> bool:
    if (reason := replica.reason) is None or reason.reason in _NOT_ABOUT_ROOM:
        return False
    return reason.outlook in (Outlook.QUEUED, Outlook.STUCK)


def would_help(state: State, old: Replica, new: Replica, again: bool) -> bool:
    """A guess, so as not to stop a serving replica for nothing. The cluster decides the fit."""
    nodes = state.nodes.values()
    if state.is_leaving(old) or not old.resources.keys() & new.resources.keys():
        return False
    if again and all(old.resources.get(name, 0) >= n for name, n in new.resources.items()):
        # One was enough, so other work has taken its room.
        return False
    return all(
        name in old.resources or any(node.available.get(name, 0) >= amount for node in nodes)
        for name, amount in new.resources.items()
    )


def stopping_order(state: State, deployment: Deployment) -> Callable[[Replica], tuple[object, ...]]:
    """First those that are not up, and then those whose nodes would be empty soonest."""
    counts = Counter(key for each in deployment.living() for key in each.node_ids)
    shared = {
        key
        for app in state.apps.values()
        for other in app.deployments.values()
        if other is not deployment
        for replica in other.living()
        for key in replica.node_ids
    }
    pinned = {key for key in counts if key in shared or _has_other_use(state, deployment, key)}

    def order(replica: Replica) -> tuple[object, ...]:
        return (
            replica.phase is Phase.RUNNING,
            not state.is_leaving(replica),
            not pinned.isdisjoint(replica.node_ids),
            sum(counts[key] for key in replica.node_ids),
            replica.node_ids,
            -replica.running_since_s,
        )

    return order


def _has_other_use(state: State, deployment: Deployment, node_id: str) -> bool:
    if (node := state.nodes.get(node_id)) is None:
        return False
    here = [replica for replica in deployment.replicas if node_id in replica.node_ids]
    return node.is_head or any(
        total - node.available.get(name, 0)
        > sum(replica.resources.get(name, 0) for replica in here) + _ROUNDING
        for name, total in node.total.items()
    )
