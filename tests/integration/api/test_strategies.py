"""Tests where work goes when it names nodes, and what it is told when they are gone."""

import os
import signal
from collections import Counter

import pytest

import roost
from roost.exceptions import ActorUnschedulableError, TaskUnschedulableError
from roost.util import placement_group, placement_group_table
from roost.util.scheduling_strategies import (
    DoesNotExist,
    Exists,
    In,
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
    NotIn,
    PlacementGroupSchedulingStrategy,
)
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    is_all_free,
    node_id,
    raylet_pid,
    reason_of,
)
from tests.support.waiting import wait_until

TYPE = "ray.io/node-group"
HEAD = {"node:__internal_head__": 0.01}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 3}, near={"CPU": 3}, spot={"CPU": 1}))


@pytest.fixture
def nodes(cluster):
    with driving(cluster):
        wait_until(lambda: is_all_free() and roost.cluster_resources()["CPU"] == 7)
        yield {node["NodeType"]: node["NodeID"] for node in roost.nodes() if node["Alive"]}


def on(node, soft=False, **more):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft, **more)}


def place_of(**options):
    return roost.get(call.options(**options).remote(node_id))


def filling(node):
    """Return an actor that takes the node's one CPU."""
    actor = Caller.options(num_cpus=1, **on(node)).remote()
    assert roost.get(actor.call.remote(node_id)) == node
    return actor


def test_spread_uses_every_node_though_one_has_room_for_all(nodes):
    actors = [Caller.options(num_cpus=0.5, scheduling_strategy="SPREAD").remote() for _ in range(6)]
    places = Counter(roost.get([actor.call.remote(node_id) for actor in actors]))
    assert places == dict.fromkeys(nodes.values(), 2)
    del actors
    spread = call.options(scheduling_strategy="SPREAD")
    assert set(roost.get([spread.remote(node_id) for _ in range(12)])) == set(nodes.values())


def test_spread_tasks_take_turns_on_the_nodes_even_when_they_are_short(nodes):
    places = Counter(place_of(scheduling_strategy="SPREAD", num_cpus=0.1) for _ in range(12))
    assert places == dict.fromkeys(nodes.values(), 4)


def test_a_pin_waits_for_its_full_node_unless_it_spills(nodes):
    spot = nodes["spot"]
    holder = filling(spot)
    waiting = [call.options(**on(spot, soft)).remote(node_id) for soft in (False, True)]
    wait_until(lambda: [reason_of(ref) for ref in waiting] == ["BUSY", "BUSY"])
    assert place_of(**on(spot, True, _spill_on_unavailable=True)) != spot
    roost.kill(holder)
    assert roost.get(waiting) == [spot, spot]


def test_only_a_soft_pin_leaves_a_node_that_is_too_small(nodes):
    assert place_of(num_cpus=2, **on(nodes["spot"], soft=True)) != nodes["spot"]
    with pytest.raises(TaskUnschedulableError, match=r"can never hold it: node spot.* has CPU 1"):
        place_of(num_cpus=2, **on(nodes["spot"]))


def test_work_pinned_to_a_node_that_lacks_a_resource_is_unschedulable(nodes):
    pinned = {"num_gpus": 1, **on(nodes["head"])}
    with pytest.raises(TaskUnschedulableError, match=r"call\(\) cannot run: .*GPU"):
        place_of(**pinned)
    with pytest.raises(ActorUnschedulableError, match=r"Caller cannot run: .*GPU"):
        roost.get(Caller.options(**pinned).remote().call.remote(int))


def test_only_a_soft_pin_leaves_a_random_id(nodes):
    nowhere = roost.NodeID.from_random()
    assert roost.NodeID.from_hex(nowhere.hex()) == nowhere
    assert place_of(**on(nowhere.hex(), soft=True)) in nodes.values()
    with pytest.raises(TaskUnschedulableError):
        place_of(**on(nowhere))


def test_a_label_strategy_and_a_selector_both_hold(nodes):
    workers = NodeLabelSchedulingStrategy({TYPE: In("near", "spot")})
    assert place_of(scheduling_strategy=workers, label_selector={TYPE: "!near"}) == nodes["spot"]
    no_head = NodeLabelSchedulingStrategy({TYPE: NotIn("head")})
    assert place_of(scheduling_strategy=no_head, label_selector={TYPE: "!spot"}) == nodes["near"]
    with pytest.raises(ValueError, match="no node can match both"):
        place_of(scheduling_strategy=workers, label_selector={TYPE: "head"})


