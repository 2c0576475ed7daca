"""What must hold after every batch, recomputed from the records without the fold's indexes."""

from collections import Counter

from roost.core.fit.resources import Allocation
from roost.core.model.quantities import CPU
from roost.core.model.shapes import Strategy
from roost.core.model.states import GroupState, InstanceState, LeaseState
from roost.core.state.demands import Actor, LeaseDemand
from roost.core.state.order import rank
from roost.core.views.status import everything


def check(state, batch):
    _no_launch_passed_a_cap(state, batch)
    _nothing_is_allocated_twice_or_leaked(state)
    _everything_has_a_live_owner(state)
    _queues_hold_just_what_waits(state)
    _caps_are_kept(state)
    _no_queue_passed_its_limit(state)
    _groups_keep_their_strategies(state)
    _no_node_passed_a_limit(state)
    for instance in state.instances.live.values():
        running = instance.state is InstanceState.RUNNING
        assert running == (instance.node_id in state.nodes.live), instance


def _no_launch_passed_a_cap(state, batch):
    """Check that this batch launched nothing past a cap.

    A cluster may stay over a cap that was lowered, until its work ends.
    """
    launched = set()
    for event in batch.events:
        if event.HasField("spec_applied"):
            launched.clear()
        elif event.HasField("instance_launched"):
            launched.add(event.instance_launched.node_type)
    for name in launched:
        names = [instance.node_type.name for instance in state.instances.live.values()]
        assert names.count(name) <= state.spec.bounds[name].maximum, f"{name} passed its cap"
        assert len(names) <= state.spec.max_workers, "the cluster passed its cap"


def _nothing_is_allocated_twice_or_leaked(state):
    taken = {id: [] for id in state.nodes.live}
    for group in state.groups.live.values():
        for position, placed in group.placed.items():
            inside = [x for x in state.leases.values() if x.bundle == (group.id, position)]
            assert all(lease.node_id == placed.node_id for lease in inside)
            assert placed.ending or group.state is not GroupState.REMOVED
            assert inside or not placed.ending, "a bundle that was given up is kept"
            pinned = {(name, device): units for name, device, units in placed.allocation.shares}
            held = [(lease.allocation, lease.lent) for lease in inside]
            _balances(dict(placed.allocation.amounts), pinned, held, placed.resources)
            taken[placed.node_id].append((placed.allocation, False))
    for lease in state.leases.values():
        if not lease.bundle:
            taken[lease.node_id].append((lease.allocation, lease.lent))
    for id, node in state.nodes.live.items():
        _balances(dict(node.info.resources), _devices(node.empty), taken[id], node.resources)
        assert (node.idle_since_ms is None) == bool(taken[id] or node.pinned)


def _balances(total, devices, held, resources):
    """Check that `resources` is what is left of `total` and `devices` after all that is `held`."""
    free, free_devices = dict(total), dict(devices)
    for allocation, lent in held:
        for name, units in allocation.amounts:
            free[name] -= 0 if lent and name == CPU else units
        for name, device, units in allocation.shares:
            free_devices[name, device] -= units
    assert free == resources.amounts
    assert free_devices == _devices(resources)
    # Only CPU may go negative, as a task that resumes takes its CPU back at once.
    assert all(units >= 0 for name, units in free.items() if name != CPU)
    assert all(units >= 0 for units in free_devices.values())
    for name, row in resources.devices.items():
        assert sum(row.values()) == resources.amounts[name]


def _devices(resources):
    return {(name, d): units for name, row in resources.devices.items() for d, units in row.items()}


def _caps_are_kept(state):
    for job in (job for job in state.jobs.live.values() if job.allowance):
        held = [(x.allocation, x.lent) for x in state.leases.values() if job.id in x.accounts]
        for group in (group for group in state.groups.live.values() if job.id in group.accounts):
            held += [(placed.allocation, False) for placed in group.placed.values()]
        cap = dict(job.spec.max_resources)
        capped = [
            (Allocation(tuple(x for x in a.amounts if x[0] in cap)), lent) for a, lent in held
        ]
        _balances(cap, {}, capped, job.allowance)


def _no_queue_passed_its_limit(state):
    """Check each queue's sums, and that this batch gave none more than its limit.

    A queue may stay over a limit that was lowered, or by the CPU of a task that resumed.
    """
    holdings = [(x, x.amounts_in_use, x.sequence) for x in state.leases.values() if not x.bundle]
    for group in state.groups.live.values():
        holdings += [(group, r.allocation.amounts, r.sequence) for r in group.placed.values()]
    held, granted = {}, set()
    for holder, amounts, sequence in holdings:
        queue = holder.share_key.queue
        for name, units in amounts:
            held.setdefault(queue, Counter())[name] += units
            granted.update([(queue, name)] if sequence == state.sequence else [])
    assert held == state.usage.by_queue
    for queue, name in granted:
        limit = state.spec.queue(queue).limit
        assert name not in limit or held[queue][name] <= limit[name], f"{queue} passed its limit"


def _everything_has_a_live_owner(state):
    for demand in everything(state):
        if getattr(demand, "state", None) is not GroupState.REMOVED:
            assert not demand.job_id or demand.job_id in state.jobs.live, demand
        if isinstance(demand, LeaseDemand):
            mine = {
                lease.id
                for lease in state.leases.values()
                if lease.demand_id == demand.id and lease.state is not LeaseState.REVOKED
            }
            assert mine == demand.leases
            assert not isinstance(demand, Actor) or len(mine) <= 1
    for lease in state.leases.values():
        assert lease.state is LeaseState.REVOKED or state.lease_demand(lease.demand_id), lease


def _queues_hold_just_what_waits(state):
    expected = {}
    for demand in sorted(everything(state), key=rank):
        if demand.unmet:
            expected.setdefault(demand.ask, []).append(demand.id)
    assert {ask: [d.id for d in queue] for ask, queue in state.queues.items()} == expected
    by_job = (each for asks in state.waiting.by_job.values() for each in asks.values())
    assert sum(map(len, by_job)) == sum(map(len, expected.values()))


def _no_node_passed_a_limit(state):
    counts = Counter(
        (x.node_id, key) for x in state.leases.values() for key, _ in x.allocation.counts
    )
    nodes = state.nodes.live.values()
    assert counts == {
        (n.id, key): count for n in nodes for key, count in n.resources.counts.items()
    }
    for lease in state.leases.values():
        if (demand := state.lease_demand(lease.demand_id)) and (
            shape := demand.ask.to_run
        ).per_node:
            count = counts[lease.node_id, shape.limit_key]
            assert 0 < count <= shape.per_node, f"{lease.node_id} has too many of {shape.limit_key}"


def _groups_keep_their_strategies(state):
    for group in state.groups.live.values():
        nodes = [placed.node_id for placed in group.placed.values()]
        assert group.state is not GroupState.CREATED or len(nodes) == len(group.bundles)
        assert group.state is not GroupState.PENDING or not nodes
        assert group.strategy is not Strategy.STRICT_PACK or len(set(nodes)) <= 1
        assert group.strategy is not Strategy.STRICT_SPREAD or len(set(nodes)) == len(nodes)
        for position, placed in group.placed.items():
            labels = state.nodes.live[placed.node_id].info.labels
            assert all(wanted.matches(labels) for wanted in group.bundles[position].selector)
