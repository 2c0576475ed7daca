"""Tests the price-aware planner, through `preview` and on a live virtual cluster."""

import random
from collections import Counter
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roost.core.fit.group_search import search
from roost.core.model.quantities import to_amounts, to_numbers
from roost.core.model.shapes import Shape, Strategy
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.model.workload import WorkloadGroups, WorkloadTasks
from roost.core.plan import packing
from roost.core.views.preview import preview
from tests.support import brute_force
from tests.virtual.cluster import VirtualCluster

quick = settings(derandomize=True, deadline=None, database=None, max_examples=120)


def spec_of(*node_types, max_workers=10**6):
    return ClusterSpec("c", "head", (NodeType("head"), *node_types), max_workers)


def priced(name, price, max_workers=10**6, hosts=1, labels=None, min_workers=0, **resources):
    return NodeType(
        name, to_amounts(resources), labels or {}, min_workers, max_workers, 0, hosts, False, price
    )


def tasks(name, count, **resources):
    return WorkloadTasks(name, Shape.parse(resources), count)


def group(name, strategy, *cpus, count=1):
    return WorkloadGroups(name, tuple(Shape.parse({"CPU": each}) for each in cpus), strategy, count)


shapes = st.builds(
    lambda cpu, gpu, selector: Shape.parse({"CPU": cpu, "GPU": gpu}, selector),
    st.sampled_from([0.5, 1, 2, 3, 5]),
    st.sampled_from([0, 0, 0, 0, 0.3, 0.6, 0.7, 1, 2]),
    st.sampled_from([None] * 6 + [{"zone": "a"}]),
)


@st.composite
def specs(draw, caps=(1, 2, 4, 100, 100), most=4):
    node_types = []
    for number in range(draw(st.integers(1, most))):
        hosts = draw(st.sampled_from([1, 1, 1, 2]))
        node_types.append(
            priced(
                f"t{number}",
                draw(st.integers(1, 30)),
                draw(st.sampled_from(caps)) * hosts,
                hosts,
                {"zone": draw(st.sampled_from("ab"))},
                min_workers=draw(st.sampled_from([0, 0, 0, hosts])),
                CPU=draw(st.sampled_from([2, 4, 7, 10])),
                GPU=draw(st.sampled_from([0, 0, 1, 2])),
            )
        )
    least = sum(node_type.min_workers for node_type in node_types)
    return spec_of(*node_types, max_workers=least + draw(st.sampled_from(caps)) + 1)


@st.composite
def workloads(draw, entries=5, most=12, bundles=3):
    workload = []
    for number in range(draw(st.integers(1, entries))):
        if draw(st.integers(0, 2)):
            workload.append(WorkloadTasks(f"d{number}", draw(shapes), draw(st.integers(1, most))))
        else:
            members = tuple(draw(st.lists(shapes, min_size=1, max_size=bundles)))
            copies = draw(st.integers(1, min(most, 3)))
            workload.append(
                WorkloadGroups(f"d{number}", members, draw(st.sampled_from(Strategy)), copies)
            )
    return workload


def assert_sound(spec, workload, planned):
    entries = {entry.name: entry for entry in workload}
    nodes = [each for each in planned.nodes for _ in range(each.nodes)]
    assert Counter(each.node_type for each in nodes[1:]) == planned.launch
    assert len(nodes) - 1 <= spec.max_workers
    for name, (least, most, _) in spec.bounds.items():
        assert least <= planned.launch.get(name, 0) <= most
        assert planned.launch.get(name, 0) % spec.types[name].hosts == 0
    served, places = Counter({w.demand: w.times for w in planned.waiting}), {}
    for number, node in enumerate(nodes):
        here = []
        for name, times, copy, bundle in node.holds:
            if copy is None:
                here += [entries[name].shape] * times
                served[name] += times
            else:
                here.append(entries[name].bundles[bundle])
                places.setdefault((name, copy), []).append((bundle, number))
        node_type = spec.types[node.node_type]
        assert brute_force.holds(node_type.resources, node_type.labels, here)
    for (name, _), found in places.items():
        size, spread = len(entries[name].bundles), len({number for _, number in found})
        assert sorted(bundle for bundle, _ in found) == list(range(size))
        assert spread == {"STRICT_PACK": 1, "STRICT_SPREAD": size}.get(
            entries[name].strategy, spread
        )
        served[name] += 1
    assert served == {entry.name: entry.times for entry in workload}
    assert all(w.outlook in ("never", "queued") and w.detail and w.fix for w in planned.waiting)


