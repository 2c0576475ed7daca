"""Tests which failures the state keeps and shows, and how an id or a name is looked up."""

import pytest

from roost.core.decide import decide
from roost.core.model.errors import InvalidInput
from roost.core.model.spec import NO_FILE
from roost.core.snapshot import capture, restore
from roost.core.state import cluster
from roost.core.state.cluster import State
from roost.core.views.failures import chain_of
from roost.core.views.lookup import find_subject
from roost.core.views.status import status
from roost.internal.calls_pb2 import Call, EndJob
from roost.internal.causes_pb2 import Cause
from roost.internal.reports_pb2 import NodeReport, Report
from roost.internal.types_pb2 import JobSpec, NodeInfo

DAY_MS = 86_400_000
RAISED = Cause(code=Cause.DRIVER_RAISED, text="ValueError: bad row", traceback="line 3")


@pytest.fixture
def state():
    state, head = State(), NodeReport(info=NodeInfo(id="n1", address="here:1", head=True), number=1)
    decide(state, [Call(apply_spec=NO_FILE.to_proto()), Report(node=head)], 0)
    return state


def run(state, id, failure=None):
    decide(state, [Call(start_job=JobSpec(id=id, name="etl.py", home_id="n1"))], 0)
    decide(state, [Call(end_job=EndJob(id=id, failure=failure))], 0)


def test_a_failure_outlasts_later_endings_and_is_counted_for_a_day(state, monkeypatch):
    monkeypatch.setattr(cluster, "ENDED_RECORDS_KEPT", 60)
    monkeypatch.setattr(cluster, "FAILURES_KEPT", 1)
    run(state, "older", RAISED)
    run(state, "bad", RAISED)
    for number in range(100):
        run(state, f"good-{number}")
    for each in (state, restore(capture(state))):
        shown = status(each, DAY_MS - 1)
        failed = [(job.id, job.error) for job in shown.jobs if job.failed]
        assert (failed, shown.failed_jobs) == ([("bad", "ValueError: bad row")], 1)
    assert status(state, DAY_MS).failed_jobs == 0
    (link,) = chain_of(state, find_subject(state, "ba")).links
    assert (link.id, link.cause, link.traceback) == ("bad", "EXCEPTION", "line 3")


def test_an_exception_fails_a_job_that_its_driver_has_ended_and_no_other(state):
    run(state, "left")
    decide(state, [Call(start_job=JobSpec(id="stopped", home_id="n1"))], 0)
    decide(state, [Call(end_job=EndJob(id="stopped", cancelled=True))], 0)
    for id in ("left", "left", "stopped", "unknown"):
        decide(state, [Call(end_job=EndJob(id=id, failure=RAISED))], 0)
    for each in (state, restore(capture(state))):
        shown = status(each, 0)
        assert {job.id: job.state for job in shown.jobs} == {
            "left": "FAILED",
            "stopped": "CANCELLED",
        }
        assert shown.failed_jobs == 1


def test_a_name_means_the_newest_job_and_the_start_of_an_id_only_one(state):
    run(state, "job-1")
    run(state, "job-2")
    assert find_subject(state, "etl.py").ids == ("job-2",)
    assert find_subject(state, "head").ids == ("n1",)
    assert find_subject(state, "nothing") is None
    with pytest.raises(InvalidInput, match="job-2 or job-1"):
        find_subject(state, "job-")
