"""Tests that stories say what became of tasks, and tell of a submitted job with its drivers."""

import pytest

from roost.core.model.errors import Refused
from roost.core.snapshot import capture
from roost.core.views import status as views
from roost.core.views.answers import StateReader
from roost.history.story import history
from roost.history.timeline import Timeline
from roost.internal import events_pb2 as events
from roost.internal.calls_pb2 import EndJob
from roost.internal.types_pb2 import Earmark, JobSpec
from roost.store.format_1 import migrate_batch
from roost.v1.control_plane_pb2 import GetHistoryRequest, GetTimelineRequest
from tests.scenarios.commands import Commands
from tests.support.sample_history import START_MS, VirtualLog, cluster_of

ONE_WORKER = {"resources": {"CPU": 1}, "min_workers": 1, "max_workers": 1}


@pytest.fixture
def cluster():
    cluster = cluster_of(w=dict(ONE_WORKER))
    cluster.wait(15)
    return cluster


def lines(cluster, id=""):
    story = history(VirtualLog(cluster), GetHistoryRequest(id=id))
    return [event.description for event in story.events]


def log(cluster, **event):
    """Add an event that real raylets cause only in a race. Only the story reads it."""
    last = cluster.log[-1]
    batch = events.Batch(sequence=last.sequence + 1, epoch=last.epoch, time_ms=cluster.now_ms)
    batch.events.add(**event)
    cluster.log.append(batch)


@pytest.mark.parametrize(
    ("unfinished", "outcome"),
    [(0, "task step finished"), (3, "task step was ended, after waiting 5 s")],
)
def test_a_drivers_last_word_says_whether_its_tasks_had_finished(cluster, unfinished, outcome):
    cluster.tasks("step", {"CPU": 1}, count=3)
    cluster.wait(5)
    (backlog_id,) = cluster.state.backlogs
    cluster.head.end_job("main")
    cluster.call(end_job=EndJob(id="main"), unfinished_tasks={backlog_id: unfinished})
    assert lines(cluster, "step")[-1] == outcome


def test_an_older_log_does_not_claim_that_running_tasks_were_ended(cluster):
    cluster.tasks("step", {"CPU": 1}, count=3)
    cluster.wait(5)
    (backlog_id,) = cluster.state.backlogs
    log(cluster, backlog_ended={"id": backlog_id, "old_detail": "its job ended"})
    migrate_batch(cluster.log[-1])
    assert lines(cluster, "step")[-1] == "task step gave up its leases"


def test_a_task_that_never_ran_did_not_finish(cluster):
    cluster.tasks("huge", {"CPU": 64})
    cluster.wait(5)
    del cluster.head.tasks["huge"]
    cluster.wait(1)
    assert lines(cluster, "huge")[-1].startswith("task huge was given up, after waiting")


def test_a_task_that_was_lost_with_its_node_did_not_finish(cluster):
    cluster.tasks("step", {"CPU": 1})
    cluster.wait(1)
    (lease,) = cluster.state.leases.values()
    cluster.provider.refuses["w"] = "no capacity"
    cluster.crash(lease.node_id)
    cluster.wait(8)
    del cluster.head.tasks["step"]
    cluster.wait(1)
    assert lines(cluster, "step")[-1] == "task step no longer needs a lease"


def test_one_function_finishing_says_nothing_of_another(cluster):
    cluster.tasks("long", {"CPU": 0.5})
    cluster.tasks("short", {"CPU": 0.25}, takes=1)
    cluster.wait(3)
    assert "; task short finished" in lines(cluster)[-1]


def test_a_crash_is_told_under_the_function_that_crashed(cluster):
    cluster.tasks("healthy", {"CPU": 1})
    cluster.wait(1)
    (lease_id,) = cluster.state.leases
    log(
        cluster,
        lease_ended={"id": lease_id, "cause": {"code": "PROCESS_GONE"}, "task_name": "faulty"},
    )
    assert lines(cluster, "faulty")[-2:] == [
        "task faulty was submitted by job main, and needs {CPU: 1}",
        "task faulty lost a lease on node w-1",
    ]