@quick
@given(specs(), workloads())
def test_every_plan_is_sound_and_repeatable(spec, workload):
    planned = preview(spec, workload)
    assert_sound(spec, workload, planned)
    assert preview(spec, workload) == planned


@quick
@given(specs(caps=(1, 2, 3), most=3), st.lists(shapes, min_size=1, max_size=5))
def test_a_small_plan_is_the_cheapest_that_brute_force_finds(spec, needs):
    node_types, prices = spec.node_types[1:], []
    ranges = [range(t.min_workers, t.max_workers + 1, t.hosts) for t in node_types]
    options = [
        [t for t, n in zip(node_types, c, strict=True) for _ in range(n)] for c in product(*ranges)
    ]
    for nodes in sorted(options, key=lambda nodes: sum(t.price_micros for t in nodes)):
        offers = [(node_type.resources, node_type.labels) for node_type in nodes]
        if len(nodes) <= spec.max_workers and brute_force.fits(needs, "PACK", offers):
            prices.append(sum(node_type.price_micros for node_type in nodes))
            break
    planned = preview(spec, [WorkloadGroups("g", tuple(needs))])
    assert ([] if planned.waiting else [planned.price_micros]) == prices


@settings(quick, max_examples=60)
@given(specs(caps=(100,)), workloads(), st.randoms(use_true_random=False))
def test_a_live_cluster_launches_just_what_was_planned(spec, workload, rng):
    cluster = VirtualCluster(spec)
    for entry in workload:
        if isinstance(entry, WorkloadTasks):
            needs, where = to_numbers(entry.shape.amounts), entry.shape.selector_text()
            cluster.tasks(entry.name, needs, entry.times, where=where)
            cluster.settle()
        else:
            for copy in range(entry.times):
                cluster.group(f"{entry.name}-{copy}", entry.bundles, entry.strategy)
    planned, provider = preview(spec, workload), cluster.provider
    # The nodes arrive one at a time, in any order, and the rate limit puts most launches off.
    provider.start_ms = 10**9
    cluster.wait(0)
    while starting := sorted(provider.launched.keys() - provider.started):
        id = rng.choice(starting)
        provider.launched[id] = provider.launched[id][0], -provider.start_ms
        cluster.wait(0)
    launched = Counter(node_type.name for node_type, _ in provider.launched.values())
    assert all(entry.outlook == "never" for entry in cluster.why())
    assert launched == planned.launch
    assert cluster.state.launches == launched.total()


def test_shares_land_on_a_new_node_as_they_were_planned():
    cluster = VirtualCluster(spec_of(priced("gpu", 1, GPU=2)))
    for number, share in enumerate([0.3, 0.3, 0.7, 0.7]):
        cluster.actor(f"a{number}", {"GPU": share})
    cluster.wait(30)
    assert (cluster.state.launches, cluster.why()) == (1, [])


def test_a_group_keeps_its_first_nodes_while_the_rate_limit_puts_off_the_rest():
    cluster = VirtualCluster(spec_of(priced("w", 1, max_workers=8, CPU=1)))
    cluster.group("wide", [{"CPU": 1}] * 8)
    cluster.tasks("small", {"CPU": 1}, count=3)
    cluster.wait(30)
    assert cluster.state.groups["wide"].state == "CREATED"


def test_shapes_are_mixed_on_the_type_that_suits_the_mix():
    spec = spec_of(
        priced("compute", 10, CPU=16, memory=16),
        priced("memory", 10, CPU=4, memory=64),
        priced("balanced", 14, CPU=16, memory=64),
    )
    workload = [tasks("a", 30, CPU=4, memory=1), tasks("b", 10, CPU=1, memory=60)]
    assert preview(spec, workload).launch == {"balanced": 10}


def test_at_the_cap_a_tighter_packing_fits_what_the_greedy_plan_leaves_over():
    workload = [tasks(f"t{n}", 1, CPU=cpus) for n, cpus in enumerate([5, 4, 3, 3, 3, 2])]
    planned = preview(spec_of(priced("w", 1, max_workers=2, CPU=10)), workload)
    assert (planned.launch, planned.waiting) == ({"w": 2}, [])


