"""Tests who goes first: the order of service, and where holds and recalls depart from it."""

from roost.core.model.shapes import Strategy
from roost.core.model.spec import NO_FILE
from roost.core.model.states import GroupState
from roost.core.state.order import Shares, makes_way_for, rank
from roost.core.state.usage import ResourceUsage
from tests.unit.core.large_clusters import LargeCluster


def waiting_demands():
    """Return a backlog, an actor, a group and another backlog, from the oldest to the youngest."""
    cluster, cpu = LargeCluster(2), {"CPU": 1}
    ids = [
        cluster.backlog(cpu, 5),
        cluster.actor(cpu, "Waiter"),
        cluster.group([cpu], Strategy.PACK),
        cluster.backlog(cpu, 5),
    ]
    return [cluster.state.demand(id) for id in ids]


def test_priority_goes_before_a_lost_bundle_before_depth_before_age():
    old, actor, group, young = demands = waiting_demands()
    assert sorted(demands, key=rank) == [old, actor, group, young]
    young.depth = 1
    assert sorted(demands, key=rank) == [young, old, actor, group]
    group.state = GroupState.RESCHEDULING
    assert sorted(demands, key=rank) == [group, young, old, actor]
    actor.priority = 1
    assert sorted(demands, key=rank) == [actor, group, young, old]


def test_an_older_backlog_makes_way_for_a_hold_but_an_older_actor_does_not():
    backlog, actor, group, _ = waiting_demands()
    assert makes_way_for(backlog, group)
    assert not makes_way_for(actor, group)
    backlog.priority = 1
    assert not makes_way_for(backlog, group)


def test_age_alone_takes_no_last_lease_for_a_backlog_that_has_one():
    old, _, _, young = waiting_demands()
    may_recall_from = Shares(NO_FILE, ResourceUsage()).may_recall_from
    young.leases = {1}
    assert may_recall_from(old, young)
    old.leases = {2}
    assert not may_recall_from(old, young)
    old.priority = 1
    assert may_recall_from(old, young)
