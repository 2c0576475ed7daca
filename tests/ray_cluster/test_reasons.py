"""Tests what `why --ray` makes of replies that a real Ray 2.60 gave, and of changes to them."""

import time
from collections import Counter

import pytest

from roost.ray_cluster import connection as calls
from tests.ray_cluster.replay import HERE, add_request, only, reasons, worker

KUBERAY = """
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: mixed}
spec:
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template: {spec: {containers: [{name: ray, image: ray}]}}
  workerGroupSpecs:
    - groupName: tpu
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {num-cpus: "2"}
      template: {spec: {containers: [{name: ray, image: ray}]}}
"""


def test_nothing_waits(replay, why):
    answer = why(replay("nothing_waits"), "uneven")
    assert (answer["waiting"], answer["ray_version"]) == ([], "2.60.0")
    assert not any("failed" in line for line in answer["unseen"])


@pytest.mark.parametrize("cluster", ["mixed", None])
def test_a_misspelt_resource(replay, why, cluster):
    entry = only(why(replay("misspelt_resource"), cluster))
    assert (entry["name"], entry["reason"], entry["outlook"]) == ("embed", "NO_NODE_TYPE", "never")
    assert entry["fix"].startswith("Ask for `tpu_v4` instead of `tpu-v4`")
    assert entry["waiting_s"] > 0


def test_a_group_blocked_by_max_workers(replay, why):
    entry = only(why(replay("max_workers"), "mixed"))
    assert (entry["name"], entry["reason"]) == ("pair", "MAX_WORKERS")
    assert entry["fix"] == "In the cluster file, raise max_workers of tpu to 2."


def test_a_kuberay_file_gets_its_own_keys(replay, why, tmp_path):
    (file := tmp_path / "kuberay.yaml").write_text(KUBERAY)
    assert "raise maxReplicas of tpu to 2" in only(why(replay("max_workers"), file))["fix"]


@pytest.mark.parametrize("name", ["misspelt_resource", "max_workers", "busy", "leftover_shares"])
def test_without_the_file_nothing_is_said_of_node_types(replay, why, name):
    answer = why(replay(name))
    for entry in answer["waiting"]:
        assert "node type" not in entry["detail"]
        assert "cannot grow" not in entry["detail"]
        assert "--cluster FILE" in entry["fix"]
    assert answer["waiting"]
    assert any("--cluster FILE" in line for line in answer["unseen"])


def test_without_the_file_a_cap_is_not_taken_for_a_missing_type(replay, why):
    entry = only(why(replay("max_workers")))
    assert (entry["reason"], entry["outlook"]) == ("NEEDS_NODE", "never")


@pytest.mark.parametrize("cluster", ["uneven", None])
def test_uneven_bundles(replay, why, cluster):
    ray = replay("uneven_bundles")
    group, member = why(ray, cluster)["waiting"]
    assert (group["name"], group["reason"]) == ("train", "RAY_MISSED_PLACEMENT")
    nodes = [spot["node_id"] for spot in group["assignment"]]
    assert nodes[0] != nodes[1] == worker(ray).id.hex()
    assert group["fix"].index(nodes[0]) < group["fix"].index(nodes[1])
    assert (member["reason"], member["outlook"]) == ("WAITING_FOR_GROUP", "stuck")


@pytest.mark.parametrize("cluster", ["fractional", None])
def test_fractional_gpus(replay, why, cluster):
    entry, load = only(why(replay("fractional_gpus"), cluster)), Counter()
    for spot in entry["assignment"]:
        (device,) = spot["devices"]
        load[device["index"]] += device["amount"]
    assert (entry["reason"], load) == ("RAY_MISSED_PLACEMENT", {0: 1, 1: 1})
    assert '[{"GPU": 0.7}, {"GPU": 0.3}, {"GPU": 0.7}, {"GPU": 0.3}]' in entry["fix"]


@pytest.mark.parametrize(("cluster", "reason"), [("leftover", "RAY_MISSED_LAUNCH"), (None, "BUSY")])
def test_leftover_shares(replay, why, cluster, reason):
    ray = replay("leftover_shares")
    entry = only(why(ray, cluster))
    assert (entry["kind"], entry["name"], entry["reason"]) == ("actor", "Holder", reason)
    assert "The largest free share of one GPU is 0.4." in entry["detail"]
    assert "thinks that this fits" in entry["detail"]
    assert f'"!in({worker(ray).id.hex()})"' in entry["fix"]


def test_leftover_shares_hold_an_actor_back_from_a_free_node(replay, why):
    entry = only(why(replay("leftover_beside_a_free_node"), "leftover"))
    assert entry["reason"] == "RAY_MISSED_PLACEMENT"
    assert "Ray goes by sums" in entry["detail"]
    assert entry["assignment"][0]["node_id"] not in entry["fix"]


