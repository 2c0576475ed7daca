"""Tests the exported file: what it keeps, what it leaves out, and what is refused."""

import zlib
from pathlib import Path

import pytest

from roost.core.decide import Tick
from roost.core.decide.deadlines import DISCONNECTED_TIMEOUT_MS
from roost.core.explain.cause_words import cause_words
from roost.core.model.errors import InvalidInput
from roost.history import log_source
from roost.history.export_file import EXPORT_FORMAT, HEADER, ExportFile
from roost.history.redaction import KEPT, LEFT_OUT, Redactor
from roost.history.story import history
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Batch, Event
from roost.internal.snapshot_pb2 import Snapshot
from roost.v1.control_plane_pb2 import GetHistoryRequest, GetStatusRequest, WhyRequest
from tests.support.sample_history import START_MS, VirtualLog, cluster_of, night

FIXTURES = Path(__file__).parents[2] / "fixtures/export"
LEFT_OUT_FIELDS = {
    *("JobSpec.runtime_env_json", "JobSpec.uploads", "JobSpec.submission_id", "JobSpec.as_ray"),
    "JobSpec.payload",
    "JobSpec.env",
    "JobSpec.metadata",
    "JobSpec.working_dir",
    "ActorSpec.payload",
    "ClusterSpec.provider_config_json",
    # A digest would let a guess at an environment be confirmed.
    "TaskClass.environment",
    "BacklogRecord.environment",
    # Reasons may quote what is older than the snapshot, and a reader works them out again.
    "DemandRecord.reasons",
    "LoggedReason.free_text",
    "Cause.traceback",
}


def stored_fields(kind):
    """Yield the fields that today's format writes, at any depth."""
    for field in kind.fields:
        if not field.name.startswith("old_"):
            yield f"{kind.name}.{field.name}"
        inner = field.message_type
        if inner and inner is not kind and not inner.GetOptions().map_entry:
            yield from stored_fields(inner)


def test_every_stored_field_is_kept_rewritten_or_left_out_on_purpose():
    kept = {f"{kind}.{name}" for kind, names in KEPT.items() for name in names.split()}
    stored = {*stored_fields(Batch.DESCRIPTOR), *stored_fields(Snapshot.DESCRIPTOR)}
    assert stored - kept - Redactor().rewrites.keys() == LEFT_OUT_FIELDS
    assert kept <= stored


def test_fields_that_are_not_on_the_list_are_left_out():
    spec = {"provider_config_json": "MARK", "node_types": [{"node_config_json": "MARK"}]}
    preparing = {"code": "PREPARING_ENV", "detail": "It has been building for 3 s: MARK."}
    preparing["free_text"] = "MARK"
    from_a_later_version = Event(trigger_id="c").SerializeToString() + b"\xfa\x7f\x04MARK"
    events = [{"spec_applied": spec}, {"reason_changed": {"reasons": [preparing]}}]
    batch = Batch(events=[*events, Event.FromString(from_a_later_version)])
    assert batch.SerializeToString().count(b"MARK") == 5
    Redactor().strip(batch)
    assert b"MARK" not in batch.SerializeToString()


def exported(*events):
    batch = Batch(events=events)
    Redactor().strip(batch)
    return batch


@pytest.mark.parametrize("code", set(Cause.Code.values()) - {Cause.CODE_UNSPECIFIED})
def test_a_cause_keeps_its_code_and_fields_and_loses_its_free_text(code):
    def ended(text):
        inner = Cause(code=code, node_id="n", text=text)
        cause = Cause(code=Cause.JOB_ENDED, behind=inner, parts=[inner])
        return Event(actor_died={"cause": cause})

    assert list(exported(ended("MARK")).events) == [ended(LEFT_OUT)]


