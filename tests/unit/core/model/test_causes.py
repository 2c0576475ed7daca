"""Tests that every cause has words, outside causes are bounded, and no event kind is skipped."""

import pytest

from roost import protocol
from roost.core.explain.cause_words import TEMPLATES, cause_words
from roost.core.model.causes import (
    MAX_CHAIN_LENGTH,
    MAX_PROVIDER_TEXT_CHARS,
    MAX_RAYLET_TEXT_CHARS,
    ActorFailure,
    exit_cause,
    from_provider,
    from_raylet,
)
from roost.core.model.errors import InvariantError
from roost.core.model.event_kinds import EVENT_KINDS, for_every_kind
from roost.internal.causes_pb2 import Cause
from tests.support.sample_history import cluster_of

CODES = set(Cause.Code.values()) - {Cause.CODE_UNSPECIFIED}


def test_every_code_has_words():
    assert TEMPLATES.keys() == CODES
    for code in CODES:
        assert cause_words(Cause(code=code, text="its text")).endswith("its text")


@pytest.mark.parametrize(
    ("exit_code", "words"),
    [(3, "exited with code 3"), (-9, "was killed by SIGKILL"), (-40, "was killed by signal 40")],
)
def test_a_cause_is_worded_with_those_behind_it(exit_code, words):
    command = Cause(code=Cause.COMMAND_ENDED, behind=exit_cause(exit_code))
    job = Cause(code=Cause.JOB_ENDED, behind=command)
    assert cause_words(job) == f"its job ended: its command {words}"


def test_a_cause_calls_its_subject_by_its_title():
    cluster = cluster_of(w={"resources": {"CPU": 2}, "max_workers": 1})
    cluster.group("ring", [{"CPU": 2}])
    cluster.wait(15)
    state = cluster.state
    subjects = [*state.nodes.live.values(), *state.groups.live.values(), *state.jobs.live.values()]
    assert len(subjects) == 4
    for each in subjects:
        cause = Cause(code=Cause.NODE_IN_USE, subject=each.as_subject())
        assert cause_words(cause) == f"{each.title} is in use"


def test_a_traceback_keeps_its_end_and_a_providers_error_its_start():
    cause = Cause(code=Cause.UNRECOGNISED, text="start" + "x" * 50_000 + "end")
    assert from_raylet(cause).text == cause.text[-MAX_RAYLET_TEXT_CHARS:]
    assert from_provider(cause).text == cause.text[:MAX_PROVIDER_TEXT_CHARS]


def test_a_reported_cause_cannot_make_a_batch_too_deep_or_too_large():
    deep = Cause(code=Cause.IDLE)
    for _ in range(95):
        deep = Cause(code=Cause.JOB_ENDED, behind=deep)
    assert cause_words(from_raylet(deep)).count("its job ended") < MAX_CHAIN_LENGTH
    assert from_raylet(Cause(code=Cause.NODE_UNKNOWN, node_id="n" * 2**20)).ByteSize() < 100
    assert cause_words(from_raylet(Cause(code=9999, text="its text"))) == "its text"


def test_the_core_spells_a_hosts_failures_as_the_protocol_does():
    for name in ("ACTOR_INIT_FAILED", "ENVIRONMENT_FAILED", "OUT_OF_MEMORY"):
        assert ActorFailure[name] == protocol.Failure[name]


def test_a_table_must_handle_or_ignore_each_kind_of_event_once():
    others = " ".join(EVENT_KINDS - {"node_died"})
    assert for_every_kind({"node_died": 1}, ignored=others) == {"node_died": 1}
    with pytest.raises(InvariantError, match=r"neither handled nor ignored.*node_died"):
        for_every_kind({}, ignored=others)
    for extra in ("node_died", "node_dyed"):
        with pytest.raises(InvariantError, match=f"unknown, or listed twice.*{extra}"):
            for_every_kind({"node_died": 1}, ignored=f"{others} {extra}")
