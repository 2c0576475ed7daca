"""Lists the groups and leases that hold resources on a node, for the status."""

from collections.abc import Sequence
from functools import lru_cache

from roost.core.explain.cause_words import cause_words
from roost.core.fit.resources import Share
from roost.core.model.phrases import listed
from roost.core.model.quantities import to_number
from roost.core.state.cluster import State
from roost.core.state.nodes import Lease, Node
from roost.core.views.measured_use import add_group_use, add_holder_use, add_node_use, latest_use
from roost.internal.reports_pb2 import NodeUse
from roost.v1 import status_pb2 as v1

# The amounts and the device shares of one lease or bundle.
_Held = tuple[tuple[tuple[str, int], ...], tuple[Share, ...]]


def add_holders(state: State, node: Node, shown: v1.Node, now_ms: int) -> None:
    """Add a node's holders to its view, groups first, and what it and they use.

    Filling the view in place halves the cost.
    """
    if use := latest_use(state, node.id, now_ms):
        add_node_use(use, shown)
    by_group: dict[str, dict[str, list[Lease]]] = {}
    outside: dict[str, list[Lease]] = {}
    for id in sorted(node.leases):
        lease = state.leases[id]
        by_demand = by_group.setdefault(lease.bundle.group_id, {}) if lease.bundle else outside
        by_demand.setdefault(lease.demand_id, []).append(lease)
    reserved: dict[str, list[_Held]] = {}
    for bundle in sorted(node.bundles):
        taken = state.reservation(bundle).allocation
        reserved.setdefault(bundle.group_id, []).append((taken.amounts, taken.shares))
    for group in sorted((state.groups.live[id] for id in reserved), key=lambda each: each.age):
        holder = shown.holders.add(
            id=group.id, kind=group.kind, name=group.name, job_id=group.job_id
        )
        _add_up(holder, reserved[group.id])
        if group.preemptible:
            _add_preemption(state, [group.id], holder)
        for leases in by_group.get(group.id, {}).values():
            _fill(state, holder.members.add(), leases, use)
        if use:
            placed_ms = now_ms if group.placed_ms is None else group.placed_ms
            add_group_use(use, max(now_ms - placed_ms, 0) / 1000, holder)
    for leases in outside.values():
        _fill(state, shown.holders.add(), leases, use)


def _fill(state: State, holder: v1.Holder, leases: list[Lease], use: NodeUse | None) -> None:
    """Fill in the holder for the leases that one demand has on a node or in a group."""
    first = leases[0]
    id = first.demand_id
    parts = [
        (x.amounts_in_use if x.lent else x.allocation.amounts, x.allocation.shares) for x in leases
    ]
    holder.MergeFromString(_totals(first.kind, tuple(parts)))
    holder.id = id
    # A revoked lease outlives its demand.
    if demand := state.lease_demand(id) or state.actors.past.get(id) or state.jobs.past.get(id):
        holder.name, holder.job_id = demand.name, demand.job_id
        if demand.preemptible:
            _add_preemption(state, [lease.id for lease in leases], holder)
    if heartbeat := state.leader_local.nodes.get(first.node_id):
        functions = set()
        for lease in leases:
            if (entry := heartbeat.hosted.get(lease.id)) and entry.pid:
                holder.pids.append(entry.pid)
            if entry and entry.task_name:
                functions.add(entry.task_name)
        # A backlog has one name, but may run several functions, and each has a part in its use.
        if functions and holder.name:
            holder.name = listed(sorted(functions))
    if use:
        add_holder_use(use, leases, holder)


def _add_preemption(state: State, ids: Sequence[int | str], holder: v1.Holder) -> None:
    """Mark a holder as preemptible, and say why it must give way if any of these is warned."""
    holder.preemptible = True
    if preemption := next(filter(None, map(state.preemptions.get, ids)), None):
        holder.preemption = cause_words(preemption.cause.behind)


@lru_cache(maxsize=1024)
def _totals(kind: str, parts: tuple[_Held, ...]) -> bytes:
    """Return a serialised holder with the sums of these parts.

    Most holders hold the same as many others, and merging cached bytes is quick.
    """
    holder = v1.Holder(kind=kind)
    _add_up(holder, parts)
    return holder.SerializeToString()


def _add_up(holder: v1.Holder, parts: Sequence[_Held]) -> None:
    """Fill `holder` with the count of the parts, and their sums by resource and by device."""
    amounts: dict[str, int] = {}
    devices: dict[tuple[str, int], int] = {}
    for held, shares in parts:
        for name, units in held:
            amounts[name] = amounts.get(name, 0) + units
        for name, index, units in shares:
            devices[name, index] = devices.get((name, index), 0) + units
    holder.count, resources = len(parts), holder.resources
    for name, units in amounts.items():
        resources[name] = to_number(units)
    for (name, index), units in sorted(devices.items()):
        holder.devices.add(resource=name, index=index, amount=to_number(units))
