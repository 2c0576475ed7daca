"""`max_replicas_per_node`, by a selector that keeps each new replica off the nodes that are full.

A replica's node is known only once it runs. So no more start at a time than could all land on the
fullest node that is still open.
"""

from collections import Counter
from typing import NamedTuple

from roost.core.model.reasons import Outlook
from roost.serve._control.state import Deployment, Phase, Replica


class Spread(NamedTuple):
    full_nodes: frozenset[str]
    # How many replicas may start now.
    room: int
    # Those that lack room while they keep off a node which is no longer full.
    misled: list[Replica]


def spread_of(deployment: Deployment) -> Spread:
    """Replicas of an older version are not counted, so an update needs no more nodes."""
    if not deployment.plan or not (most := deployment.plan.settings.max_replicas_per_node):
        return Spread(frozenset(), deployment.wanted, [])
    current = list(filter(deployment.is_current, deployment.living()))
    starting = [replica for replica in current if replica.phase is Phase.STARTING]
    counts = Counter(
        key for each in current if each.phase is Phase.RUNNING for key in each.node_ids
    )
    full = frozenset(key for key, count in counts.items() if count >= most)
    fullest = max((count for count in counts.values() if count < most), default=0)
    misled = [
        replica
        for replica in starting
        if replica.avoids - full and replica.reason and replica.reason.outlook != Outlook.COMING
    ]
    return Spread(full, most - fullest - len(starting), misled)
