"""Tests of which node with GPUs work goes to, and of the usual shapes that decide it."""

import random
from collections import Counter

import pytest

from roost.core.fit import ranking, worth
from roost.core.fit.ranking import SCORED_AT_ONCE
from roost.core.fit.usual_shapes import LONGEST_PERIOD, UsualShapes
from roost.core.fold.turn import Turn
from roost.core.model.labels import NODE_ID_LABEL
from roost.core.model.quantities import MAX_AMOUNT, ONE, to_amounts
from roost.core.model.shapes import Shape
from roost.core.model.spec import NO_FILE, ClusterSpec, NodeType
from roost.core.schedule.scheduler import schedule
from roost.core.snapshot import capture, restore
from roost.internal.events_pb2 import Event
from tests.virtual.bare_cluster import BareCluster
from tests.virtual.cluster import VirtualCluster

MACHINES = [{"CPU": 48, "GPU": 8}] * 12 + [{"CPU": 64, "GPU": 2}] * 12 + [{"CPU": 8, "GPU": 2}] * 6


def shape(cpus, gpus=0, **where):
    return Shape.parse({"CPU": cpus, "GPU": gpus}, where)


def cluster_of(*machines, usual=()):
    cluster = BareCluster((each, {}) if isinstance(each, dict) else each for each in machines)
    # A period that does not end keeps these as they are.
    cluster.state.usual_shapes = UsualShapes(dict(Counter(usual)), due_in=10**6)
    return cluster


def mixed_work(seed):
    """Return shapes that ask for as many GPUs as `MACHINES` have."""
    rng, work = random.Random(seed), []
    kinds = [shape(2, 0.7), shape(2, 0.3), shape(4, 0.5), shape(3, 1), shape(12, 1), shape(10)]
    while sum(each.amount("GPU") for each in work) < 131 * ONE:
        work += rng.choices([*kinds, shape(16, 4)], [5, 5, 4, 6, 4, 4, 1])
    return work


def free_resources(cluster):
    nodes = [node.resources for node in cluster.state.nodes.live.values() if node.empty.devices]
    return sorted((free.amounts["CPU"], sorted(free.devices["GPU"].values())) for free in nodes)


@pytest.mark.parametrize("seed", range(4))
def test_mixed_work_fills_the_gpus_alike_in_any_order_of_nodes(seed):
    results = []
    for machines in (MACHINES, MACHINES[::-1], random.Random(seed).sample(MACHINES, 30)):
        cluster = BareCluster((each, {}) for each in machines)
        for each in mixed_work(seed):
            cluster.place(each)
        results.append(free_resources(cluster))
        assert cluster.allocated("GPU") >= 93
    assert results[0] == results[1] == results[2]


def test_a_burst_goes_where_its_leases_would_go_one_by_one():
    work = mixed_work(0)
    together, apart = cluster_of(*MACHINES, usual=work), cluster_of(*MACHINES, usual=work)
    for each in dict.fromkeys(work):
        assert together.place(each, 15) == [node for _ in range(15) for node in apart.place(each)]


def test_a_restored_state_places_work_as_the_original_does():
    work, first, second = mixed_work(1), *(BareCluster((x, {}) for x in MACHINES) for _ in "12")
    for count, each in enumerate(work):
        if count % 25 == 0:
            second.state = restore(capture(second.state))
        assert first.place(each) == second.place(each)
    assert first.state.usual_shapes == second.state.usual_shapes


def test_work_that_needs_many_cpus_goes_where_they_are_spare():
    poor, rich = {"CPU": 16, "GPU": 4}, {"CPU": 64, "GPU": 4}
    cluster = cluster_of(poor, rich, usual=[shape(4, 1)])
    assert cluster.place(shape(12)) == cluster.place(shape(12, 1)) == [1]
    assert len(cluster.place(shape(4, 1), 7)) == 7


def test_a_share_takes_the_gap_that_leaves_something_of_use():
    cluster = cluster_of(*[{"CPU": 8, "GPU": 1}] * 2, usual=[shape(0, 0.3), shape(0, 0.5)])
    cluster.place(shape(0, 0.5, **{NODE_ID_LABEL: "0"}))
    cluster.place(shape(0, 0.4, **{NODE_ID_LABEL: "1"}))
    # The tighter gap, of 0.5, would be left with 0.2.
    assert cluster.place(shape(0, 0.3), 2) == [1, 1]
    assert cluster.place(shape(0, 0.5)) == [0]


@pytest.mark.parametrize("share", [0.0001, 0.1, 0.125, 0.3, 0.3333, 0.4, 0.45, 0.6])
def test_equal_shares_fill_one_device_before_they_split_another(share):
    cluster = BareCluster([({"CPU": 64, "GPU": 2}, {})] * 8)
    count = min(int(1 / share), 10) * 4
    nodes = {node for _ in range(count) for node in cluster.place(shape(1, share))}
    assert nodes == ({0} if share < 0.1 else {0, 1})


@pytest.mark.parametrize("usual", [[], [shape(1, 1), shape(8, 8)]], ids=["unseen", "seen"])
def test_whole_nodes_are_kept_for_work_that_needs_one(usual):
    large, small = {"CPU": 64, "GPU": 8}, {"CPU": 16, "GPU": 2}
    cluster = cluster_of(large, large, small, small, usual=usual)
    assert Counter(cluster.place(shape(1, 1), 12)) == {2: 2, 3: 2, 0: 8}
    assert cluster.place(shape(8, 8)) == [1]


