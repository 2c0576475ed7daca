"""Tests that a cap alone buys no devices for work that uses none, whichever planner is asked."""

from dataclasses import replace

import pytest

from roost.core.model.quantities import to_amounts
from roost.core.model.shapes import Shape, Strategy
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.model.workload import WorkloadGroups, WorkloadTasks
from roost.core.views.preview import preview


def spec_of(gpu_price=3200, cpu_cap=1, gpu_cpus=8, gpu_cap=9):
    types = (
        NodeType("head"),
        NodeType("cpu", to_amounts({"CPU": 4}), max_workers=cpu_cap, price_micros=20),
        NodeType(
            "gpu",
            to_amounts({"CPU": gpu_cpus, "GPU": 8}),
            max_workers=gpu_cap,
            price_micros=gpu_price,
        ),
    )
    return ClusterSpec("c", "head", types, max_workers=50)


def tasks(name, count, **resources):
    return WorkloadTasks(name, Shape.parse(resources), count)


def pairs(count, strategy=Strategy.PACK):
    return WorkloadGroups(
        "pair", (Shape.parse({"CPU": 1}), Shape.parse({"CPU": 2})), strategy, count
    )


@pytest.mark.parametrize(
    "work", [[tasks("a", 99, CPU=1)], [tasks("a", 9, CPU=3), tasks("b", 9, CPU=1)], [pairs(5)]]
)
def test_what_is_over_the_cap_waits(work):
    outcome = preview(spec_of(), work)
    assert outcome.launch == {"cpu": 1}
    assert {waits.code for waits in outcome.waiting} == {"BUSY"}
    assert all("max_workers of cpu" in waits.fix for waits in outcome.waiting)


def test_cpu_work_between_gpu_tasks_adds_no_gpu_node():
    work = [tasks("a", 4, CPU=1, GPU=1), tasks("b", 99, CPU=1), tasks("c", 2, CPU=2, GPU=2)]
    outcome = preview(spec_of(), work)
    assert outcome.launch == {"cpu": 1, "gpu": 1}
    assert [waits.demand for waits in outcome.waiting] == ["b"]


def test_a_group_that_the_cap_could_never_hold_gets_one_gpu_node():
    assert preview(spec_of(), [pairs(1, Strategy.STRICT_SPREAD)]).launch == {"cpu": 1, "gpu": 1}


def test_a_type_that_is_capped_at_zero_is_not_waited_for():
    assert preview(spec_of(cpu_cap=0), [tasks("a", 1, CPU=1)]).launch == {"gpu": 1}


def test_gpu_nodes_are_bought_as_far_as_they_are_cheaper():
    outcome = preview(spec_of(gpu_price=100, gpu_cpus=64), [tasks("a", 70, CPU=1)])
    assert outcome.launch == {"cpu": 1, "gpu": 1}
    assert preview(spec_of(gpu_price=10), [pairs(1)]).launch == {"gpu": 1}


def waiting(outcome):
    return {waits.demand: waits.times for waits in outcome.waiting}


def test_older_cpu_work_shares_a_gpu_node_rather_than_fill_the_clusters_cap():
    spec = replace(spec_of(cpu_cap=9), max_workers=2)
    outcome = preview(spec, [tasks("old", 99, CPU=3), tasks("share", 1, CPU=1, GPU=0.4)])
    assert outcome.launch == {"cpu": 1, "gpu": 1}
    assert waiting(outcome) == {"old": 96}


def test_cpus_beside_gpus_go_to_the_older_of_the_work_that_uses_none(monkeypatch):
    # The solver would mend the greedy plan, which the GCS uses as it is.
    monkeypatch.setattr("roost.core.plan.planner.MAX_BUNDLES_SOLVED", -1)
    work = [tasks("old", 9, CPU=2), tasks("gpu", 1, CPU=2, GPU=1), tasks("young", 9, CPU=1)]
    assert waiting(preview(spec_of(), work)) == {"old": 4, "young": 9}


def test_a_gpu_node_is_not_bought_for_gpu_work_and_then_given_to_older_cpu_work():
    outcome = preview(spec_of(gpu_cap=1), [tasks("old", 99, CPU=2), tasks("gpu", 1, CPU=2, GPU=1)])
    assert outcome.launch == {"cpu": 1, "gpu": 1}
    assert waiting(outcome) == {"old": 94}


def test_cpu_groups_do_not_push_gpu_work_onto_another_gpu_node():
    work = [tasks("a", 1, CPU=1, GPU=1), pairs(9), tasks("b", 2, CPU=2, GPU=1)]
    outcome = preview(spec_of(), work)
    assert outcome.launch == {"cpu": 1, "gpu": 1}
    assert waiting(outcome).keys() == {"pair"}
