"""Tests that the group search places just what brute force can, and claims no false proof."""

from itertools import pairwise, permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roost.core.fit.group_search import (
    Candidate,
    LaunchBudget,
    Placed,
    Supply,
    Unplaced,
    _GroupSearch,
    search,
)
from roost.core.fit.resources import FreeResources
from roost.core.model.quantities import ONE
from roost.core.model.shapes import Shape, Strategy
from tests.support import brute_force

quick = settings(derandomize=True, deadline=None, database=None, max_examples=400)

shapes = st.builds(
    lambda cpu, gpu, selector: Shape.parse({"CPU": cpu if gpu else cpu or 1, "GPU": gpu}, selector),
    st.sampled_from([0, 1, 2, 3, 4, 5]),
    st.sampled_from([0, 0, 0, 0.2, 0.3, 0.5, 0.6, 0.7, 1, 2]),
    st.sampled_from([None] * 5 + [{"zone": "a"}, {"zone": "!a"}, {"zone": "in(a,b)"}]),
)
zones = st.sampled_from([{}, {"zone": "a"}, {"zone": "b"}])
cpus = st.integers(2, 10).map(lambda count: count * ONE)
free_devices = st.lists(st.sampled_from([ONE, ONE, ONE, 7000, 4000]), max_size=3)
nodes = st.tuples(st.fixed_dictionaries({"CPU": cpus, "GPU": free_devices}), zones)


def resources_of(resources, labels):
    row = dict(enumerate(resources["GPU"]))
    return FreeResources(
        {"CPU": resources["CPU"], "GPU": sum(row.values())}, {"GPU": row} if row else {}, labels
    )


def candidates(*resources):
    return [Candidate(FreeResources.of(dict(Shape.parse(each).amounts), {})) for each in resources]


def bundles_of(name, amounts):
    return [Shape.parse({name: amount}) for amount in amounts]