def test_work_that_can_go_anywhere_leaves_the_model_that_others_insist_on():
    machines = [({"CPU": 8, "GPU": 2}, {"model": model}) for model in "ab"]
    cluster = cluster_of(*machines, usual=[shape(1, 1), shape(1, 1, model="a")])
    assert cluster.place(shape(1, 1), 3) == [1, 1, 0]


def test_the_one_node_that_fits_is_found_behind_more_classes_than_are_scored_at_once():
    count = 2 * SCORED_AT_ONCE + 10
    machines = [({"CPU": 8 + n, "GPU": 1}, {"rack": str(n)}) for n in range(count)]
    for rack in (0, count - 1):
        assert cluster_of(*machines).place(shape(1, 1, rack=f"in({rack},x)")) == [rack]
    assert len(cluster_of(*machines).place(shape(1, 1), count + 1)) == count


@pytest.mark.parametrize(("minimum", "on_two"), [(2, True), (1, False)])
def test_an_idle_node_is_the_last_choice_only_if_it_may_leave(minimum, on_two):
    gpu = NodeType("gpu", to_amounts({"CPU": 16, "GPU": 2}), {}, minimum, 2, initial_workers=2)
    cluster = VirtualCluster(ClusterSpec("c", "head", (NodeType("head"), gpu)))
    cluster.request_cpus(32)
    cluster.wait(30)
    assert len(cluster.state.nodes.live) == 3
    cluster.actor("first", {"CPU": 1, "GPU": 0.5})
    # It would split a second device on either node, and leave no CPU for the first one's gap.
    cluster.actor("second", {"CPU": 15, "GPU": 1})
    assert len({x.node_id for x in cluster.state.actors.live.values()}) == 1 + on_two


def test_tasks_actors_jobs_and_groups_are_counted_once_as_they_ask():
    cluster = VirtualCluster(NO_FILE)
    usual = cluster.state.usual_shapes = UsualShapes(due_in=1000)
    cluster.autoscaler_runs = False
    cluster.join("n", to_amounts({"CPU": 64, "GPU": 32}), {})
    cluster.tasks("tasks", {"GPU": 0.5}, count=3)
    cluster.actor("plain", {"CPU": 1})
    cluster.actor("pinned", {"GPU": 0.25}, where={NODE_ID_LABEL: "n"})
    cluster.submit("job", {"GPU": 2})
    cluster.group("together", [{"GPU": 1}] * 4 + [{"CPU": 2}], "STRICT_PACK")
    cluster.group("apart", [{"GPU": 1}] * 2 + [{"CPU": 2}])
    cluster.actor("inside", {"GPU": 1}, inside="apart")
    cluster.settle()
    asked = {shape(0, 0.5): 3, shape(0, 0.25): 1, shape(0, 2): 1, shape(2, 4): 1, shape(0, 1): 2}
    assert usual.recent == asked


def test_the_usual_shapes_follow_a_change_and_stay_bounded():
    usual = UsualShapes()
    usual.note(shape(1, 8), 10**6)
    assert usual.counts == {shape(1, 8): 64}
    for n in range(6 * LONGEST_PERIOD):
        usual.note(Shape((("GPU", ONE), ("memory", 1 + n))))
    assert shape(1, 8) not in usual.counts
    assert len(usual.counts) == LONGEST_PERIOD > len(usual.recent)


def test_a_group_whose_sum_is_too_large_for_a_shape_can_be_stored():
    cluster = VirtualCluster(NO_FILE)
    cluster.group("huge", [{"GPU": 1, "memory": MAX_AMOUNT}] * 3, "STRICT_PACK")
    assert restore(capture(cluster.state)).usual_shapes == cluster.state.usual_shapes


def test_interleaved_bursts_go_where_their_leases_would_go_one_by_one():
    work = mixed_work(2)
    machines = [({"CPU": 48, "GPU": 4}, {"model": "ab"[n % 2]}) for n in range(20)]
    work = [each if n % 3 else shape(2, 0.5, model="b") for n, each in enumerate(work[:90])]
    together, apart = cluster_of(*machines, usual=work), cluster_of(*machines, usual=work)
    assert together.place_all(work) == [node for each in work for node in apart.place(each)]


def test_no_choice_depends_on_how_python_sums_floats(monkeypatch):
    def sum_of_integers(values):
        total = sum(values)
        assert isinstance(total, int)
        return total

    for module in (ranking, worth):
        monkeypatch.setattr(module, "sum", sum_of_integers, raising=False)
    work = [*mixed_work(0), shape(1, 1, model="a")]
    assert len(cluster_of(*MACHINES, usual=work).place_all(work[:50])) == 50


def test_waiting_work_finds_a_new_node_however_many_have_come_and_gone():
    cluster = BareCluster([])
    turn, rare = Turn(cluster.state, 0), {"rare": ONE}
    for n in range(80):
        spec = {"id": f"a{n}", "job_id": "main", "home_id": "head", "shape": {"amounts": rare}}
        turn.emit(Event(actor_created=spec))
        for id in (passing := [f"passing{n}-{k}" for k in range(3)]):
            turn.emit(Event(node_joined={"id": id}))
        schedule(turn)
        for id in passing:
            turn.emit(Event(node_died={"id": id}))
        turn.emit(Event(node_joined={"id": f"new{n}", "resources": rare}))
        schedule(turn)
        assert cluster.state.actors.live[f"a{n}"].node_id == f"new{n}"
