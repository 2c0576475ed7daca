"""A node that was bought for a group is held for it until the group's other nodes arrive.

Otherwise smaller work would take each node as it came, and more would have to be bought.
"""

from collections.abc import Iterable
from typing import NamedTuple

from roost.core.demands import Group
from roost.core.fit import Allocation, Room, fit
from roost.core.nodes import InstanceState, NodeState
from roost.core.state import State


class Hold(NamedTuple):
    group: Group
    position: int


def current_holds(state: State) -> dict[str, list[Hold]]:
    """By node id."""
    holds: dict[str, list[Hold]] = {}
    for group_id, instance_ids in state.gathering.items():
        group = state.groups.live[group_id]
        instances = [state.instances.live[id] for id in sorted(instance_ids)]
        if not any(instance.state is InstanceState.LAUNCHING for instance in instances):
            continue
        # Earmarks on starting nodes are planned again each round, so a bundle may have two.
        unheld = set(group.unplaced)
        for instance in instances:
            node = state.nodes.live.get(instance.node_id)
            if node and node.state is NodeState.ALIVE:
                earmarks = [each for each in instance.earmarks if each.demand_id == group_id]
                for position in sorted(unheld & {p for each in earmarks for p in each.bundles}):
                    unheld.remove(position)
                    holds.setdefault(node.id, []).append(Hold(group, position))
    return holds


def set_aside(room: Room, holds: Iterable[Hold]) -> list[Hold]:
    """Take holds out of a room. Returns those that fit: more urgent work may have come first."""
    kept = []
    for hold in holds:
        allocation = fit(room, hold.group.bundles[hold.position])
        if isinstance(allocation, Allocation):
            room.take(allocation)
            kept.append(hold)
    return kept
