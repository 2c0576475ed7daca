"""Tests `roost simulate`'s runs of workloads and exports, against answers worked out by hand."""

import json
from collections import Counter

import pytest

from roost.config.files.cluster import read_cluster
from roost.config.files.workload import read_timed_workload, read_workload
from roost.core.model.errors import InvalidInput
from roost.history.export_file import ExportFile
from roost.simulation import cluster as leader
from roost.simulation import pacing
from roost.simulation.replay import read_recording
from roost.simulation.timed_work import simulate
from tests.support.sample_history import VirtualLog, cluster_of, night

HOUR = 3600
CPU = {"CPU": 1}


def cluster(top=None, **worker):
    worker = {"resources": CPU, "max_workers": 1, "price": 1} | worker
    types = {"head": {"resources": {"CPU": 0}}, "w": worker}
    file = {"head_node_type": "head", "max_workers": 10**6, "available_node_types": types}
    return read_cluster(json.dumps(file | (top or {})).encode(), "c.yaml")


def run(config, *entries):
    workload = {"tasks": [], "groups": []}
    for entry in entries:
        is_group = "bundles" in entry
        workload["groups" if is_group else "tasks"].append(
            entry if is_group else {"resources": CPU} | entry
        )
    read = read_timed_workload(json.dumps(workload).encode(), "w.yaml", config.spec.queue_specs)
    return simulate(config.spec, read.entries, config.launch_ms)


def seconds(time_ms):
    return None if time_ms is None else time_ms / 1000


def runs(outcome):
    return [(each.demand, seconds(each.start_ms), seconds(each.end_ms)) for each in outcome.runs]


def stays(outcome):
    return [(seconds(node.joined_ms), seconds(node.left_ms)) for node in outcome.nodes[1:]]


def never_ran(outcome):
    return [(n.demand, n.times, seconds(n.withdrawn_ms), n.reason.code) for n in outcome.never_ran]


def test_a_node_is_paid_for_from_its_launch_until_its_idle_timeout():
    config = cluster(launch_s=60, idle_timeout_s=120, price=2)
    outcome = run(config, {"name": "a", "at_s": 100, "duration_s": HOUR, "job": "etl"})
    assert runs(outcome) == [("a", 160, 3760)]
    assert stays(outcome) == [(160, 3880)]
    assert outcome.end_ms == 3_880_000
    assert outcome.bill.total.cost == pytest.approx(2 * 3780 / HOUR)
    assert {payer.name: spend.cost for payer, spend in outcome.bill.by_job().items()} == {"etl": 2}
    assert outcome.use() == {"CPU": pytest.approx(3600 / 3720)}


def test_the_minimum_runs_from_time_0_and_work_with_no_duration_never_ends():
    config = cluster(min_workers=12, max_workers=12, launch_s=60)
    outcome = run(config, {"name": "a", "count": 13, "patience_s": 0})
    assert stays(outcome) == [(0, None)] * 12
    assert runs(outcome) == [("a", 0, None)] * 12
    assert never_ran(outcome) == [("a", 1, 0, "BUSY")]


def test_work_that_is_withdrawn_at_once_launches_nothing():
    outcome = run(cluster(), {"name": "a", "patience_s": 0})
    assert (outcome.runs, stays(outcome), outcome.bill.total.cost) == ([], [], 0)


def test_a_launch_is_cancelled_with_the_work_that_it_was_for():
    outcome = run(cluster(launch_s=100), {"name": "a", "patience_s": 36})
    assert never_ran(outcome) == [("a", 1, 36, "NODE_LAUNCHING")]
    assert (stays(outcome), outcome.end_ms, outcome.bill.total.cost) == ([], 36_000, 0.01)


def test_what_ends_or_joins_at_an_instant_serves_what_would_give_up_then():
    first = {"name": "a", "duration_s": 10, "patience_s": 5}
    outcome = run(cluster(launch_s=5), first, {"name": "b", "at_s": 15, "patience_s": 0})
    assert runs(outcome) == [("a", 5, 15), ("b", 15, None)]


