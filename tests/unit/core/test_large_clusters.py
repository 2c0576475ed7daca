"""Tests that work grows with what changed, not with the cluster, and shortcuts change nothing."""

import random
import sys
from collections import Counter
from dataclasses import replace

import pytest

from roost.core.decide import decide
from roost.core.fit.group_search import Placed
from roost.core.fit.resources import copies, fit
from roost.core.fit.worth import STEP, DeviceWorth
from roost.core.model.labels import NODE_ID_LABEL
from roost.core.model.quantities import ONE
from roost.core.model.shapes import Shape, Strategy
from roost.core.model.spec import NO_FILE
from roost.core.snapshot import Capture, capture, restore
from roost.core.state.demands import GroupAsk
from roost.core.state.placement import open_nodes, search_on
from roost.internal.calls_pb2 import Call
from roost.internal.types_pb2 import ActorSpec, GroupSpec, NodeInfo
from tests.virtual.bare_cluster import BareCluster
from tests.virtual.cluster import VirtualCluster
from tests.virtual.raylet import Raylet


def nearly_full(nodes, cpus):
    """Return a cluster in which actors fill all but the last ten nodes."""
    cluster = VirtualCluster(NO_FILE)
    for id in (f"n{number}" for number in range(nodes)):
        offer = {"CPU": cpus * ONE, "memory": 1000 * ONE}
        cluster.raylets[id] = Raylet(NodeInfo(id=id, resources=offer))
    cluster.settle()
    cluster.job("main")
    cluster.turn(group("first"), *(actor(f"a{n}", CPU=1) for n in range((nodes - 10) * cpus - 2)))
    cluster.turn(actor("warm", CPU=1), actor("up", CPU=1, memory=1), group("second"))
    cluster.settle()
    cluster.settle()
    return cluster


def actor(id, **needs):
    shape = Shape.parse(needs).to_proto()
    return Call(create_actor=ActorSpec(id=id, job_id="main", home_id="head", shape=shape))


def group(id):
    bundles = [Shape.parse({"CPU": 1}).to_proto()] * 2
    return Call(create_group=GroupSpec(id=id, bundles=bundles, strategy="STRICT_SPREAD"))


def calls_made(cluster, *inputs):
    count, before = Counter(), sys.getprofile()
    sys.setprofile(lambda frame, event, argument: count.update([event]))
    try:
        decide(cluster.state, inputs, cluster.now_ms)
    finally:
        sys.setprofile(before)
    return count["call"] + count["c_call"]


@pytest.mark.parametrize(
    "call", [actor("new", CPU=1, memory=7), group("new")], ids=["actor", "group"]
)
def test_a_placement_costs_no_more_among_ten_times_the_nodes(call):
    small, large = nearly_full(20, cpus=2), nearly_full(200, cpus=2)
    assert calls_made(large, call) <= 1.5 * calls_made(small, call)
    assert not large.state.queues


@pytest.mark.parametrize("new_shape", [False, True], ids=["usual shape", "new shape"])
def test_a_placement_costs_no_more_among_ten_times_the_unequal_gpu_nodes(new_shape):
    def cost(nodes):
        cluster = BareCluster(({"CPU": 8 + n / 100, "GPU": 2}, {}) for n in range(nodes))
        for _ in range(45):
            cluster.place(Shape.parse({"CPU": 1, "GPU": 0.5}))
        return calls_made(cluster, actor("new", CPU=1 + new_shape, GPU=0.5))

    # A new shape costs a call for each class, to list them. Only a bounded number are scored.
    assert cost(1500) <= (3 if new_shape else 1.5) * cost(150)


@pytest.mark.parametrize("blocks", [False, True], ids=["heartbeat", "one lease blocks"])
def test_a_report_costs_no_more_with_ten_times_the_leases(blocks):
    def cost(cpus):
        cluster = nearly_full(12, cpus)
        if blocks:
            cluster.block("a0", on=["warm"])
        return calls_made(cluster, cluster.raylets["n0"].report())

    assert cost(cpus=40) <= 1.5 * cost(cpus=4)


def random_shape(rng, ids):
    needs = {"CPU": rng.choice([1, 2, 3]), "GPU": rng.choice([0, 0, 0.25, 0.5, 1])}
    selectors = [{}, {}, {"zone": "a"}, {NODE_ID_LABEL: rng.choice(["", "!"]) + rng.choice(ids)}]
    return Shape.parse(needs, rng.choice(selectors))


def in_order(state, nodes, shapes):
    """Return nodes best first, with each loss worked out afresh from what `fit` would leave."""
    table = DeviceWorth("GPU", state.usual_shapes.counts)
    leading = Shape(next((each for each in shapes if each.uses_devices), shapes[0]).amounts)

    def worth(free):
        devices = list(free.devices["GPU"].values())
        gaps, whole = sum(table.gaps[units // STEP] for units in devices), devices.count(ONE)
        return table.of(gaps, whole, whole == len(devices), free.amounts["CPU"], 0)

    def loss(node):
        free, left = node.resources, node.resources.copy()
        if not free.devices or not copies(free, leading):
            return (2 * bool(free.devices),)
        left.take(fit(free, leading))
        appeal = table.appeal(node.empty)
        lost = appeal * (worth(free) - worth(left)) + free.amounts["GPU"] / 1000
        return 1, round(lost), free.amounts["CPU"], sorted(free.devices["GPU"].values()), appeal

    return sorted(nodes, key=lambda node: (node.preference(shapes[0]), loss(node), node.order))


@pytest.mark.parametrize("seed", range(10))
def test_the_index_gives_what_trying_every_node_would(seed):
    rng, cluster = random.Random(seed), VirtualCluster(NO_FILE)
    state, ids = cluster.state, [f"n{number}" for number in range(24)]
    for id in ids:
        offer = {"CPU": 4 * ONE} | rng.choice([{}, {"GPU": 2 * ONE}])
        cluster.join(id, offer, {"zone": rng.choice("ab")})
    for step in range(40):
        nodes = open_nodes(state, state.nodes.live)
        shape = random_shape(rng, ids)
        expected = [x.id for x in in_order(state, nodes, [shape]) if copies(x.resources, shape)]
        assert [node.id for node in state.node_index.fitting(state, shape)] == expected

        others = rng.choices([shape, random_shape(rng, ids)], k=rng.randrange(4))
        ask = GroupAsk((shape, *others), rng.choice(list(Strategy)))
        before = [replace(node, resources=node.resources.copy()) for node in nodes]
        cluster.group(f"g{step}", ask.bundles, ask.strategy)
        nodes = in_order(state, before, ask.bundles)
        found = search_on(ask, nodes, [node.resources for node in nodes])
        placed = state.groups.live[f"g{step}"].placed
        locations = found.locations if isinstance(found, Placed) else []
        assert [(each.node_id, each.allocation) for each in placed.values()] == [
            (nodes[location.node].id, location.allocation) for location in locations
        ]
        if not placed or rng.random() < 0.3:
            cluster.remove(rng.choice(list(state.groups.live)) if placed else f"g{step}")
        if rng.random() < 0.1:
            cluster.drain(rng.choice(ids))


def test_a_capture_is_of_the_state_at_its_start_whatever_happens_between_its_steps():
    cluster = nearly_full(20, cpus=30)
    before, capturing = restore(capture(cluster.state)), Capture(cluster.state)
    cluster.block("a1", on=["warm"])
    cluster.kill("a290")
    cluster.drain("n0")
    cluster.settle()
    for _ in capturing.steps():
        cluster.exit()
        cluster.settle()
    assert not cluster.state.leases
    assert restore(capturing.snapshot) == before