def assert_valid(placed, bundles, strategy, free_by_node):
    free_by_node = [free.copy() for free in free_by_node]
    for bundle, location in zip(bundles, placed.locations, strict=True):
        assert location.allocation.amounts == bundle.amounts
        assert sum(share.units for share in location.allocation.shares) == bundle.amount("GPU")
        assert len(location.allocation.shares) == -(-bundle.amount("GPU") // ONE)
        assert all(wanted.matches(free_by_node[location.node].labels) for wanted in bundle.selector)
        free_by_node[location.node].take(location.allocation)
    used = len({location.node for location in placed.locations})
    assert used == {"STRICT_PACK": 1, "STRICT_SPREAD": len(bundles)}.get(strategy, used)


@pytest.mark.parametrize("strategy", Strategy)
@quick
@given(st.lists(shapes, min_size=1, max_size=5), st.lists(nodes, min_size=1, max_size=4))
def test_it_places_just_what_brute_force_can(strategy, bundles, cluster):
    free_by_node = [resources_of(*node) for node in cluster]
    found = search(bundles, strategy, [Candidate(free) for free in free_by_node])
    assert free_by_node == [resources_of(*node) for node in cluster]
    if brute_force.fits(bundles, strategy, cluster):
        assert_valid(found, bundles, strategy, free_by_node)
    else:
        assert found is Unplaced.NO_FIT


@pytest.mark.parametrize("strategy", Strategy)
@quick
@given(shapes, st.integers(1, 4), st.lists(st.tuples(nodes, st.sampled_from([0, 0, 0, 1]))))
def test_equal_bundles_go_where_the_whole_search_puts_them(strategy, shape, count, cluster):
    offered = [Candidate(resources_of(*node), used) for node, used in cluster]
    whole = _GroupSearch([shape] * count, strategy, offered, LaunchBudget()).run(10**6)
    assert search([shape] * count, strategy, offered) == whole


@quick
@given(
    st.data(), st.sampled_from(["CPU", "GPU"]), st.sampled_from([Strategy.PACK, Strategy.SPREAD])
)
def test_it_finds_a_packing_that_leaves_nothing_free(data, name, strategy):
    cuts = data.draw(
        st.lists(st.sets(st.integers(1, 19), min_size=1, max_size=3), min_size=2, max_size=5)
    )
    edges = [[0, *sorted(each), 20] for each in cuts]
    twentieths = [high - low for each in edges for low, high in pairwise(each)]
    bundles = bundles_of(name, [n / 20 for n in data.draw(st.permutations(twentieths))])
    cluster = candidates(*[{name: 1}] * (len(cuts) - 2), {name: 2})
    assert_valid(
        search(bundles, strategy, cluster), bundles, strategy, [c.resources for c in cluster]
    )


@pytest.mark.parametrize("strategy", Strategy)
@settings(quick, max_examples=150)
@given(
    st.lists(shapes, min_size=1, max_size=4),
    st.lists(nodes, max_size=1),
    st.lists(st.tuples(nodes, st.integers(0, 2), st.integers(1, 2)), min_size=1, max_size=3),
    st.integers(0, 3),
)
def test_it_buys_a_way_whenever_the_caps_allow_one(strategy, bundles, running, types, cap):
    supplies = [Supply("t", resources_of(*node), most, hosts, 1) for node, most, hosts in types]
    free_by_node = [resources_of(*node) for node in running]
    found = search(
        bundles, strategy, list(map(Candidate, free_by_node)), LaunchBudget(tuple(supplies), cap)
    )
    purchases = (
        [
            node
            for (node, _, hosts), count in zip(types, counts, strict=True)
            for _ in range(count * hosts)
        ]
        for counts in product(*(range(most + 1) for _, most, _ in types))
    )
    if any(
        len(new) <= cap and brute_force.fits(bundles, strategy, running + new) for new in purchases
    ):
        bought = [supplies[i].resources for i in found.bought for _ in range(supplies[i].hosts)]
        assert_valid(found, bundles, strategy, free_by_node + bought)
        assert len(bought) <= cap
        assert all(found.bought.count(i) <= supply.replicas for i, supply in enumerate(supplies))
    else:
        assert found is Unplaced.NO_FIT


@pytest.mark.parametrize("order", sorted(set(permutations([0.3, 0.3, 0.7, 0.7]))))
def test_the_order_of_shares_does_not_matter(order):
    found = search(bundles_of("GPU", order), Strategy.PACK, candidates({"GPU": 2}))
    assert isinstance(found, Placed)


def test_pack_prefers_one_node_and_spread_prefers_many():
    cluster = candidates({"CPU": 3}, {"CPU": 2}, {"CPU": 4})
    bundles = bundles_of("CPU", [1, 2, 1])
    assert {location.node for location in search(bundles, Strategy.PACK, cluster).locations} == {2}
    assert {location.node for location in search(bundles, Strategy.SPREAD, cluster).locations} == {
        0,
        1,
        2,
    }


def test_strict_spread_keeps_off_the_nodes_of_surviving_bundles():
    taken, free = candidates({"CPU": 8}, {"CPU": 1})
    bundle = bundles_of("CPU", [1])
    assert (
        search(bundle, Strategy.STRICT_SPREAD, [taken._replace(used=1), free]).locations[0].node
        == 1
    )
    assert search(bundle, Strategy.STRICT_SPREAD, [taken._replace(used=1)]) is Unplaced.NO_FIT


def test_large_groups_are_placed_or_refused_with_proof():
    cluster = candidates(*({"CPU": 8, "memory": 100 + n % 7} for n in range(1000)))
    bundles = [Shape.parse({"CPU": 3, "memory": 1})] * 2000
    assert isinstance(search(bundles, Strategy.SPREAD, cluster), Placed)
    assert search([*bundles, bundles[0]], Strategy.SPREAD, cluster) is Unplaced.NO_FIT


def test_too_few_large_nodes_is_proved_without_trying_every_order():
    cluster = candidates(*({"CPU": 100 + n} for n in range(29)), *[{"CPU": 1}] * 30)
    bundles = bundles_of("CPU", range(50, 80))
    assert search(bundles, Strategy.STRICT_SPREAD, cluster, max_steps=5000) is Unplaced.NO_FIT


def test_it_gives_up_rather_than_claim_a_proof():
    bundles, cluster = bundles_of("CPU", [5, 4, 3, 3, 3, 2]), candidates({"CPU": 10}, {"CPU": 10})
    assert search(bundles, Strategy.PACK, cluster, max_steps=10) is Unplaced.GAVE_UP
    assert isinstance(search(bundles, Strategy.PACK, cluster), Placed)