def test_urgent_work_takes_over_between_two_tasks():
    stream = {"name": "a", "count": 3, "duration_s": 10}
    urgent = {"name": "b", "at_s": 5, "duration_s": 1, "priority": 1}
    outcome = run(cluster(min_workers=1), stream, urgent)
    assert runs(outcome) == [("a", 0, 10), ("b", 10, 11), ("a", 11, 21), ("a", 21, 31)]


def running_at(outcome, time_s):
    now_ms = time_s * 1000
    return Counter(r.demand for r in outcome.runs if r.start_ms <= now_ms < r.end_ms)


def test_queues_share_by_weight_and_keep_to_their_limits():
    queues = {"heavy": {"weight": 3}, "light": {}, "small": {"limit": {"CPU": 2}}}
    config = cluster({"queues": queues}, resources={"CPU": 8}, min_workers=1)
    stream = {"count": 100, "duration_s": 10}
    outcome = run(
        config,
        {"name": "first", "queue": "light", **stream},
        {"name": "second", "queue": "heavy", "at_s": 15, **stream},
        {"name": "capped", "queue": "small", "at_s": 1000, **stream},
        {"name": "over", "queue": "small", "resources": {"CPU": 3}},
        {"name": "gang", "queue": "small", "bundles": [CPU] * 3},
    )
    assert running_at(outcome, 5) == {"first": 8}
    assert running_at(outcome, 35) == {"first": 2, "second": 6}
    assert running_at(outcome, 1005) == {"capped": 2}
    assert {each.demand for each in outcome.never_ran} == {"over", "gang"}


def test_a_job_has_one_queue():
    config = cluster({"queues": {"a": {"limit": {"CPU": 0}}, "b": {}}})
    named = {"name": "named", "job": "j", "queue": "a"}
    assert run(config, {"name": "other", "job": "j"}, named).runs == []
    with pytest.raises(InvalidInput, match="job j is already in the queue a"):
        run(config, named, {"name": "other", "job": "j", "queue": "b"})


def test_a_stream_of_small_work_cannot_starve_a_large_group():
    stream = [{"name": f"s{n}", "at_s": 5 * n, "duration_s": 9} for n in range(100)]
    large = {"name": "large", "bundles": [CPU, CPU], "at_s": 1, "duration_s": 1}
    outcome = run(cluster(min_workers=2, max_workers=2), *stream, large)
    assert outcome.waits_by_demand()["large"].longest_ms < 30_000
    assert outcome.waits().started == 101


def test_each_bundle_is_a_run_and_a_groups_nodes_leave_after_it():
    config = cluster(resources={"GPU": 2}, idle_timeout_s=5)
    group = {"name": "g", "count": 2, "bundles": [{"GPU": 1}] * 2, "duration_s": 10}
    outcome = run(config, group)
    assert [(r.copy, r.bundle, r.devices, r.start_ms) for r in outcome.runs] == [
        (copy, bundle, [("GPU", bundle)], copy * 10_000) for copy in (0, 1) for bundle in (0, 1)
    ]
    assert stays(outcome) == [(0, 25)]


def test_the_run_ends_though_work_waits_for_ever():
    pinned = {"name": "pinned", "label_selector": {"ray.io/node-id": "gone"}}
    huge = {"name": "huge", "resources": {"CPU": 2}}
    outcome = run(cluster(), {"name": "a", "count": 2}, huge, pinned)
    assert sorted(never_ran(outcome)) == [
        ("a", 1, None, "BUSY"),
        ("huge", 1, None, "NO_NODE_TYPE"),
        ("pinned", 1, 0, "REFUSED"),
    ]
    assert all(each.reason.detail for each in outcome.never_ran)
    assert outcome.end_ms == 0


def test_idle_time_takes_no_turns(monkeypatch):
    def turns(gap_s):
        taken, decide = [], leader.decide
        with monkeypatch.context() as patch:
            patch.setattr(leader, "decide", lambda *given: taken.append(1) or decide(*given))
            later = {"name": "b", "at_s": 2 * gap_s, "duration_s": gap_s}
            assert len(run(cluster(), {"name": "a", "duration_s": gap_s}, later).runs) == 2
        return len(taken)

    assert turns(365 * 24 * HOUR) == turns(HOUR)


