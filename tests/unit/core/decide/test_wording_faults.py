"""Tests that a fault in the words of a reason stops no scheduling policy, and is still logged."""

import sys
from pathlib import Path

import pytest

from roost.core import explain
from roost.core.autoscale.propose import propose
from roost.core.decide import decide, review
from roost.core.decide.reason_log import NO_WORDS
from roost.core.explain.explainer import Explainer
from roost.core.feasibility.reasons import wait_reasons
from roost.core.model.shapes import Shape
from roost.core.schedule.review import plan_actions
from roost.internal import reports_pb2 as reports
from roost.internal import types_pb2 as types
from roost.internal.calls_pb2 import Call
from roost.internal.causes_pb2 import Cause
from roost.simulation import cluster
from tests.scenarios.commands import Commands
from tests.scenarios.test_transcripts import TRANSCRIPTS, blocks_of, run
from tests.support.sample_history import cluster_of
from tests.unit.core.large_clusters import LargeCluster, situations

FAULT = KeyError("no words")
CPU = Shape.parse({"CPU": 1}).to_proto()


def break_words(patch):
    def fail(explainer, reason):
        raise FAULT

    patch.setattr(Explainer, "wording", fail)


def events_of(name):
    """Run a transcript's commands, less the questions, and return the log without its words."""
    [path] = [path for path in TRANSCRIPTS if path.stem == name]
    commands = Commands()
    for block in blocks_of(path):
        if block.startswith("$") and not block.startswith(("$ why", "$ reasons")):
            run(commands, block)
    events = [event for batch in commands.cluster.log for event in batch.events]
    for event in events:
        for reason in event.reason_changed.reasons:
            reason.detail = reason.fix = ""
    return events


@pytest.mark.parametrize(
    ("transcript", "kind"),
    [
        ("a_lease_is_asked_back_for_older_work", "lease_recalled"),
        ("a_stream_of_small_tasks_cannot_starve_a_large_group", "hold_started"),
        ("of_two_half_placed_groups_the_younger_lets_go", "group_yielded"),
        ("an_idle_node_makes_way_under_the_cap", "instance_launched"),
        ("a_deadlock_is_reported_with_its_cycle", "reason_changed"),
    ],
)
def test_the_cluster_does_just_the_same_without_words(transcript, kind, monkeypatch):
    def review_and_keep_the_fault(state, now_ms):
        decision = review(state, now_ms)
        faults.add(decision.wording_fault)
        return decision._replace(wording_fault=None)

    expected, faults = events_of(transcript), set()
    break_words(monkeypatch)
    monkeypatch.setattr(cluster, "review", review_and_keep_the_fault)
    assert events_of(transcript) == expected
    assert any(event.HasField(kind) for event in expected)
    assert FAULT in faults


def test_impossible_work_is_logged_once_by_its_code_and_gets_its_words_later(monkeypatch):
    large = LargeCluster(4)
    backlog = large.state.backlogs[large.backlog({"disk": 1}, 1)]
    with monkeypatch.context() as patch:
        break_words(patch)
        assert review(large.state, 0).wording_fault is FAULT
        [reason] = backlog.reasons
        assert (reason.code, reason.detail) == ("NO_NODE_TYPE", NO_WORDS.detail)
        assert review(large.state, 0).events == []
    assert review(large.state, 0).wording_fault is None
    assert "No node type can hold it" in backlog.reasons[0].detail


def test_a_turn_refuses_a_call_and_a_backlog_without_words(monkeypatch):
    virtual = cluster_of()
    monkeypatch.setattr("roost.core.explain.cause_words.TEMPLATES", None)
    report = virtual.raylets["head"].report()
    report.node.backlogs.append(
        reports.Backlog(id="tasks", task_class=types.TaskClass(job_id="nobody"), wanted=1)
    )
    call = Call(
        create_group=types.GroupSpec(id="group", job_id="nobody", bundles=[CPU], strategy="PACK")
    )
    decision = decide(virtual.state, [call, report], virtual.now_ms)
    assert (decision.refusals[0].code, decision.refusals[0].message) == ("NOT_FOUND", "JOB_UNKNOWN")
    assert isinstance(decision.wording_fault, AttributeError)
    [ended] = [event.backlog_ended for event in decision.events if event.HasField("backlog_ended")]
    assert ended.cause.code == Cause.JOB_UNKNOWN


@pytest.mark.parametrize("situation", situations(8))
def test_policy_and_the_autoscaler_run_no_code_that_makes_words(situation):
    state, files = situations(8)[situation]().state, set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        plan_actions(state, wait_reasons(state, 60_000), 60_000)
        propose(state, 60_000)
    finally:
        sys.setprofile(None)
    assert Path(explain.__file__).parent not in {Path(file).parent for file in files}