def test_an_export_says_why_a_crashed_raylet_died(tmp_path):
    cluster = cluster_of(w={"resources": {"CPU": 2}, "max_workers": 1})
    cluster.actor("lodger", {"CPU": 1})
    cluster.wait(15)
    node_id = cluster.state.actors.live["lodger"].node_id
    cluster.now_ms += DISCONNECTED_TIMEOUT_MS + 1
    cluster.send(Tick(disconnected=frozenset([node_id])))
    file = ExportFile(VirtualLog(cluster).export(tmp_path / "crash"))
    details = {event.kind: event.detail for event in history(file, GetHistoryRequest()).events}
    assert details["node_died"] == "its connection closed, and it sent no more reports"
    assert details["actor_died"] == f"node w-1 is gone: {details['node_died']}"


@pytest.mark.parametrize(
    ("name", "subject_id", "title"),
    [
        ("run MARK", "0123456789", "job 01234567"),
        # As the migration gives it.
        ("run MARK", "", "job 01234567"),
        ("chosen", "chosen-id", "job chosen"),
        ("older MARK", "9876543210", "job 98765432"),
    ],
)
def test_a_cause_names_no_job_by_its_command_line(name, subject_id, title):
    subject = {"kind": "job", "id": subject_id, "name": name}
    batch = exported(
        {"job_started": {"id": "0123456789", "name": "run MARK", "command": ["run", "MARK"]}},
        {"job_started": {"id": "chosen-id", "name": "chosen", "command": ["run", "MARK"]}},
        {"hold_ended": {"cause": Cause(code=Cause.OTHER_MORE_URGENT, subject=subject)}},
    )
    assert b"MARK" not in batch.SerializeToString()
    assert cause_words(batch.events[-1].hold_ended.cause) == f"{title} is more urgent"


def test_an_export_answers_as_its_log_does_but_for_the_providers_words(tmp_path):
    log = night()
    file = ExportFile(log.export(tmp_path / "night"))
    assert b"MARK" not in zlib.decompressobj(31).decompress(file.path.read_bytes()[HEADER.size :])
    questions = [(history, GetHistoryRequest(id=id)) for id in ("", "main", "w-2")]
    for at_ms in range(log.first_ms, log.last_ms + 1, 1000):
        questions.append((log_source.status, GetStatusRequest(at={"unix_ms": at_ms})))
    for answer, request in questions:
        expected = str(answer(log, request)).replace("MARK: no such image", LEFT_OUT)
        assert str(answer(file, request)) == expected


@pytest.mark.parametrize("format", range(1, EXPORT_FORMAT + 1))
def test_every_format_that_was_ever_written_is_read(format):
    file = ExportFile(FIXTURES / f"format-{format}.roost")

    def reasons(**at):
        return {each.name: each.reason for each in log_source.why(file, WhyRequest(**at)).waiting}

    inside = {"huge": "NO_NODE_TYPE", "phoenix": "WAITING_FOR_GROUP"}
    assert reasons(at={"unix_ms": START_MS + 25_000}) == inside | {"ring": "NODE_LAUNCHING"}
    assert reasons() == inside | {"ring": "LAUNCH_FAILING"}
    events = history(file, GetHistoryRequest(id="phoenix")).events
    restart = next(event for event in events if event.kind == "actor_restarting")
    assert restart.detail == "node w-2 is gone: it sent no report for 5 s"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: b"", "not a file that `roost export` wrote"),
        (lambda data: b"cluster_name: demo\n" * 9, "not a file that `roost export` wrote"),
        (lambda data: data[:12], "cut short or damaged"),
        (lambda data: data[:40], "cut short or damaged"),
        (lambda data: data[:-1], "cut short or damaged"),
        (lambda data: data + b"\n", "cut short or damaged"),
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "cut short or damaged"),
        (lambda data: data[:11] + b"\x63" + data[12:], "newer Roost .it has format 99"),
    ],
)
def test_a_file_that_is_not_a_whole_export_is_refused(tmp_path, spoil, words):
    path = tmp_path / "spoilt"
    path.write_bytes(spoil((FIXTURES / "format-1.roost").read_bytes()))
    with pytest.raises(InvalidInput, match=f"{path} .*{words}"):
        ExportFile(path)
