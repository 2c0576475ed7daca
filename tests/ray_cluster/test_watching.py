"""Tests the status and metrics of `roost dashboard --ray`, over a series of readings."""

import pytest

from roost.metrics.series import MAX_NODE_TYPES
from roost.ray_cluster import connection as calls
from tests.ray_cluster.replay import HERE, add_request, only, reasons, worker
from tests.ray_cluster.watching import VirtualDashboard
from tests.support.metrics import samples, scraped
from tests.support.sample_history import cluster_of

RECORDINGS = sorted(path.stem for path in (HERE / "recordings").glob("*.json"))


@pytest.mark.parametrize("name", RECORDINGS)
def test_the_page_and_the_metrics_agree_with_why(replay, why, name):
    ray = replay(name)
    dashboard, answer = VirtualDashboard(ray).poll().poll(), why(ray)
    status = dashboard.status
    assert reasons(status) == reasons(answer)
    assert status["ray"]["unseen"] == answer["unseen"]
    assert dashboard.metric("waiting") == sum(each["count"] for each in answer["waiting"])
    assert dashboard.metric("nodes") == len(status["nodes"])


def test_its_series_are_those_of_a_roost_cluster_less_what_ray_lacks(replay):
    def series(text):
        return {(each.name, *sorted(each.labels)) for each in samples(text)}

    of_roost = series(scraped(cluster_of(w={"resources": {"CPU": 1}})))
    ray = replay("busy")
    dashboard = VirtualDashboard(ray, "mixed").poll()
    assert series(dashboard.scraped()) < of_roost
    for lacking in ("append_seconds_count", "follower_lag_seconds", "launches_total"):
        assert dashboard.metric(lacking) is None
    assert dashboard.metric("waiting", reason="RAY_MISSED_LAUNCH") == 0
    assert dashboard.metric("instances", state="RUNNING") == 1
    assert "node:" not in dashboard.scraped()
    ray.status.ClearField("scaling")
    unscaled = VirtualDashboard(ray).poll()
    for lacking in ("instances", "price_per_hour", "services", "launch_failures_total"):
        assert unscaled.metric(lacking) is None


def test_nodes_show_what_ray_has_placed_and_not_what_roost_would(replay):
    dashboard = VirtualDashboard(replay("fractional_gpus"), "fractional").poll().poll()
    entry = only(dashboard.status)
    assert entry["reason"] == "RAY_MISSED_PLACEMENT"
    assert entry["fix"].count("\nBundle ") == 4
    assert "with 0.7 of GPU 1." in entry["fix"]
    assert not any(node["holders"] for node in dashboard.status["nodes"])
    assert dashboard.metric("resource_capacity", resource="GPU") == 2
    assert dashboard.metric("resource_used", resource="GPU") == 0


def test_a_node_names_its_holders_and_their_devices(replay):
    nodes = VirtualDashboard(replay("bundle_full")).poll().status["nodes"]
    ((node, group),) = [(node, holder) for node in nodes for holder in node["holders"]]
    (member,) = group["members"]
    assert (group["kind"], group["name"]) == ("group", "shares")
    assert (member["kind"], member["name"]) == ("actor", "Holder")
    assert [each["amount"] for each in member["devices"]] == [0.5]
    assert node["total"].keys() == {"CPU", "GPU", "memory"}
    assert node["idle_s"] is None


def test_a_missed_launch_waits_for_a_turn_of_the_autoscaler(replay):
    ray = replay("leftover_shares")
    ray.autoscaler_turns = False
    ray.status.usage.serial += 1
    dashboard = VirtualDashboard(ray, "leftover")
    assert [only(dashboard.poll().status)["outlook"] for _ in range(4)] == ["coming"] * 4
    assert only(dashboard.poll().status)["reason"] == "AUTOSCALER_DOWN"
    assert dashboard.metric("services", role="autoscaler") == 0
    ray.autoscaler_turns = True
    assert only(dashboard.poll().status)["reason"] == "RAY_MISSED_LAUNCH"
    assert dashboard.metric("services", role="autoscaler") == 1
    # A new GCS counts from the start, and has had no time to act.
    ray.status.usage.serial = 0
    assert only(dashboard.poll().status)["outlook"] == "coming"
    assert only(dashboard.poll().status)["reason"] == "RAY_MISSED_LAUNCH"


def test_work_that_ray_gives_no_time_for_is_timed_from_its_first_reading(replay):
    ray = replay("nothing_waits")
    dashboard = VirtualDashboard(ray, "uneven").poll()
    add_request(ray, {"TPU": 1}, count=3)
    assert only(dashboard.poll().poll(60).status)["waiting_s"] == 60
    assert dashboard.metric("oldest_waiting_seconds", outlook="never") == 60
    ray.status.usage.ClearField("requests")
    assert dashboard.poll().metric("oldest_waiting_seconds") == 0
    assert dashboard.metric("placement_seconds_count", kind="task") == 3
    assert dashboard.metric("placement_seconds_sum", kind="task") == 3 * 65
    add_request(ray, {"TPU": 1})
    assert only(dashboard.poll().status)["waiting_s"] == 0


@pytest.mark.parametrize(("ahead_s", "waited_s"), [(-600, 665), (600, 60)])
def test_rays_own_time_counts_unless_it_is_in_the_future(replay, ahead_s, waited_s):
    ray = replay("misspelt_resource")
    dashboard = VirtualDashboard(ray)
    dashboard.submit_tasks_at(dashboard.now_ms + ahead_s * 1000)
    assert only(dashboard.poll().poll(60).status)["waiting_s"] == waited_s
    ray.drop(calls.TASKS)
    assert only(dashboard.poll().status)["waiting_s"] == waited_s + 5


def test_the_part_of_a_moving_queue_that_is_starting_is_not_old(replay):
    ray = replay("busy")
    dashboard = VirtualDashboard(ray, "mixed")
    worker(ray).available["CPU"] = 1
    for _ in range(3):
        dashboard.submit_tasks_at(dashboard.now_ms - 3_600_000)
        ray.status.usage.requests.sort(key=lambda each: each.count)
        ray.status.usage.requests[-1].count -= 1
        dashboard.poll()
    assert dashboard.metric("waiting", outlook="coming") == 1
    assert dashboard.metric("oldest_waiting_seconds", outlook="coming") == 0
    assert dashboard.metric("oldest_waiting_seconds", outlook="queued") == 3605


def test_failed_launches_count_once_and_under_bounded_labels(replay):
    ray = replay("max_workers")
    failures = ray.status.scaling.failures
    failures.add(node_type="old", failed_s=1)
    dashboard = VirtualDashboard(ray).poll()
    assert dashboard.metric("launch_failures_total") == 0
    for number in range(2 * MAX_NODE_TYPES):
        failures.add(node_type=f"type-{number}", failed_s=2)
    assert dashboard.poll().poll().metric("launch_failures_total") == 2 * MAX_NODE_TYPES
    assert dashboard.metric("launch_failures_total", node_type="type-0") == 1
    assert len(samples(dashboard.scraped(), "roost_launch_failures_total")) == MAX_NODE_TYPES + 1
