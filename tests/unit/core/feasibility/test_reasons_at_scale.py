"""Tests what the reasons and the planner say of a large cluster, and how their work grows."""

import gc
import sys
from collections import Counter

import pytest

from roost.core.autoscale.propose import propose
from roost.core.decide import review, review_is_due
from roost.core.explain import holders
from roost.core.model.errors import Refused
from roost.core.model.shapes import Strategy
from roost.core.plan.forecast import Forecast
from roost.core.plan.inputs import planning_inputs
from roost.core.views.answers import StateReader
from roost.internal.calls_pb2 import Call
from tests.unit.core.large_clusters import LargeCluster

ACTIONS = {
    "why": lambda state: StateReader(state, 0).why(""),
    "review": lambda state: review(state, 60_000),
    "round": lambda state: propose(state, 0),
}


def calls_of(action, *arguments):
    """Count the action's calls by function name. Unlike a time, this is the same on every run."""
    calls = Counter()

    def count(frame, event, _):
        calls[frame.f_code.co_name] += event == "call"

    sys.setprofile(count)
    try:
        action(*arguments)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("by_hand", [False, True])
def test_one_more_node_costs_the_same_however_many_classes_wait(by_hand):
    def work(nodes, classes):
        state = LargeCluster(nodes, by_hand=by_hand).wait_tasks(classes).block_a_task().state
        # The first review logs each reason and recalls leases, and the second starts a hold.
        for _ in range(2):
            ACTIONS["review"](state)
        return {name: calls_of(action, state).total() for name, action in ACTIONS.items()}

    few = work(40, 5), work(80, 5)
    many = work(40, 100), work(80, 100)
    for name in ACTIONS:
        per_node = [(large[name] - small[name]) / 40 for small, large in (few, many)]
        assert per_node[1] < per_node[0] + 20, name


@pytest.mark.parametrize("capped", [False, True])
@pytest.mark.parametrize("name", ACTIONS)
def test_nothing_is_left_for_the_garbage_collector(name, capped):
    """The services seldom run a full collection, so a cycle here would pile up."""
    state = LargeCluster(4, capped=capped).wait_tasks(10).wait_groups(4).block_a_task().state
    gc.collect()
    gc.disable()
    try:
        for _ in range(2):
            ACTIONS[name](state)
        assert gc.collect(0) == 0
    finally:
        gc.enable()


def test_why_reads_no_lease_and_no_actor_that_runs():
    cluster = LargeCluster(40).wait_tasks(3)
    calls = calls_of(ACTIONS["why"], cluster.state)
    assert calls["lease_title"] == calls["unqueued_reasons"] == 0


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"GPU": 1}, "in use by 10 x actor Worker0, 10 x actor Worker1, 10 x actor Worker2 and"),
        ({"CPU": 1}, "160 x actor Worker2, 160 x actor Worker3 and 31 more."),
    ],
)
def test_the_holder_counts_name_the_same_holders_as_the_leases(resources, words, monkeypatch):
    cluster = LargeCluster(40)
    id = cluster.backlog(resources, 1)
    [counted] = StateReader(cluster.state, 0).why(id)
    assert words in counted.detail
    monkeypatch.setattr(holders, "MAX_HOLDERS_NAMED", 10**6)
    assert StateReader(cluster.state, 0).why(id) == [counted]


def test_work_that_is_pinned_hears_only_of_its_own_node():
    cluster = LargeCluster(40)
    id = cluster.backlog({"CPU": 1}, 1, {"ray.io/node-id": cluster.nodes[7].id})
    [pinned] = StateReader(cluster.state, 0).why(id)
    assert "in use by 4 x actor Worker0, 4 x actor Worker1," in pinned.detail


def test_many_recalls_are_spread_over_reviews_with_the_oldest_leases_first(monkeypatch):
    monkeypatch.setattr("roost.core.schedule.review.MAX_RECALLS", 25)
    state, batches = LargeCluster(4).wait_tasks(2).state, []
    while not batches or review_is_due(state, 0):
        events = review(state, 0).events
        batches.append([e.lease_recalled.id for e in events if e.HasField("lease_recalled")])
    ids = [lease.id for lease in state.leases.values() if lease.kind == "task"]
    assert batches == [ids[:25], ids[25:]]


def test_equal_actors_are_put_into_words_once():
    cluster = LargeCluster(4)
    ids = [cluster.actor({"CPU": 1}, "Waiter") for _ in range(200)]
    assert calls_of(ACTIONS["why"], cluster.state)["logged"] == 1
    assert [each.id for each in StateReader(cluster.state, 0).why("Waiter")] == ids


def test_a_question_about_work_that_runs_plans_nothing():
    state = LargeCluster(4).wait_tasks(1).state
    id, reader = next(iter(state.actors.live)), StateReader(state, 0)
    calls = calls_of(reader.why, id) + calls_of(reader.answer, Call(why=id))
    assert (calls + calls_of(reader.answer, Call(why="-")))["wait_reasons"] == 0


def test_work_that_runs_is_known_by_its_id_its_name_and_the_start_of_its_id():
    state = LargeCluster(4).wait_tasks(1).state
    id = next(iter(state.actors.live))
    assert [StateReader(state, 0).why(query) for query in (id, "Worker0", id[:12])] == [[], [], []]
    with pytest.raises(Refused, match="no task, actor, job or group is known as 'Worker9'"):
        StateReader(state, 0).why("Worker9")


@pytest.mark.parametrize("strategy", Strategy)
def test_equal_groups_share_their_searches(strategy):
    cluster = LargeCluster(4, launchable_nodes=400)
    for _ in range(160):
        cluster.group([{"CPU": 4}] * 2, strategy)
    forecast = Forecast(cluster.state, 0, planning_inputs(cluster.state, {}))
    assert calls_of(lambda: forecast.now)["search"] == 1
    plan = forecast.now.plan
    assert plan.unassigned == [0]
    assert (
        sum(planned.nodes for planned in plan.planned_nodes if planned.assignments) == 160 * 8 // 32
    )
