"""A node that was bought for a group is held for it until the group's other nodes arrive.

Otherwise smaller work would take each node as it came, and more would have to be bought.
"""

from collections.abc import Iterable
from typing import NamedTuple

from roost.core.fit.resources import Allocation, FreeResources, fit
from roost.core.model.states import InstanceState, NodeState
from roost.core.state.cluster import State
from roost.core.state.demands import Group


class EarmarkedNode(NamedTuple):
    group: Group
    position: int


def current_holds(state: State, complete_too: bool = False) -> dict[str, list[EarmarkedNode]]:
    """By node id. `complete_too` keeps those of groups whose last node has just come."""
    holds: dict[str, list[EarmarkedNode]] = {}
    for group_id, instance_ids in state.gathering.items():
        group = state.groups.live[group_id]
        states = {state.instances.live[id].state for id in instance_ids}
        more_to_launch = group_id in state.deferred and state.autoscaler_up
        if complete_too or more_to_launch or InstanceState.LAUNCHING in states:
            for position, node_id in _arrived(state, group).items():
                holds.setdefault(node_id, []).append(EarmarkedNode(group, position))
    return holds


def _arrived(state: State, group: Group) -> dict[int, str]:
    """For each unplaced bundle whose node has come, that node's id."""
    nodes: dict[int, str] = {}
    for id in sorted(state.gathering.get(group.id, ())):
        instance = state.instances.live[id]
        node = state.nodes.live.get(instance.node_id)
        if node and node.state is NodeState.ALIVE:
            earmarks = (each for each in instance.earmarks if each.demand_id == group.id)
            # Earmarks on starting nodes are planned again each round, so a bundle may have two.
            nodes = {p: node.id for earmark in earmarks for p in earmark.bundles} | nodes
    return {position: nodes[position] for position in group.unplaced if position in nodes}


def set_aside(room: FreeResources, holds: Iterable[EarmarkedNode]) -> list[EarmarkedNode]:
    """Take holds out of a room. Returns those that fit: more urgent work may have come first."""
    kept = []
    for hold in holds:
        allocation = fit(room, hold.group.bundles[hold.position])
        if isinstance(allocation, Allocation):
            room.take(allocation)
            kept.append(hold)
    return kept
