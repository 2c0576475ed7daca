"""Tests clusters that look stuck and are not, and the reverse. Each is an edited recording."""

import time

import pytest

from roost.ray_cluster import connection as calls
from roost.ray_cluster.waiting import PENDING_NODE_ASSIGNMENT
from tests.ray_cluster.replay import add_request, only, reasons, worker


def waiting_tasks(ray):
    return ray.reply(calls.TASKS).tasks


def renew_tasks(ray):
    """Make the waiting tasks newly submitted at each reading, as in a steady stream of tasks."""

    def renew(status, sent):
        for task in waiting_tasks(ray):
            task.progress.entered_ns[PENDING_NODE_ASSIGNMENT] = time.time_ns() + sent * 10**9

    ray.before_status = renew


@pytest.mark.parametrize(("flows", "reason"), [(True, "STARTING"), (False, "RAY_MISSED_PLACEMENT")])
def test_a_steady_stream_is_no_miss(replay, why, flows, reason):
    ray = replay("misspelt_resource")
    del ray.status.usage.requests[0].request.amounts["tpu-v4"]
    del waiting_tasks(ray)[0].spec.amounts["tpu-v4"]
    if flows:
        renew_tasks(ray)
    assert only(why(ray, "mixed"))["reason"] == reason


def test_a_steady_stream_waits_for_no_environment(replay, why):
    ray = replay("slow_starts")
    renew_tasks(ray)
    assert ("task", "STARTING", 1) in reasons(why(ray, "fractional"))


def test_other_work_that_comes_and_goes_hides_no_miss(replay, why):
    ray = replay("leftover_beside_a_free_node")

    def churn(status, sent):
        for node in status.usage.nodes:
            if "CPU" in node.total:
                node.available["CPU"] = 1 + sent

    ray.before_status = churn
    assert only(why(ray, "leftover"))["reason"] == "RAY_MISSED_PLACEMENT"


def test_a_task_that_needs_nothing_waits_for_its_environment(replay, why):
    ray = replay("slow_starts")
    for task in waiting_tasks(ray):
        task.spec.amounts.clear()
    assert ("task", "PREPARING_ENV", 1) in reasons(why(ray, "fractional"))


def test_work_behind_an_environment_is_told_so(replay, why):
    ray = replay("slow_starts")
    add_request(ray, {"CPU": 2})
    busy = why(ray, "fractional")["waiting"][0]
    assert busy["reason"] == "BUSY"
    assert "work that waits for a worker or its runtime_env" in busy["detail"]


@pytest.mark.parametrize(("count", "reason"), [(1, "NO_NODE_TYPE"), (2, "NODE_LAUNCHING")])
def test_equal_requests_that_ray_refuses_only_in_part(replay, why, count, reason):
    ray = replay("misspelt_resource")
    ray.status.usage.requests[0].count = count
    ray.status.scaling.launches.add(node_type="other", count=1)
    assert only(why(ray))["reason"] == reason


def test_without_the_file_the_autoscaler_gets_its_turn(replay, why):
    ray = replay("misspelt_resource")
    del ray.status.scaling.infeasible_requests[:]

    def launch(status, sent):
        if sent == 1:
            status.scaling.launches.add(node_type="other", count=1)

    ray.before_status = launch
    assert only(why(ray))["reason"] == "NODE_LAUNCHING"


def test_without_the_file_a_stopped_autoscaler_is_found(replay, why):
    ray = replay("misspelt_resource")
    del ray.status.scaling.infeasible_requests[:]
    ray.autoscaler_turns = False
    assert only(why(ray))["reason"] == "AUTOSCALER_DOWN"


def test_a_launch_that_the_file_rules_out_is_mentioned(replay, why):
    ray = replay("max_workers")
    del ray.status.scaling.infeasible_gangs[:]
    ray.status.scaling.launches.add(node_type="other", count=1)
    assert "Yet Ray is launching other" in only(why(ray, "mixed"))["detail"]


def test_leftover_shares_where_nothing_may_launch(replay, why):
    ray = replay("leftover_shares")
    ray.status.ClearField("scaling")
    entry = only(why(ray))
    assert "If the cluster has an autoscaler" in entry["detail"]
    assert entry["fix"].startswith("Wait for that work to end. Or, if the cluster can grow")
    assert worker(ray).id.hex() in entry["fix"]


@pytest.mark.parametrize("cluster", ["strategies", None])
def test_a_selector_that_names_a_full_node(replay, why, cluster):
    ray = replay("strategies")
    for task in waiting_tasks(ray):
        if task.spec.name == "crunch":
            task.spec.selector["ray.io/node-id"] = worker(ray).id.hex()
    assert set(reasons(why(ray, cluster))) == {("task", "BUSY", 2), ("task", "BUNDLE_FULL", 1)}


@pytest.mark.parametrize(("cluster", "reason"), [("leftover", "PLANNING"), (None, "BUSY")])
def test_a_stream_of_shares_is_not_held_by_sums(replay, why, cluster, reason):
    ray = replay("leftover_shares")
    renew_tasks(ray)
    entry = only(why(ray, cluster))
    assert entry["reason"] == reason
    assert "label_selector" not in entry["fix"]


@pytest.mark.parametrize(("alone", "reason"), [(True, "RAY_MISSED_PLACEMENT"), (False, "BUSY")])
def test_a_group_is_not_blocked_by_its_own_failed_try(replay, why, alone, reason):
    ray = replay("leftover_shares")
    (raylet,) = ray.raylet_replies
    del raylet.workers[:]
    if alone:
        del ray.status.usage.requests[:], ray.reply(calls.ACTORS).actors[:], waiting_tasks(ray)[:]
    gang = ray.status.usage.gangs.add(details=f"{'a' * 36}:PACK|PENDING")
    for _ in range(3):
        gang.bundles.add().amounts["GPU"] = 0.7
    assert ("group", reason, 1) in reasons(why(ray))


@pytest.mark.parametrize(("last", "reason"), [("nowhere", "NO_NODE_TYPE"), (None, "BUSY")])
def test_work_is_judged_by_its_fallbacks_too(replay, why, last, reason):
    ray = replay("busy")
    asked = [each.request for each in ray.status.usage.requests]
    (request,) = [each for each in asked if not any(s.requirements for s in each.selectors)]
    del request.selectors[:]
    for zone in ("missing", last):
        selector = request.selectors.add()
        if zone:
            selector.requirements.add(key="zone", operator=1, values=[zone])
    for task in waiting_tasks(ray):
        if task.spec.name == "crunch":
            task.spec.selector["zone"] = "missing"
            task.spec.fallbacks.options.add(selector=selector)
    entry = only(why(ray, "mixed", id="crunch"))
    assert (entry["reason"], entry["count"]) == (reason, 5)
    assert "zone=missing" in entry["detail"]