def test_labels_may_have_to_exist_or_be_missing(nodes):
    def labelled(key, operator):
        return {"scheduling_strategy": NodeLabelSchedulingStrategy({key: operator})}

    for options in (labelled(TYPE, Exists()), labelled("zone", DoesNotExist())):
        assert place_of(**options, label_selector={TYPE: "spot"}) == nodes["spot"]
    assert place_of(**labelled("ray.io/node-id", Exists())) in nodes.values()
    assert place_of(**labelled("zone", DoesNotExist()), label_selector={"zone": "!a"})
    waiting = call.options(**labelled("zone", Exists())).remote(node_id)
    wait_until(lambda: reason_of(waiting) == "NO_NODE_TYPE")
    with pytest.raises(ValueError, match="no node can match both"):
        place_of(**labelled(TYPE, DoesNotExist()), label_selector={TYPE: "spot"})
    with pytest.raises(ValueError, match="list the values to accept"):
        place_of(**labelled(TYPE, Exists()), label_selector={TYPE: "!spot"})


def test_soft_labels_and_fallbacks_give_way_only_while_their_node_is_full(nodes):
    soft = NodeLabelSchedulingStrategy({TYPE: NotIn("head")}, soft={TYPE: In("spot")})
    later = [{"label_selector": {TYPE: name}} for name in ("none", "near", "head")]
    ways = [
        {"scheduling_strategy": soft},
        {"label_selector": {TYPE: "spot"}, "fallback_strategy": later},
    ]
    for options in ways:
        assert place_of(**options) == nodes["spot"]
        wait_until(is_all_free)
    holder = filling(nodes["spot"])
    assert [place_of(**options) for options in ways] == [nodes["near"]] * 2
    roost.kill(holder)


def test_a_fallback_replaces_the_selector_and_leaves_the_strategy(nodes):
    actor = Caller.options(
        label_selector={"ray.io/node-id": roost.NodeID.from_random().hex()},
        fallback_strategy=[{"label_selector": None}],
        scheduling_strategy=NodeLabelSchedulingStrategy({TYPE: In("spot")}),
    ).remote()
    assert roost.get(actor.call.remote(node_id)) == nodes["spot"]


def test_rays_node_resources_select_nodes(nodes):
    here = {f"node:{roost.util.get_node_ip_address()}": 0.01}
    assert place_of(resources=HEAD) == nodes["head"]
    assert place_of(resources=here, **on(nodes["spot"])) == nodes["spot"]
    group = placement_group([{"CPU": 1} | here, {"CPU": 1} | HEAD], "STRICT_SPREAD")
    inside = PlacementGroupSchedulingStrategy(group, 1)
    assert place_of(resources=HEAD, scheduling_strategy=inside) == nodes["head"]
    assert placement_group_table(group)["bundles_to_node_id"][0] != nodes["head"]
    with pytest.raises(ValueError, match=r"node:192\.0\.2\.1 names no node .* has node:127"):
        place_of(resources={"node:192.0.2.1": 0.01})
    with pytest.raises(ValueError, match=r"bundle 0: .* only picks a node"):
        placement_group([HEAD])
    ordinary = call.options(resources={"node:big": 1}).remote(node_id)
    wait_until(lambda: reason_of(ordinary) == "NO_NODE_TYPE")


def test_at_a_preemption_a_hard_pin_fails_with_the_cause_and_a_soft_one_moves(cluster, nodes):
    spot = nodes["spot"]
    holder = filling(spot)
    hard, soft = [call.options(**on(spot, soft)).remote(node_id) for soft in (False, True)]
    hard_actor, soft_actor = [
        Caller.options(num_cpus=1, **on(spot, soft)).remote() for soft in (False, True)
    ]
    wait_until(lambda: set(map(reason_of, [hard, soft, hard_actor, soft_actor])) == {"BUSY"})
    os.kill(raylet_pid(cluster, spot), signal.SIGTERM)
    with pytest.raises(TaskUnschedulableError, match="preempted"):
        roost.get(hard)
    with pytest.raises(ActorUnschedulableError, match="preempted"):
        roost.get(hard_actor.call.remote(node_id))
    assert spot not in roost.get([soft, soft_actor.call.remote(node_id)])
    roost.kill(holder)
    wait_until(lambda: not next(node for node in roost.nodes() if node["NodeID"] == spot)["Alive"])
    with pytest.raises(TaskUnschedulableError, match="preempted"):
        place_of(**on(spot))