def test_at_the_cap_older_work_goes_first():
    workload = [tasks("a", 1, CPU=2), tasks("b", 1, CPU=1), tasks("c", 1, CPU=2)]
    planned = preview(spec_of(priced("w", 1, max_workers=1, CPU=4)), workload)
    ((name, count, code, _, detail, fix),) = planned.waiting
    assert (name, count, code) == ("c", 1, "BUSY")
    assert "go to task a and task b" in detail
    assert "raise max_workers of w to 2" in fix


def test_a_tight_cap_does_not_buy_gpus_for_work_that_uses_none():
    spec = spec_of(priced("cpu", 1, CPU=8), priced("gpu", 90, CPU=96, GPU=8), max_workers=2)
    assert preview(spec, [tasks("a", 100, CPU=1), tasks("b", 10, CPU=2)]).launch == {"cpu": 2}


def test_copies_of_a_strictly_spread_group_share_nodes():
    spec = spec_of(priced("small", 2, CPU=1), priced("large", 5, CPU=4))
    workload = [group("ring", Strategy.STRICT_SPREAD, 1, 1, 1, count=4)]
    planned = preview(spec, workload)
    assert_sound(spec, workload, planned)
    assert planned.launch == {"large": 3}


def test_a_million_tasks_are_a_few_kinds_of_node():
    spec = spec_of(priced("a", 3, CPU=16), priced("b", 2, CPU=10))
    planned = preview(spec, [tasks("x", 10**6, CPU=3), tasks("y", 10**6, CPU=1)])
    assert planned.price_micros == 4 * 10**6 // 16 * 3
    assert len(planned.nodes) < 10


@pytest.mark.parametrize(
    ("devices", "shares", "nodes"),
    [
        (2, {0.4: 2, 0.3: 4}, 1),
        (4, {0.4: 20, 0.3: 40}, 5),
        (4, {0.25: 11, 0.2: 1, 0.7: 16}, 4),
        (2, {0.4: 19, 0.3: 18, 0.25: 13}, 9),
    ],
)
def test_shares_are_mixed_on_devices_where_largest_first_wastes_capacity(devices, shares, nodes):
    spec = spec_of(priced("gpu", 1, GPU=devices))
    workload = [tasks(f"t{n}", count, GPU=share) for n, (share, count) in enumerate(shares.items())]
    planned = preview(spec, workload)
    assert_sound(spec, workload, planned)
    assert planned.launch == {"gpu": nodes}
    cluster = VirtualCluster(spec)
    for entry in workload:
        cluster.tasks(entry.name, to_numbers(entry.shape.amounts), entry.times)
    cluster.wait(30)
    assert (cluster.state.launches, cluster.why()) == (nodes, [])


def test_at_the_cap_groups_get_larger_nodes_rather_than_cheaper_ones():
    spec = spec_of(priced("small", 1, CPU=4), priced("large", 5, CPU=16), max_workers=10)
    planned = preview(spec, [group("g", Strategy.PACK, 1, 3, count=100)])
    assert (planned.launch, planned.waiting[0].times) == ({"large": 10}, 60)


def test_at_the_cap_the_node_for_the_oldest_work_also_suits_the_next():
    spec = spec_of(priced("small", 1, CPU=2), priced("large", 5, CPU=8), max_workers=1)
    planned = preview(spec, [tasks("a", 1, CPU=1), tasks("b", 3, CPU=4)])
    assert (planned.launch, planned.waiting[0].times) == ({"large": 1}, 2)


def test_a_tight_cap_buys_gpus_for_work_that_fits_nothing_else():
    spec = spec_of(priced("cpu", 1, CPU=8), priced("gpu", 90, CPU=96, GPU=8), max_workers=1)
    planned = preview(spec, [tasks("a", 1, CPU=1), tasks("b", 1, CPU=64)])
    assert (planned.launch, planned.waiting) == ({"gpu": 1}, [])


def test_many_copies_of_a_group_are_each_searched_among_few_nodes(monkeypatch):
    sizes = []

    def counting(bundles, strategy, candidates, *more):
        sizes.append(len(candidates))
        return search(bundles, strategy, candidates, *more)

    monkeypatch.setattr(packing, "search", counting)
    bundles = Shape.parse({"CPU": 1}), Shape.parse({"GPU": 1})
    planned = preview(
        spec_of(priced("w", 1, CPU=8, GPU=1)), [WorkloadGroups("g", bundles, times=200)]
    )
    assert planned.launch == {"w": 200}
    assert max(sizes) < 50


