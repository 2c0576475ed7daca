"""Tests the migration of format 1: its sentences become causes that read as they did."""

import zlib
from pathlib import Path

import pytest

from roost.core.explain.cause_words import cause_words
from roost.core.fold import apply_batch
from roost.core.model.causes import MAX_CHAIN_LENGTH
from roost.core.state.cluster import State
from roost.history.redaction import LEFT_OUT, Redactor
from roost.internal import reports_pb2 as reports
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Batch
from roost.internal.snapshot_pb2 import Snapshot
from roost.store.cluster_store import parse_report
from roost.store.format_1 import parse_cause
from roost.store.log import LOG_FORMAT, parse_batch, parse_snapshot
from tests.integration.stored_data.stored_fixtures import read_log
from tests.support.sample_history import cluster_of

FOLDERS = sorted(Path(__file__).parents[2].glob("fixtures/format-1/*/"))
WORKER = "its worker (pid 41 on node 3fa9c2)"
# What format 1 wrote. SECRET stands for free text, from which on an export leaves all out.
SENTENCES = f"""\
it was cancelled
its job ended
its job ended: its driver left
its job ended: its command exited with code 3
its job ended: SECRET 'x': No such file or directory
its command was killed by signal 40
its process could not start: SECRET
its folder cannot be used: SECRET
it was killed
it was killed by kill()
it was killed by kill(no_restart=False)
no handle to it was left
it called exit_actor()
it called sys.exit()
it can never run: NO_NODE_TYPE: SECRET needs {{CPU: 64}}.
its owner was lost, as node w-2 is gone: it sent no report for 5 s
its class and arguments are lost: SECRET
{WORKER} exited with code 0
{WORKER} was killed by SIGSEGV
{WORKER} was killed by SIGKILL, which Roost did not send: a likely cause is lack of memory
{WORKER} was killed by the kernel for lack of memory
{WORKER} was killed for lack of memory: it held 1,204 MiB, and its node used 7,900 of 8,000 MiB, \
which is over ROOST_MEMORY_THRESHOLD=0.95. Use less, or ask for `memory` so that less runs at once
its worker could not start: SECRET
its runtime environment could not be set up
its tasks are done
its home gave it up
its process is gone
its lease ended
its node is draining
it was removed
group my ring was removed
group a let go of its bundles, as it and group b blocked each other
JOB_LIMIT: it needs 1.5GiB of memory, and the max_resources of its job allow 1GiB
it is pinned, and node nowhere is not in the cluster
it is pinned, and its node can never hold it: SECRET
it is pinned, and node w-1 is leaving: it was drained on request
the head is gone: its connection closed, and it sent no more reports
node w-1 was lost, as it is unreachable: the head cannot reach it at [::1]:6380
it is cut off: it cannot reach node w-2 at its address
it goes with node w-1: it was preempted
it goes with w-1: its launch failed: w-1 did not join in 10 min: SECRET
node w-1 is in use
it was idle
node 3fa9c2 was preempted
node 3fa9c2 was drained, and the deadline passed
node 3fa9c2 was stopped
waiting work names it
the cluster file allows it
node type gpu was removed
node type gpu is suspended
node type gpu has changed
max_workers was lowered
its raylet shut down
its raylet started again
its raylet exited
its raylet exited on signal 9
its launch failed: its raylet exited with status 1: SECRET
the cluster no longer knows this node
the cluster does not expect instance w-9
its launch was cancelled, as nothing needs it
it exited
the provider no longer lists it
cannot list instances: the provider did not answer in 120 s
the cluster was shut down
SECRET: it was killed
SECRET {{c.pid}} {{""".splitlines()


def migrated(**event):
    return parse_batch(Batch(format=1, events=[event]).SerializeToString())


def old_sentences(message, path=()):
    """Yield each sentence in a stored message, with the way to the message that has it."""
    for field, value in message.ListFields():
        if field.name in ("old_detail", "old_stop_error"):
            yield path, field.name, value
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            parts = enumerate(value) if field.is_repeated else [(None, value)]
            for index, part in parts:
                yield from old_sentences(part, (*path, (field.name, index)))


