"""Tests what the greedy plan buys, and the bounds that a spec gives it."""

from collections import Counter

import pytest

from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import ONE, to_amounts
from roost.core.model.shapes import Shape
from roost.core.model.spec import Bounds, ClusterSpec, NodeType
from roost.core.plan.caps import Headroom
from roost.core.plan.packing import plan_greedily
from roost.core.plan.problem import Problem, Request, new_nodes
from roost.core.state.demands import Ask


def spec_of(*node_types, max_workers=10**9, **options):
    return ClusterSpec("c", "head", (NodeType("head"), *node_types), max_workers, **options)


def node_type(name, price=None, max_workers=10**9, hosts=1, **resources):
    return NodeType(
        name, to_amounts(resources), max_workers=max_workers, hosts=hosts, price_micros=price
    )


def plan(spec, *requests):
    return plan_greedily(Problem([], Headroom(spec).launch_budget(spec.node_types), requests))


def tasks(count, **resources):
    return Request(Ask(Shape.parse(resources), Shape.parse(resources)), count)


def test_a_plan_is_counts_however_large_the_backlog():
    found = plan(spec_of(node_type("w", CPU=16)), tasks(10**9 + 1, CPU=1))
    assert [planned.nodes for planned in found.planned_nodes] == [10**9 // 16, 1]


def test_price_beats_a_snug_fit():
    spec = spec_of(node_type("snug", 3, CPU=8), node_type("roomy", 1, CPU=16))
    assert new_nodes(plan(spec, tasks(1, CPU=8)).planned_nodes) == {"roomy": 1}


def test_under_a_tight_cap_larger_nodes_beat_cheaper_ones_but_gpus_do_not():
    types = node_type("small", 1, CPU=4), node_type("large", 10, CPU=32)
    spec = spec_of(*types, node_type("gpu", 90, CPU=96, GPU=8), max_workers=2)
    assert new_nodes(plan(spec, tasks(8, CPU=1)).planned_nodes) == {"small": 2}
    assert new_nodes(plan(spec, tasks(36, CPU=1)).planned_nodes) == {"large": 1, "small": 1}
    assert new_nodes(plan(spec, tasks(500, CPU=1)).planned_nodes) == {"large": 2}


def test_actors_that_use_no_cpu_share_one_node():
    ask = Ask(Shape().with_placement_cpu(), Shape())
    assert new_nodes(plan(spec_of(node_type("w", CPU=1)), Request(ask, 500)).planned_nodes) == {
        "w": 1
    }


def test_later_work_fills_what_earlier_work_left():
    found = plan(spec_of(node_type("w", CPU=4, GPU=1)), tasks(3, GPU=1, CPU=1), tasks(10, CPU=1))
    assert new_nodes(found.planned_nodes) == {"w": 4}
    assigned = Counter()
    for planned in found.planned_nodes:
        for assignment in planned.assignments:
            assigned[assignment.request_index] += assignment.leases * planned.nodes
    assert assigned == {0: 3, 1: 10}


def test_hosts_are_bought_whole_and_within_the_cap():
    found = plan(spec_of(node_type("slice", hosts=4, TPU=4), max_workers=11), tasks(9, TPU=4))
    assert (new_nodes(found.planned_nodes), found.unassigned) == ({"slice": 8}, [1])


def test_the_expansion_applies_suspension_hosts_and_clamping():
    types = (
        NodeType("off", min_workers=2, max_workers=5, suspended=True),
        NodeType("slice", min_workers=1, max_workers=11, initial_workers=99, hosts=4),
    )
    assert spec_of(*types).bounds == {"head": (0, 0, 0), "off": (0, 0, 0), "slice": (4, 8, 8)}
    assert spec_of(*types, autoscaling=False).bounds["slice"] == Bounds(8, 8, 8)


def test_a_spec_survives_the_log():
    gpu = NodeType("gpu", {"GPU": ONE}, {"zone": "a"}, 1, 2, price_micros=0, idle_timeout_ms=0)
    spec = spec_of(gpu, node_type("w", CPU=0.5), upscaling_speed=5000)
    assert ClusterSpec.from_proto(spec.to_proto()) == spec


def test_minimums_above_a_maximum_are_refused():
    with pytest.raises(InvalidInput, match=r"min_workers \(3\) is above max_workers \(2\)"):
        NodeType("w", min_workers=3, max_workers=2)
    with pytest.raises(InvalidInput, match="add up to 4, above the cluster's max_workers"):
        spec_of(NodeType("w", min_workers=3, max_workers=4, hosts=2), max_workers=3)