def test_a_suspended_type_needs_no_price():
    off = NodeType("off", max_workers=1, suspended=True)
    spec = spec_of(priced("snug", 3, CPU=8), priced("roomy", 1, CPU=16), off)
    assert preview(spec, [tasks("a", 1, CPU=8)]).launch == {"roomy": 1}


@pytest.mark.parametrize("price", [None, 1])
@pytest.mark.parametrize("extra", ["GPU", "licence"])
def test_a_tie_goes_to_the_type_with_nothing_to_waste(price, extra):
    spec = spec_of(priced("rare", price, CPU=4, **{extra: 1}), priced("plain", price, CPU=4))
    assert preview(spec, [tasks("a", 8, CPU=1)]).launch == {"plain": 2}


def test_busy_names_a_type_that_is_capped_at_zero():
    head = NodeType("head", to_amounts({"CPU": 4}))
    spec = ClusterSpec("c", "head", (head, priced("w", 1, max_workers=0, CPU=4)))
    (waits,) = preview(spec, [tasks("a", 2, CPU=4)]).waiting
    assert (waits.code, "raise max_workers of w to 1" in waits.fix) == ("BUSY", True)


def test_busy_names_the_caps_that_stop_the_next_launch():
    types = priced("cpu", 1, max_workers=3, CPU=2), priced("big", 9, max_workers=2, CPU=4)
    (waits,) = preview(spec_of(*types, max_workers=6), [tasks("a", 30, CPU=1)]).waiting
    assert waits.detail.endswith("because max_workers of cpu is 3 and max_workers of big is 2.")


def test_the_fix_for_busy_counts_planned_nodes_that_younger_work_would_share():
    spec = spec_of(priced("gpu", 1, max_workers=1, GPU=1))
    workload = [tasks("a", 2, GPU=0.6), WorkloadGroups("g", (Shape.parse({"GPU": 0.25}),) * 2)]
    assert "raise max_workers of gpu to 2" in preview(spec, workload).waiting[0].fix


def test_work_that_overflows_the_head_and_the_workers_is_busy():
    head = NodeType("head", to_amounts({"CPU": 2}))
    spec = ClusterSpec("c", "head", (head, priced("w", 1, max_workers=1, CPU=4)))
    (waits,) = preview(spec, [tasks("a", 10, CPU=1)]).waiting
    assert (waits.times, waits.code) == (4, "BUSY")
    assert "raise max_workers of w to 2" in waits.fix


def test_a_group_is_placed_on_its_held_nodes_though_an_equal_one_ahead_of_it_waits():
    cluster = VirtualCluster(spec_of(priced("w", 1, max_workers=4, CPU=2)))
    cluster.provider.start_ms = 10**9
    for name in ("first", "second"):
        cluster.group(name, [{"CPU": 2}, {"CPU": 1}], "STRICT_SPREAD")
    cluster.wait(0)
    (large,) = (
        instance
        for instance in cluster.state.instances.live.values()
        if [(e.demand_id, list(e.bundles)) for e in instance.earmarks] == [("second", [0])]
    )
    cluster.join(large.id, large.node_type.resources, instance_id=large.id)
    cluster.join("extra", to_amounts({"CPU": 1}))
    assert [group.state for group in cluster.state.groups.live.values()] == ["PENDING", "CREATED"]


@pytest.mark.parametrize("seed", range(12))
def test_the_cheapest_plan_keeps_limits_for_each_node(seed):
    rng = random.Random(seed)
    types = [
        NodeType(f"w{cpus}", to_amounts({"CPU": cpus, "GPU": 2}), max_workers=30, price_micros=cost)
        for cpus, cost in ((2, 3), (8, 7))
    ]
    workload, most = [], {name: rng.randint(1, 3) for name in "abc"}
    for name, per_node in most.items():
        needs = rng.choice([{}, {"CPU": 1}, {"CPU": 2}, {"GPU": 0.3}, {"GPU": 0.4}])
        shape = Shape.parse(needs).limited(name, per_node)
        workload.append(WorkloadTasks(name, shape, rng.randint(2, 9)))
    planned = preview(ClusterSpec("c", "head", (NodeType("head"), *types), 60), workload)
    assert planned.waiting == []
    assert all(held.times <= most[held.demand] for each in planned.nodes for held in each.holds)
