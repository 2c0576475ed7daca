"""Tests that the what-if foretells what the scheduler then does, and leaves no trace.

The states are moments of the simulator's runs, so they have its caps, queues, labels, pins, holds,
earmarks and nominations. Each hypothesis is also made true, by events, on a copy.
"""

import contextlib
from collections import Counter
from random import Random

import pytest

from roost.core.fold import apply_batch
from roost.core.fold.turn import Turn
from roost.core.model.quantities import to_amounts
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.schedule.pins import obstacle_to
from roost.core.schedule.scheduler import schedule
from roost.core.schedule.what_if import what_if
from roost.core.snapshot import capture, restore
from roost.core.state.cluster import State
from roost.core.state.demands import Group
from roost.core.state.earmarked_nodes import current_earmarks
from roost.core.state.nodes import Lease, Node
from roost.core.state.placement import device_shares
from roost.internal.events_pb2 import Event
from tests.simulator.run import simulated_log
from tests.virtual.cluster import VirtualCluster

SEEDS = range(24)
MOMENTS_PER_SEED = 12


class _Decided(Exception):
    pass


class _OneDecision(Turn):
    """Stops the scheduler after one event, so that it decides each afresh, as a trial does."""

    def emit(self, event):
        super().emit(event)
        raise _Decided


@pytest.fixture(scope="module")
def snapshots():
    """Return snapshots of moments at which something runs and something waits."""
    found = []
    for seed in SEEDS:
        state, busy, nominated = State(), [], []
        for batch in simulated_log(seed):
            apply_batch(state, batch)
            # A trial does not send moved work to the nodes that its move has chosen.
            if state.leases and state.queues and not state.moves:
                (nominated if state.nominations else busy).append(capture(state))
        for moments in (busy, nominated):
            found += Random(seed).sample(moments, min(len(moments), MOMENTS_PER_SEED))
    return found


def holders_of(state):
    return [*state.leases.values(), *(g for g in state.groups.live.values() if g.placed)]


def really_remove(turn, what):
    state = turn.state
    leases, bundles = [what.id] if isinstance(what, Lease) else [], []
    if isinstance(what, Node):
        turn.emit(Event(drain_started={"id": what.id, "requested": True}))
        leases, bundles = sorted(what.leases), sorted(what.bundles)
    elif isinstance(what, Group):
        leases = sorted(id for each in what.placed.values() for id in each.leases)
        bundles = [(what.id, position) for position in what.placed]
    for id in leases:
        if id in state.leases:
            turn.emit(Event(lease_ended={"id": id}))
    for id, position in bundles:
        if id in state.groups.live and position in state.groups.live[id].placed:
            turn.emit(Event(bundle_freed={"group_id": id, "index": position}))


def waiting(state):
    return [demand for queue in state.queues.values() for demand in queue]


def drop_soft_pins(turn):
    for demand in waiting(turn.state):
        if getattr(demand, "fallback", None) and obstacle_to(turn.state, demand.ask):
            turn.emit(Event(preference_dropped={"id": demand.id}))


def decisions(state):
    """Yield the id of each demand that the scheduler serves, with its nodes and devices."""
    while True:
        turn = _OneDecision(state, state.time_ms)
        state.dirty.arrivals.clear()
        state.dirty.asks.update(state.queues)
        with contextlib.suppress(_Decided):
            schedule(turn)
            return
        (event,) = turn.events
        places = event.group_placed.bundles or [event.lease_granted]
        id = event.group_placed.id or event.lease_granted.demand_id
        yield id, [(each.node_id, list(each.devices)) for each in places]


def test_it_places_as_the_scheduler_then_does_and_leaves_no_trace(snapshots):
    random, seen = Random(0), Counter()
    for snapshot in snapshots:
        state = restore(snapshot)
        # Two trials on one state show that the first leaves nothing in an index.
        for _ in range(2):
            real = Turn(restore(snapshot), state.time_ms)
            records = [*holders_of(state), *state.nodes.live.values()]
            without = random.sample(records, random.randint(1, min(len(records), 3)))
            for each in without:
                really_remove(real, each)
            with what_if(state, without) as trial:
                drop_soft_pins(real)
                for id, places in decisions(real.state):
                    foretold = trial.place(state.demand(id))
                    assert [(x.node_id, device_shares(x.allocation)) for x in foretold] == places
                    seen["placed", state.demand(id).kind] += 1
                for demand in waiting(real.state):
                    assert not trial.fits(state.demand(demand.id))
                    seen["refused", demand.kind] += 1
            assert state == restore(snapshot)
    kinds = ("task", "actor", "group")
    assert all(seen[outcome, kind] for outcome in ("placed", "refused") for kind in kinds)


def test_what_is_put_back_is_as_it_was(snapshots):
    random = Random(0)
    for snapshot in snapshots:
        state, before = restore(snapshot), restore(snapshot)
        if state.busy_hold or state.nominations:
            continue
        holders = holders_of(state)
        without = random.sample(holders, random.randint(1, len(holders)))
        with what_if(state, without) as trial:
            for each in reversed(without):
                trial.put_back(each)
            assert state == before


def test_work_that_goes_first_takes_what_is_freed(snapshots):
    seen = Counter()
    for snapshot in snapshots:
        state, real = restore(snapshot), Turn(restore(snapshot), 0)
        if state.busy_hold or state.nominations or current_earmarks(state):
            continue
        # These do not wait again once their leases have ended.
        without = [lease for lease in state.leases.values() if lease.kind != "task"]
        for each in without:
            really_remove(real, each)
        drop_soft_pins(real)
        served = {id for id, _ in decisions(real.state)}
        for demand in waiting(state):
            if not (getattr(demand.ask, "bundle", None)):
                with what_if(state, without) as trial:
                    fits_alone = trial.fits(demand)
                    trial.serve_ahead_of(demand)
                    assert trial.fits(demand) == (demand.id in served)
                seen[fits_alone, demand.id in served] += 1
    assert seen[True, True]
    assert seen[True, False]


@pytest.fixture
def cluster():
    """Return a cluster whose one large node has an actor and a group, of a job at its cap."""
    types = [
        NodeType(name, to_amounts({"CPU": cpus}), max_workers=1)
        for name, cpus in (("small", 2), ("large", 8))
    ]
    cluster = VirtualCluster(ClusterSpec("c", "head", (NodeType("head"), *types), 2))
    cluster.job("main", cap={"CPU": 8})
    cluster.actor("wide", {"CPU": 6})
    cluster.actor("narrow", {"CPU": 1})
    cluster.group("pair", [{"CPU": 0.5}] * 2)
    cluster.wait(20)
    return cluster


def test_an_error_in_a_nested_trial_leaves_no_trace(cluster):
    state = cluster.state
    before, narrow = restore(capture(state)), state.demand("narrow")
    with pytest.raises(ZeroDivisionError), what_if(state, state.leases.values()) as outer:
        outer.place(narrow)
        with what_if(state, state.nodes.live.values()) as inner:
            assert not inner.fits(narrow)
            raise ZeroDivisionError
    assert state == before