def test_a_run_that_is_paced_still_runs_everything_and_scales_down(monkeypatch):
    monkeypatch.setattr(pacing, "_AT_FIRST", 0)
    entries = [{"name": f"t{n}", "at_s": n, "duration_s": 40} for n in range(60)]
    outcome = run(cluster(max_workers=20, launch_s=10), *entries)
    assert outcome.paced
    assert (outcome.waits().started, outcome.never_ran) == (60, [])
    assert len(stays(outcome)) == 20
    assert all(left_s for _, left_s in stays(outcome))


@pytest.mark.parametrize(
    ("worker", "entry", "cause"),
    [
        ({}, {"at_s": -1}, "cannot be negative"),
        ({}, {"duration_s": "1h"}, "must be a number"),
        ({}, {"patience_s": 1e12}, "past the limit"),
        ({}, {"priority": 0.5}, "whole number"),
        ({}, {"preemptible": "maybe"}, "preemptible"),
        ({}, {"queue": "prod"}, "there is no queue prod"),
        ({}, {"count": 10**9}, "limit of 200,000 tasks"),
        ({"launch_s": 601}, {}, "every launch would time out"),
        ({"min_workers": 5001, "max_workers": 5001}, {}, "at most 5,000"),
    ],
)
def test_bad_input_is_refused(worker, entry, cause):
    with pytest.raises(InvalidInput, match=cause):
        run(cluster(**worker), {"name": "a"} | entry)


def test_a_plan_says_once_that_it_ignores_the_times():
    entry = "resources: {CPU: 1}, at_s: 5, priority: -1"
    text = f"tasks:\n- {{name: a, {entry}}}\n- {{name: b, {entry}}}"
    entries, (finding,) = read_workload(text.encode(), "w.yaml")
    assert (len(entries), finding.line) == (2, 2)
    assert finding.message == "plan ignores at_s and priority"


def replay(recording, config):
    return simulate(config.spec, recording.entries, recording.launch_ms, recording.real.end_ms)


def test_a_replay_repeats_the_real_run_and_shows_what_more_nodes_would_do(tmp_path):
    real = cluster_of(w={"resources": CPU, "max_workers": 2, "price": 1})
    real.tasks("work", CPU, count=8, takes=20)
    real.wait(120)
    log = VirtualLog(real)
    log.first_ms = real.now_ms - 120_000
    recording = read_recording(ExportFile(log.export(tmp_path / "log")))
    assert recording.launch_ms == {"w": 10_000}
    assert recording.real.waits() == (8, 40_000, 70_000, 70_000)

    same = replay(recording, cluster(max_workers=2))
    assert sorted(runs(same)) == sorted(runs(recording.real))
    assert same.bill.total.cost == recording.real.bill.total.cost == pytest.approx(2 * 120 / HOUR)

    limited = replay(recording, cluster({"queues": {"default": {"limit": CPU}}}, max_workers=2))
    assert [start_s for _, start_s, _ in runs(limited)] == [10, 30, 50, 70, 90, 110]
    assert never_ran(limited) == [("work", 2, None, "QUEUE_LIMIT")]

    larger = replay(recording, cluster(max_workers=4))
    assert larger.waits().longest_ms == 30_000
    assert larger.bill.total.cost == pytest.approx(4 * 120 / HOUR)


def test_a_replay_starts_from_a_snapshot_and_keeps_what_never_ran():
    recording = read_recording(night())
    assert ("huge", 1, None, "NO_NODE_TYPE") in never_ran(recording.real)
    outcome = replay(recording, cluster(resources={"CPU": 64}, max_workers=3))
    assert {each.demand for each in outcome.runs} == {"huge", "ring"}


@pytest.mark.parametrize(("resumes", "end_s"), [(False, 262), (True, 200)])
def test_preempted_work_runs_again_after_the_work_that_it_gave_way_to(resumes, end_s):
    low = {"name": "low", "duration_s": 150, "preemptible": True, "resumes": resumes}
    high = {"name": "high", "at_s": 50, "duration_s": 50, "priority": 1}
    outcome = run(cluster(min_workers=1), low, high)
    assert runs(outcome) == [("low", 0, 62), ("high", 62, 112), ("low", 112, end_s)]
