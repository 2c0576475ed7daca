"""Apply the events about the cluster's spec, its nodes and its instances.

Each handler is named after its kind of event. A node's death comes after the events that end all
that was on it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from roost.core.fold.table import applies
from roost.core.model.causes import copy_of
from roost.core.model.errors import InvariantError
from roost.core.model.quantities import MEMORY
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.model.states import InstanceState, NodeState
from roost.core.state.cluster import State
from roost.core.state.demands import LeaseDemand
from roost.core.state.job_limits import in_queue, queue_allowances
from roost.core.state.nodes import BackOff, Drain, Instance, Node
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types


def use_changed(state: State, node: Node) -> None:
    """Note that a lease or a bundle has come to a node, or has left it."""
    node.changed_ms = state.time_ms
    _set_idle_clock(state, node)


def _set_idle_clock(state: State, node: Node) -> None:
    """Start or stop a node's idle clock, after a change in what is on it.

    Only granted work, or something that cannot be handed over, stops the clock.
    """
    state.node_index.note_change(node)
    if node.in_use:
        node.idle_since_ms = None
    elif node.idle_since_ms is None:
        node.idle_since_ms = state.time_ms


@applies
def spec_applied(state: State, event: types.ClusterSpec) -> None:
    """Take a new spec. What was learned of a node type is kept only if its machine is unchanged."""
    old, new = state.spec, ClusterSpec.from_proto(event)
    unchanged = {
        name: each
        for name, each in old.types.items()
        if name in new.types and new.types[name].same_machine(each)
    }
    detected = {name: each.detected_memory for name, each in unchanged.items()}
    state.spec, state.launch_sequence = new.with_detected_memory(detected), state.sequence
    # A change to a node type may have mended its launches, so its back-off is dropped.
    state.back_offs = {name: each for name, each in state.back_offs.items() if name in unchanged}
    # An instance of a type that has changed is still the old machine, at the old price.
    for instance in state.instances.live.values():
        node_type = new.types.get(instance.node_type.name)
        if node_type and node_type.same_machine(instance.node_type):
            instance.node_type = replace(instance.node_type, price_micros=node_type.price_micros)
    state.verdicts.clear()
    if _limits(old) != _limits(new):
        _apply_limits(state)


def _limits(spec: ClusterSpec) -> dict[str, Mapping[str, int]]:
    return {queue.name: queue.limit for queue in spec.queues if queue.limit}


def _apply_limits(state: State) -> None:
    """Count all work against the queues' limits as they now are, and have it all tried again."""
    state.queue_allowances = queue_allowances(state)
    if state.busy_hold:
        state.drop_hold(state.busy_hold.demand_id)
    for lease in state.leases.values():
        if not lease.bundle:
            lease.accounts = in_queue(state, lease.accounts, lease.share_key.queue)
    for group in state.groups.live.values():
        group.accounts = in_queue(state, group.accounts, group.queue)
        state.requeue(group)
    demands: list[LeaseDemand] = [*state.jobs.live.values(), *state.actors.live.values()]
    for demand in (*demands, *state.backlogs.values()):
        if not demand.ask.bundle:
            accounts = in_queue(state, demand.ask.accounts, demand.queue)
            demand.lease_ask = demand.ask._replace(accounts=accounts)
            if demand.fallback:
                demand.fallback = demand.fallback._replace(accounts=accounts)
            state.requeue(demand)
    state.dirty.asks.update(state.queues)


@applies
def autoscaler_changed(state: State, event: events.AutoscalerChanged) -> None:
    state.autoscaler_up = event.up


@applies
def node_joined(state: State, info: types.NodeInfo) -> None:
    """Add a node. If it has an instance, that is now running, and may end a back-off."""
    node = state.nodes.live[info.id] = Node.of(info, state.next_ordinal(), state.time_ms)
    use_changed(state, node)
    state.usage.add_capacity(node.empty.amounts.items())
    state.dirty.nodes.add(info.id)
    if not info.instance_id:
        # A node that was joined by hand may hold what no node type can.
        state.verdicts.clear()
        return
    instance = state.instances.live[info.instance_id]
    instance.state, instance.node_id, instance.cause = InstanceState.RUNNING, info.id, None
    state.dirty.arrivals.add(info.id)
    back_off = state.back_offs.get(instance.node_type.name)
    if back_off and instance.launched_ms > back_off.failed_ms:
        del state.back_offs[instance.node_type.name]
    if instance.node_type.detects_memory:
        _learn_memory(state, instance.node_type, info.resources.get(MEMORY, 0))


@applies
def node_refused(state: State, event: events.Ended) -> None:
    """Change nothing. The event is logged only for the notice that it sends."""


@applies
def node_use_changed(state: State, event: events.NodeUseChanged) -> None:
    node = state.nodes.live[event.id]
    node.pinned = event.pinned
    _set_idle_clock(state, node)


@applies
def drain_started(state: State, event: events.DrainStarted) -> None:
    node = state.nodes.live[event.id]
    node.state, node.cause = NodeState.DRAINING, copy_of(event.cause)
    deadline_ms = event.deadline_ms if event.HasField("deadline_ms") else None
    node.drain = Drain(state.sequence, event.idle, event.requested, deadline_ms)
    _note_departure(state, node)


@applies
def drain_called_off(state: State, event: events.Ended) -> None:
    node = state.nodes.live[event.id]
    node.state, node.cause, node.drain = NodeState.ALIVE, None, None
    state.node_index.note_change(node)
    state.dirty.nodes.add(node.id)