@pytest.mark.parametrize("sentence", SENTENCES)
def test_a_sentence_reads_as_it_did_and_is_exported_up_to_its_free_text(sentence):
    batch = migrated(actor_died={"old_detail": sentence})
    assert cause_words(batch.events[0].actor_died.cause) == sentence
    Redactor().strip(batch)
    own, secret, _ = sentence.partition("SECRET")
    assert cause_words(batch.events[0].actor_died.cause) == (own + LEFT_OUT if secret else own)


@pytest.mark.parametrize(
    "sentence",
    ["exited with code 3", "job run --key=1 is more urgent", "job run --key=1 waits for it"],
)
def test_free_text_that_resembles_roosts_words_stays_free_text(sentence):
    assert parse_cause(sentence) == Cause(code=Cause.UNRECOGNISED, text=sentence)


def test_a_chain_of_any_length_is_kept_whole_and_can_be_stored():
    sentence = "its job ended: " * 500 + "it was idle"
    cause = Cause.FromString(parse_cause(sentence).SerializeToString())
    assert cause_words(cause) == sentence
    assert str(cause).count("behind {") < MAX_CHAIN_LENGTH


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_every_stored_sentence_becomes_a_cause_with_the_same_words(folder):
    data = zlib.decompress((folder / "snapshot").read_bytes())
    pairs = [(Snapshot.FromString(data), parse_snapshot(data))]
    pairs += zip(read_log(folder, Batch.FromString), read_log(folder), strict=True)
    for stored, read in pairs:
        assert not list(old_sentences(read))
        for path, field, sentence in old_sentences(stored):
            owner = read
            for name, index in path:
                owner = getattr(owner, name) if index is None else getattr(owner, name)[index]
            cause = owner.cause if field == "old_detail" else owner.stop_failure
            assert cause_words(cause) == sentence


def test_the_installers_line_in_an_old_reason_is_not_exported():
    reason = {"code": "PREPARING_ENV", "detail": "It has been building for 3 s: pip: SECRET."}
    batch = migrated(reason_changed={"reasons": [reason]})
    Redactor().strip(batch)
    [read] = batch.events[0].reason_changed.reasons
    assert (read.detail, read.outside_queue) == ("It has been building for 3 s", True)
    assert b"SECRET" not in batch.SerializeToString()


def test_an_unread_report_is_migrated():
    hosted = [
        {"phase": reports.LEASE_PHASE_EXITED, "old_detail": "it called exit_actor()"},
        {"phase": reports.LEASE_PHASE_PREPARING, "old_detail": "installing"},
    ]
    node = parse_report(reports.Report(node={"hosted": hosted}).SerializeToString()).node
    assert [(each.cause.code, each.step) for each in node.hosted] == [
        (Cause.CALLED_EXIT_ACTOR, ""),
        (Cause.CODE_UNSPECIFIED, "installing"),
    ]
    observations = [{"old_failed": "sold out"}, {"old_delayed": ""}, {"gone": True}]
    stored = reports.Report(autoscaler={"observations": observations}).SerializeToString()
    read = parse_report(stored).autoscaler.observations
    assert [each.WhichOneof("kind") for each in read] == ["failed", "delayed", "gone"]
    assert cause_words(read[0].failed) == "sold out"


def test_a_preemption_logged_in_format_1_is_still_one_in_format_2():
    cluster = cluster_of(w={"resources": {"CPU": 2}, "max_workers": 1})
    cluster.actor("lodger", {"CPU": 1})
    cluster.wait(15)
    node_id = cluster.state.actors.live["lodger"].node_id
    drain = {"id": node_id, "old_detail": "it was preempted", "requested": True}
    old = migrated(drain_started=drain)
    old.sequence, old.time_ms = cluster.state.sequence + 1, cluster.now_ms
    apply_batch(cluster.state, old)
    cluster.log.append(old)
    cluster.call(drain_node={"id": node_id, "deadline_in_ms": 1000})

    folded = State()
    for batch in cluster.log:
        batch.format = LOG_FORMAT
        apply_batch(folded, parse_batch(batch.SerializeToString()))
    node = folded.nodes[node_id]
    assert (node.cause.code, node.drain.deadline_ms) == (Cause.PREEMPTED, cluster.now_ms + 1000)