def test_ray_launched_a_node_that_fits_only_by_sums(replay, why):
    entry = only(why(replay("wrong_node_launched"), "two_sizes"))
    assert entry["reason"] == "RAY_MISSED_LAUNCH"
    assert "1 more large" in entry["detail"]
    assert 'request_resources(bundles=[{"CPU": 1, "GPU": 4}] * 1)' in entry["fix"]


def test_sums_alone_prove_no_miss(replay, why):
    ray = replay("leftover_shares")
    ray.hide_raylets()
    answer = why(ray, "leftover")
    assert (only(answer)["reason"], only(answer)["assignment"]) == ("CANNOT_TELL", [])
    assert any("share of each device" in line for line in answer["unseen"])


def test_holders_selectors_and_request_resources(replay, why):
    answer = why(replay("busy"), "mixed")
    assert reasons(answer) == [
        ("actor", "NO_NODE_TYPE", 1),
        ("request", "MAX_WORKERS", 1),
        ("task", "BUSY", 5),
    ]
    assert "zone=in(b,c)" in answer["waiting"][0]["detail"]
    assert "in use by 2 x task crunch" in answer["waiting"][2]["detail"]


def test_an_id_or_a_name_picks_entries(replay, why):
    assert reasons(why(replay("busy"), "mixed", id="crunch")) == [("task", "BUSY", 5)]


def test_a_full_bundle(replay, why):
    entry = only(why(replay("bundle_full"), "fractional"))
    assert (entry["name"], entry["reason"]) == ("second", "BUNDLE_FULL")
    assert "Bundle 0 of group shares is in use by actor Holder" in entry["detail"]
    assert "largest free share of one GPU is 0.2" in entry["detail"]


@pytest.mark.parametrize(("heard", "reason"), [(True, "PREPARING_ENV"), (False, "CANNOT_TELL")])
def test_slow_starts_are_listed_and_are_no_miss(replay, why, heard, reason):
    ray = replay("slow_starts")
    if not heard:
        ray.hide_raylets()
    found = {entry["name"]: entry["reason"] for entry in why(ray, "fractional")["waiting"]}
    assert found == {"Holder": reason, "crunch": reason, "Loader": "STARTING"}


def test_any_bundle_and_node_affinity(replay, why):
    answer = why(replay("strategies"), "strategies")
    assert reasons(answer) == [("task", "CANNOT_TELL", 2), ("task", "BUNDLE_FULL", 1)]
    assert "node affinity" in answer["waiting"][0]["detail"]
    assert "group halves are in use by 2 x task share" in answer["waiting"][1]["detail"]


def test_a_large_cluster(replay, why):
    ray = replay("leftover_shares")
    full, (waits,) = worker(ray), ray.reply(calls.ACTORS).actors
    for number in range(1000):
        node = ray.status.usage.nodes.add(id=number.to_bytes(28), node_type="gpu")
        node.total.update(full.total)
        node.available.update({"GPU": 0.4})
    for number in range(2999):
        actor = ray.reply(calls.ACTORS).actors.add()
        actor.CopyFrom(waits)
        actor.id = number.to_bytes(16)
    ray.status.usage.requests[0].count = 3000
    assert reasons(why(ray)) == [("actor", "BUSY", 1)] * 3000


def test_a_group_that_lost_the_node_it_names(replay, why):
    entry = only(why(replay("node_died"), "uneven"))
    assert (entry["name"], entry["outlook"]) == ("pinned", "never")
    assert "is gone" in entry["detail"]


def test_half_placed_groups_that_block_each_other(replay, why):
    ray = replay("nothing_waits")
    for node, id in zip(ray.status.usage.nodes, ("a" * 36, "b" * 36), strict=True):
        del node.available["GPU"]
        for amounts in (node.total, node.available):
            amounts.update({f"GPU_group_0_{id}": 1, f"GPU_group_{id}": 1})
        gang = ray.status.usage.gangs.add(details=f"{id}:PACK|RESCHEDULING")
        gang.bundles.add().amounts["GPU"] = 1
    answer = why(ray, "uneven")
    assert reasons(answer) == [("group", "DEADLOCK", 1)] * 2
    assert answer["waiting"][0]["fix"].startswith("Remove one of those groups")


def test_what_ray_places_between_the_readings_is_no_miss(replay, why):
    ray = replay("fractional_gpus")

    def place(status, sent):
        if sent:
            del status.usage.gangs[:]
            del ray.reply(calls.GROUPS).groups[:]

    ray.before_status = place
    assert why(ray, "fractional")["waiting"] == []


def test_a_backlog_that_shrinks_is_no_miss(replay, why):
    ray = replay("misspelt_resource")
    add_request(ray, {"CPU": 0.0001}, count=10**9)

    def run_one(status, sent):
        status.usage.requests[-1].count -= 1

    ray.before_status = run_one
    assert [each["reason"] for each in why(ray, "mixed")["waiting"]] == ["NO_NODE_TYPE", "STARTING"]