def test_late_news_of_a_backlog_makes_no_new_task(cluster):
    cluster.tasks("step", {"CPU": 1})
    cluster.wait(1)
    (backlog_id,) = cluster.state.backlogs
    cluster.exit()
    cluster.wait(1)
    before = lines(cluster)
    refused = {"cause": {"code": "JOB_ALREADY_ENDED", "job_id": "main"}}
    log(cluster, backlog_ended={"id": backlog_id, "name": "step", "job_id": "main", **refused})
    log(cluster, backlog_ended={"id": "never-seen", **refused})
    launch = {"id": "w-9", "node_type": "w", "earmarks": [Earmark(demand_id=backlog_id)]}
    log(cluster, instance_launched=launch)
    assert lines(cluster) == [*before, "instance w-9 of type w was launched for task step"]


def test_a_task_that_is_refused_at_once_has_its_name_and_its_job(cluster):
    cluster.job("main", cap={"CPU": 0.5})
    cluster.tasks("greedy", {"CPU": 1})
    cluster.wait(1)
    assert lines(cluster, "main")[-1] == "task greedy was refused"


def test_an_actor_that_ran_did_not_die_waiting(cluster):
    cluster.actor("slow", {"CPU": 1}, setup=5)
    cluster.wait(60)
    cluster.kill("slow")
    assert "actor slow died" in lines(cluster, "slow")


def test_a_story_counts_workers_as_status_does():
    cluster = cluster_of(w={"resources": {"CPU": 1}, "hosts": 2, "max_workers": 5})
    cluster.log[0].time_ms = cluster.now_ms
    assert lines(cluster)[0].endswith("w has 0 to 4 workers")


@pytest.fixture
def nightly(cluster):
    cluster.submit("nightly", {})
    cluster.job("driver", parent="nightly")
    cluster.tasks("train", {"GPU": 8}, job="driver")
    cluster.actor("model", {"CPU": 1}, job="driver")
    cluster.wait(2)
    return cluster


@pytest.mark.parametrize("trimmed", [False, True])
@pytest.mark.parametrize("query", ["nightly", "driver", "dri"])
def test_a_submitted_jobs_story_covers_its_drivers_work(nightly, query, trimmed):
    if trimmed:
        nightly.snapshot = capture(nightly.state)
    nightly.kill("model")
    story = "\n".join(lines(nightly, query))
    assert "task train" in story
    assert "actor model died" in story
    assert "job driver" not in story


def test_status_shows_a_submitted_job_and_its_driver_as_one(nightly):
    reader = StateReader(nightly.state, nightly.now_ms)
    status = reader.status()
    holders = [holder for node in status.nodes for holder in node.holders]
    assert [job.id for job in status.jobs] == ["nightly"]
    assert {each.job_id for each in (*status.waiting, *status.actors, *holders)} == {"nightly"}
    assert reader.find_job("driver").id == "nightly"


def test_a_driver_that_outlives_its_command_can_be_seen_and_cancelled(nightly):
    nightly.cancel("nightly")
    reader = StateReader(nightly.state, nightly.now_ms)
    assert {job.id for job in reader.status().jobs} == {"nightly", "driver"}
    assert reader.find_job("driver").id == "driver"


def test_a_jobs_name_never_means_another_job_or_a_detached_actor(cluster):
    cluster.call(start_job=JobSpec(id="1111", name="ab", command=["run"]))
    cluster.cancel("1111")
    cluster.submit("abcd", {})
    cluster.actor("a1", detached=True)
    cluster.state.jobs.live["a1"].name = "Counter"
    reader = StateReader(cluster.state, cluster.now_ms)
    assert (reader.find_job("ab").id, reader.find_job("abc").id) == ("1111", "abcd")
    with pytest.raises(Refused, match="there is no job 'Counter'"):
        reader.find_job("Counter")


@pytest.mark.parametrize(("cpus", "total"), [(1, 5), (2, 2)])
def test_a_new_price_applies_to_running_nodes_unless_their_type_changed(cpus, total):
    commands = Commands()
    commands.up({"w": ONE_WORKER | {"price": 2}})
    cluster = commands.cluster
    cluster.now_ms = START_MS
    cluster.actor("keeper", {"CPU": 1})
    cluster.wait(15)
    commands.apply({"w": {"price": 5, "resources": {"CPU": cpus}}})
    cluster.wait(2)
    request = GetTimelineRequest(since={"ago_ms": 500})
    charted = Timeline().answer(VirtualLog(cluster), request).points[-1].price_per_hour
    assert views.status(cluster.state, cluster.now_ms).price_per_hour == charted == total