@applies
def move_planned(state: State, event: events.Move) -> None:
    state.moves[event.id] = move = events.Move()
    move.CopyFrom(event)


@applies
def move_ended(state: State, event: events.Ended) -> None:
    """Forget a move. If it was called off, its nodes wait longer before they are tried again."""
    move = state.moves.pop(event.id)
    if event.HasField("cause"):
        for node in filter(None, map(state.nodes.live.get, move.node_ids)):
            node.changed_ms = state.time_ms
            node.moves_called_off += 1


@applies
def node_died(state: State, event: events.Ended) -> None:
    """Retire a node. All that it held must have been ended by earlier events."""
    node = state.nodes.live[event.id]
    if node.leases or node.bundles or node.drivers or node.backlogs:
        raise InvariantError(f"{node.title} died before all that it held was ended")
    node.state, node.cause, node.drain = NodeState.DEAD, copy_of(event.cause), None
    # Named and detached actors live on without a home.
    node.actors.clear()
    _note_departure(state, node)
    state.nodes.retire(node.id)
    state.usage.add_capacity(node.empty.amounts.items(), -1)
    state.dirty.nodes.discard(node.id)
    state.dirty.arrivals.discard(node.id)
    state.leader_local.nodes.pop(node.id, None)
    state.leader_local.unreachable.pop(node.id, None)
    if not node.info.instance_id or state.smaller_replacement(node):
        # Such a node may have been the only one that some work fits.
        state.verdicts.clear()


@applies
def instance_launched(state: State, event: events.InstanceLaunched) -> None:
    node_type = state.spec.types[event.node_type]
    instance = Instance(event.id, node_type, event.replica_id, event.launched_ms or state.time_ms)
    state.instances.live[event.id] = instance
    _earmark(state, instance, event.earmarks)
    state.replicas.setdefault(event.replica_id, []).append(event.id)
    state.launches += 1
    state.launch_sequence = state.sequence


@applies
def instance_earmarked(state: State, event: events.InstanceEarmarked) -> None:
    _earmark(state, state.instances.live[event.id], event.earmarks)


@applies
def launches_deferred(state: State, event: events.LaunchesDeferred) -> None:
    state.deferred = frozenset(event.group_ids)


@applies
def instance_stopping(state: State, event: events.Ended) -> None:
    instance = state.instances.live[event.id]
    instance.state, instance.cause = InstanceState.STOPPING, copy_of(event.cause)
    # Once any launch for a group stops, the group's other nodes are no longer kept for it.
    for earmark in instance.earmarks:
        if instance.id in state.earmarked_instances.get(earmark.demand_id, ()):
            del state.earmarked_instances[earmark.demand_id]
    instance.earmarks = []


@applies
def instance_delayed(state: State, event: events.Ended) -> None:
    state.instances.live[event.id].cause = copy_of(event.cause)


@applies
def instance_stop_failed(state: State, event: events.Ended) -> None:
    state.instances.live[event.id].stop_failure = copy_of(event.cause)


@applies
def instance_ended(state: State, event: events.Subject) -> None:
    instance = state.instances.live[event.id]
    instance.state, instance.stop_failure = InstanceState.ENDED, None
    instance.ended_ms = state.time_ms
    state.instances.retire(instance.id)
    state.replicas[instance.replica_id].remove(instance.id)
    if not state.replicas[instance.replica_id]:
        del state.replicas[instance.replica_id]


@applies
def type_backed_off(state: State, event: events.TypeBackedOff) -> None:
    earlier = state.back_offs.get(event.node_type)
    failures = earlier.failures + 1 if earlier else 1
    state.back_offs[event.node_type] = BackOff(
        failures, copy_of(event.cause), state.time_ms, event.retry_at_ms, event.avoid_until_ms
    )


def _learn_memory(state: State, launched_as: NodeType, memory: int) -> None:
    """Expect of a type's starting and later nodes the memory that one has just detected.

    Work that needs more then causes no further launch of it.
    """
    node_type = state.spec.types.get(launched_as.name)
    if not node_type or not node_type.same_machine(launched_as):
        return
    if memory != node_type.detected_memory:
        state.spec = state.spec.with_detected_memory({node_type.name: memory})
        state.launch_sequence = state.sequence
        state.verdicts.clear()
        for each in state.instances.live.values():
            if each.node_type.name == node_type.name and each.node_type.same_machine(node_type):
                each.node_type = replace(each.node_type, detected_memory=memory)


def _note_departure(state: State, node: Node) -> None:
    """Note that a node drains or has died, which also ends a hold and nominations on it."""
    for id, nominations in list(state.nominations.items()):
        kept = [each for each in nominations if not each.is_on(node.id)]
        if len(kept) < len(nominations) and (demand := state.demand(id)):
            state.set_nominations(demand, kept)
    state.node_index.note_change(node)
    state.dirty.departures = True
    if state.busy_hold and node.id in state.busy_hold.allocations:
        state.drop_hold(state.busy_hold.demand_id)


def _earmark(state: State, instance: Instance, earmarks: Iterable[types.Earmark]) -> None:
    """Replace an instance's earmarks, and keep each waiting group's set of instances in step."""
    for earmark in instance.earmarks:
        state.earmarked_instances.get(earmark.demand_id, set()).discard(instance.id)
    instance.earmarks = list(earmarks)
    for earmark in instance.earmarks:
        if (group := state.groups.live.get(earmark.demand_id)) and group.unmet:
            state.earmarked_instances.setdefault(group.id, set()).add(instance.id)