@pytest.fixture
def roomy(tmp_path):
    """Return the cluster file of the max_workers recording, with its cap raised."""
    text = (HERE / "clusters/mixed.yaml").read_text().replace("max_workers: 1", "max_workers: 2")
    (file := tmp_path / "roomy.yaml").write_text(text)
    return file


def test_a_launch_that_ray_does_not_make(replay, why, roomy):
    entry = only(why(replay("max_workers"), roomy))
    assert entry["reason"] == "RAY_MISSED_LAUNCH"
    assert 'request_resources(bundles=[{"CPU": 2, "tpu_v4": 1}] * 2)' in entry["fix"]
    assert "raise min_workers of tpu to 2" in entry["fix"]


@pytest.mark.parametrize("has_file", [True, False])
def test_launches_that_start_or_fail(replay, why, roomy, has_file):
    ray, file = replay("max_workers"), roomy if has_file else None
    scaling = ray.status.scaling
    del scaling.infeasible_gangs[:]
    for raylet in ray.reply(calls.RAYLETS).raylets:
        raylet.started_ms = 0
    scaling.failures.add(node_type="tpu", error="quota exceeded", failed_s=int(time.time()))
    entry = only(why(ray, file))
    assert entry["reason"] == "LAUNCH_FAILING"
    assert "quota exceeded" in entry["detail"]
    scaling.starting.add(node_type="tpu", id="i-1")
    assert only(why(ray, file))["reason"] == "NODE_LAUNCHING"


def test_an_autoscaler_that_has_stopped_or_is_unseen(replay, why, roomy):
    ray = replay("max_workers")
    ray.autoscaler_turns = False
    assert only(why(ray, roomy))["reason"] == "AUTOSCALER_DOWN"
    ray.status.ClearField("scaling")
    answer = why(ray, roomy)
    assert only(answer)["reason"] == "NEEDS_NODE"
    assert any("publishes no state" in line for line in answer["unseen"])


def test_a_draining_node_takes_nothing(replay, why):
    ray = replay("fractional_gpus")
    worker(ray).condition = 4
    entry = only(why(ray, "fractional"))
    assert entry["reason"] != "RAY_MISSED_PLACEMENT"
    assert entry["assignment"] == []


def test_what_ray_detects_on_a_node_counts_though_the_file_lacks_it(replay, why):
    ray = replay("busy")
    worker(ray).total["node:10.0.0.7"] = worker(ray).available["node:10.0.0.7"] = 1
    add_request(ray, {"CPU": 1, "memory": 2**20}, count=2)
    add_request(ray, {"CPU": 1, "node:10.0.0.7": 0.001}, count=3)
    assert {("task", "BUSY", 2), ("task", "BUSY", 3)} <= set(reasons(why(ray, "mixed")))


def test_another_cluster_s_file_is_left_out(replay, why):
    answer = why(replay("max_workers"), "two_sizes")
    assert only(answer)["reason"] == "NEEDS_NODE"
    assert "none of the node types that run (tpu)" in answer["mismatches"][0]


def test_a_file_that_differs_is_used_and_pointed_out(replay, why):
    ray = replay("max_workers")
    assert why(ray, "mixed")["mismatches"] == []
    worker(ray).total["CPU"] = 3
    ray.status.usage.nodes.add(id=b"1" * 28, node_type="spot")
    answer = why(ray, "mixed")
    stranger, size = answer["mismatches"]
    assert only(answer)["reason"] == "MAX_WORKERS"
    assert "not in the file: spot" in stranger
    assert "A running tpu has {CPU: 3" in size


def test_what_roost_cannot_express_is_listed_and_the_rest_is_judged(replay, why):
    ray = replay("max_workers")
    gang = ray.status.usage.gangs.add(details=f"{'a' * 36}:PACK|PENDING")
    gang.bundles.add().amounts["GPU"] = 1.5
    add_request(ray, {f"CPU_group_{'b' * 36}": 1}, count=4)
    add_request(ray, {"CPU": float("inf")}, count=2)
    assert set(reasons(why(ray, "mixed"))) == {
        ("group", "MAX_WORKERS", 1),
        ("group", "CANNOT_TELL", 1),
        ("task", "CANNOT_TELL", 4),
        ("task", "CANNOT_TELL", 2),
    }


def test_a_rule_that_roost_cannot_see_is_no_miss(replay, why):
    ray = replay("fractional_gpus")
    ray.reply(calls.GROUPS).groups[0].topology["rack"] = 2
    assert only(why(ray, "fractional"))["reason"] == "CANNOT_TELL"


def test_the_status_alone_is_enough(replay, why):
    ray = replay("uneven_bundles")
    for method in (calls.GROUPS, calls.ACTORS, calls.TASKS):
        ray.drop(method)
    answer = why(ray, "uneven")
    assert reasons(answer) == [
        ("group", "RAY_MISSED_PLACEMENT", 1),
        ("task", "WAITING_FOR_GROUP", 1),
    ]
    assert any("names of groups" in line for line in answer["unseen"])
