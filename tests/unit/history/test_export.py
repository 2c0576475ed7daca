"""The exported file: what it keeps, what it leaves out, and what is refused."""

import zlib
from pathlib import Path

import pytest

from roost.core.model.errors import InvalidInput
from roost.history import record
from roost.history.causes import LEFT_OUT, own_words
from roost.history.export_file import EXPORT_FORMAT, HEADER, ExportFile
from roost.history.redaction import KEPT, Redactor
from roost.history.story import history
from roost.internal.events_pb2 import Batch, Event
from roost.internal.snapshot_pb2 import Snapshot
from roost.v1.control_plane_pb2 import GetHistoryRequest, GetStatusRequest, WhyRequest
from tests.unit.history.nights import START_MS, night

FIXTURES = Path(__file__).parents[2] / "fixtures/export"
LEFT_OUT_FIELDS = {
    "JobSpec.payload",
    "JobSpec.env",
    "JobSpec.working_dir",
    "ActorSpec.payload",
    "ClusterSpec.provider_config_json",
    # A digest would let a guess at an environment be confirmed.
    "TaskClass.environment",
    "BacklogRecord.environment",
    # They may quote what is older than the snapshot, and are worked out again.
    "DemandRecord.reasons",
}


def stored_fields(kind):
    for field in kind.fields:
        yield f"{kind.name}.{field.name}"
        if field.message_type and not field.message_type.GetOptions().map_entry:
            yield from stored_fields(field.message_type)


def test_every_stored_field_is_kept_rewritten_or_left_out_on_purpose():
    kept = {f"{kind}.{name}" for kind, names in KEPT.items() for name in names.split()}
    stored = {*stored_fields(Batch.DESCRIPTOR), *stored_fields(Snapshot.DESCRIPTOR)}
    assert stored - kept - Redactor().rewrites.keys() == LEFT_OUT_FIELDS
    assert kept <= stored


def test_fields_that_are_not_on_the_list_are_left_out():
    spec = {"provider_config_json": "MARK", "node_types": [{"node_config_json": "MARK"}]}
    preparing = {"code": "PREPARING_ENV", "detail": "It has been building for 3 s: MARK."}
    from_a_later_version = Event(cause="c").SerializeToString() + b"\xfa\x7f\x04MARK"
    events = [{"spec_applied": spec}, {"reason_changed": {"reasons": [preparing]}}]
    batch = Batch(events=[*events, Event.FromString(from_a_later_version)])
    assert batch.SerializeToString().count(b"MARK") == 4
    Redactor().strip(batch)
    assert b"MARK" not in batch.SerializeToString()


@pytest.mark.parametrize(
    ("cause", "kept"),
    [
        ("", ""),
        ("node w-2 is gone: it sent no report for 5 s", None),
        ("its job ended: its command exited with code 3", None),
        ("its job ended: cannot run 'secret': No such file", f"its job ended: {LEFT_OUT}"),
        ("Traceback (most recent call last):\nValueError: it was killed", LEFT_OUT),
    ],
)
def test_a_cause_is_kept_as_far_as_it_is_in_roosts_words(cause, kept):
    assert own_words(cause) == (cause if kept is None else kept)


def test_an_export_answers_as_its_log_does_but_for_the_providers_words(tmp_path):
    log = night()
    file = ExportFile(log.export(tmp_path / "night"))
    assert b"MARK" not in zlib.decompressobj(31).decompress(file.path.read_bytes()[HEADER.size :])
    questions = [(history, GetHistoryRequest(id=id)) for id in ("", "main", "w-2")]
    for at_ms in range(log.first_ms, log.last_ms + 1, 1000):
        questions.append((record.status, GetStatusRequest(at={"unix_ms": at_ms})))
    for answer, request in questions:
        expected = str(answer(log, request)).replace("MARK: no such image", LEFT_OUT)
        assert str(answer(file, request)) == expected


@pytest.mark.parametrize("format", range(1, EXPORT_FORMAT + 1))
def test_every_format_that_was_ever_written_is_read(format):
    file = ExportFile(FIXTURES / f"format-{format}.roost")

    def reasons(**at):
        return {each.name: each.reason for each in record.why(file, WhyRequest(**at)).waiting}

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
