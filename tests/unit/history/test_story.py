"""Tests the stories that `roost history` tells, on a virtual cluster."""

import pytest

from roost.core.model.errors import InvalidInput, Refused
from roost.history.story import history
from roost.store.log_errors import Trimmed
from roost.v1.control_plane_pb2 import GetHistoryRequest
from tests.support.sample_history import START_MS, VirtualLog, cluster_of, night


@pytest.fixture(scope="module")
def log():
    return night()


def told(log, id="", **more):
    return history(log, GetHistoryRequest(id=id, **more))


def lines(log, id="", **more):
    return [event.description for event in told(log, id, **more).events]


def test_a_groups_story_has_the_launches_for_it_and_the_cause_of_its_loss(log):
    events = told(log, "ring").events
    assert [event.description for event in events if not event.reason][:4] == [
        "group ring was created by job main, and needs {CPU: 2} and {CPU: 2} (STRICT_SPREAD)",
        "instance w-2 of type w was launched for group ring",
        "group ring had 2 bundles placed on node w-1 and node w-2, after waiting 10 s",
        "group ring lost bundle 1 with node w-2",
    ]
    assert next(e.detail for e in events if e.kind == "bundle_freed") == "it sent no report for 5 s"
    assert (events[-1].reason, bool(events[-1].fix)) == ("LAUNCH_FAILING", True)


def test_a_jobs_story_covers_its_work(log):
    assert {"huge", "ring", "phoenix"} <= {event.name for event in told(log, "main").events}


def test_what_is_older_than_the_history_begins_where_it_stood(log):
    assert lines(log, "huge") == [
        "task huge was there when the kept history begins",
        "task huge still waits: NO_NODE_TYPE (never)",
    ]
    assert lines(log)[0] == "the cluster has no older history"


def test_a_story_is_cut_by_time_and_by_length(log):
    whole, last_two = lines(log, "ring"), told(log, "ring", limit=2)
    assert [event.description for event in last_two.events] == whole[-2:]
    assert last_two.omitted == len(whole) - 2
    middle = START_MS + 35_000
    early = lines(log, "ring", until={"unix_ms": middle})
    late = lines(log, "ring", since={"ago_ms": log.last_ms - middle})
    assert early and late and early + late == whole


def test_a_span_in_the_middle_of_a_wait_gives_its_reason(log):
    moment = {"unix_ms": START_MS + 25_000}
    (event,) = told(log, "ring", since=moment, until=moment).events
    assert event.description == "group ring still waits: NODE_LAUNCHING (coming)"
    assert (event.time_ms, "starting for 4 s" in event.detail) == (moment["unix_ms"], True)


def test_a_story_is_told_though_the_log_is_trimmed_as_it_is_searched(log):
    class Shrinking(VirtualLog):
        def batches(self, after):
            if self.base and after < self.base.sequence - 1:
                raise Trimmed("it is no longer kept")
            yield from super().batches(after)
            self.base, self.first_ms = log.base, log.first_ms

    shrinking = Shrinking(log.cluster)
    shrinking.base, shrinking.first_ms = None, START_MS
    assert lines(shrinking, "huge") == lines(log, "huge")


@pytest.mark.parametrize(
    ("request_fields", "error", "words"),
    [
        ({"id": "nobody"}, Refused, "is known as 'nobody' since 2026"),
        ({"id": "w-"}, InvalidInput, "start of more than one id: w-1"),
        ({"until": {"unix_ms": 5}}, Refused, "before the start of the history"),
        ({"since": {"unix_ms": 2**62}}, Refused, "after the end of the history"),
        ({"since": {"ago_ms": 1}, "until": {"ago_ms": 9}}, InvalidInput, "later than"),
    ],
)
def test_a_question_with_no_answer_says_why(log, request_fields, error, words):
    with pytest.raises(error, match=words):
        told(log, **request_fields)


def test_tasks_that_come_and_go_are_one_line_until_a_pause():
    cluster = cluster_of(w={"resources": {"CPU": 1}, "min_workers": 1, "max_workers": 1})
    cluster.wait(15)
    for pause_s in [3] * 19 + [100, 3]:
        cluster.tasks("step", {"CPU": 1}, takes=1)
        cluster.wait(pause_s)
    submitted = "task step was submitted by job main, and needs {CPU: 1}"
    assert lines(VirtualLog(cluster), "step") == [
        submitted,
        "task step got 20 leases on node w-1; came 19 more times; finished (over 58 s)",
        submitted,
        "task step got 1 lease on node w-1; finished (over 1 s)",
    ]


def test_a_reason_that_goes_on_is_told_once():
    cluster = cluster_of(w={"resources": {"CPU": 1}, "max_workers": 1})
    cluster.tasks("step", {"CPU": 1}, count=3)
    cluster.wait(15)
    reasons = [event.reason for event in told(VirtualLog(cluster), "step").events if event.reason]
    assert reasons == ["PLANNING", "BUSY", "NODE_LAUNCHING"]


def test_another_jobs_wait_is_no_repeat():
    cluster = cluster_of(w={"resources": {"CPU": 1}, "min_workers": 1, "max_workers": 1})
    cluster.tasks("hog", {"CPU": 1})
    for job in ("first", "second"):
        cluster.wait(15)
        cluster.tasks("step", {"CPU": 1}, job=job)
        cluster.wait(2)
        cluster.cancel(job)
        del cluster.head.tasks["step"]
    events = told(VirtualLog(cluster), "step").events
    assert [event.reason for event in events if event.reason] == ["BUSY", "BUSY"]
