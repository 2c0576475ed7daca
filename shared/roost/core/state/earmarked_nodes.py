"""Finds the nodes that are earmarked for a group, and subtracts its bundles from their resources.

A node that was launched for a group is kept for it until the group's other nodes arrive. Otherwise
smaller work would take each node as it came, and more would have to be launched.
"""

from collections.abc import Iterable
from typing import NamedTuple

from roost.core.fit.resources import Allocation, FreeResources, fit
from roost.core.model.states import InstanceState, NodeState
from roost.core.state.cluster import State
from roost.core.state.demands import Group


class EarmarkedNode(NamedTuple):
    """One earmark on a node that has joined: the group, and the position of its bundle."""

    group: Group
    position: int


def current_earmarks(
    state: State, include_complete: bool = False
) -> dict[str, list[EarmarkedNode]]:
    """Return, by node id, the earmarks of the groups that still expect more nodes.

    `include_complete` adds those of the groups whose last node has just come.
    """
    earmarked: dict[str, list[EarmarkedNode]] = {}
    for group_id, instance_ids in state.earmarked_instances.items():
        group = state.groups.live[group_id]
        states = {state.instances.live[id].state for id in instance_ids}
        more_to_launch = group_id in state.deferred and state.autoscaler_up
        if include_complete or more_to_launch or InstanceState.LAUNCHING in states:
            for position, node_id in _arrived(state, group).items():
                earmarked.setdefault(node_id, []).append(EarmarkedNode(group, position))
    return earmarked


def _arrived(state: State, group: Group) -> dict[int, str]:
    """Return the node id for each unplaced bundle whose node has joined, by position."""
    nodes: dict[int, str] = {}
    for id in sorted(state.earmarked_instances.get(group.id, ())):
        instance = state.instances.live[id]
        node = state.nodes.live.get(instance.node_id)
        if node and node.state is NodeState.ALIVE:
            earmarks = (each for each in instance.earmarks if each.demand_id == group.id)
            # Earmarks on starting nodes are planned again each round, so a bundle may have two.
            for earmark in earmarks:
                for position in earmark.bundles:
                    nodes.setdefault(position, node.id)
    return {position: nodes[position] for position in group.unplaced if position in nodes}


def subtract_earmarks(
    free: FreeResources, earmarked: Iterable[EarmarkedNode]
) -> list[EarmarkedNode]:
    """Take earmarked bundles out of a node's free resources, and return those that fit.

    One may not fit, because more urgent work may have come first.
    """
    kept = []
    for each in earmarked:
        allocation = fit(free, each.group.bundles[each.position])
        if isinstance(allocation, Allocation):
            free.take(allocation)
            kept.append(each)
    return kept
