"""The questions that a process asks its home, or one raylet asks another, and their answers.

A question's base class names the type of its answer, so `Session.ask` and `Peers.ask` return that
type. On the wire a question travels in an AskQuestion, and its answer in a Reply.
"""

from functools import reduce
from operator import or_
from typing import Any, Generic, TypeVar

from msgspec import Struct, field

from roost.protocol.kv import KvEntry, KvKey
from roost.protocol.objects import TransferredActor
from roost.protocol.records import Message, NodeRef, ObjectId, Reason, Record, Value


class Answer(Struct, array_like=True, gc=False, tag=True):
    """The base of all answers. On the wire, each carries its class's name."""


AnswerT_co = TypeVar("AnswerT_co", bound=Answer, covariant=True)


class Question(Struct, Generic[AnswerT_co], array_like=True, gc=False, tag=True):
    """The base of all questions. Its parameter is the type of the answer."""


class Ack(Answer):
    """The answer that says only that the question was handled."""


class Refusal(Answer):
    """The answer of a raylet that will not do what it was asked.

    A process may get one for any question, and `Session.ask` raises it as ValueError. A raylet gets
    one only for a question that lists it among its answers.
    """

    detail: str


class Fault(Answer):
    """Replaces any answer that the raylet failed to work out or to send. `ask` raises it."""

    detail: str


# To any raylet, from a process or from another raylet.


class Ping(Question[Ack]):
    """Does nothing. Its answer shows that every earlier message on the link was handled."""


class ForceCancel(Question[Ack | Refusal]):
    """Cancel a task by killing its worker. The task's owner refuses this for an actor's call."""

    id: ObjectId
    recursive: bool


class StreamCapacity(Answer):
    """How many items a generator may yield in all, before it has to ask again."""

    max_items: int


class AwaitStreamCapacity(Question[StreamCapacity]):
    """Wait until a generator may yield item `index`. The host passes it to the stream's owner."""

    task: ObjectId
    index: int
    # The host uses these to report what the worker waits for. `blocks_worker` says that nothing
    # else runs in the worker meanwhile.
    task_name: str = ""
    blocks_worker: bool = False


# From a driver or worker to its home.


class GcsAnswer(Answer):
    """The GCS's answer to a call."""

    # A serialised calls_pb2.Answer.
    data: bytes


class CallGcs(Question[GcsAnswer]):
    """Pass a call on to the GCS."""

    # A serialised calls_pb2.Call.
    call: bytes


class RelayedReply(Answer):
    """The replies to a relayed call, joined, or else the name of a gRPC status and its text."""

    data: bytes
    code: str = ""
    detail: str = ""


class RelayCall(Question[RelayedReply]):
    """Call any gRPC method of the GCS with one serialised request, for a process without gRPC."""

    path: str
    request: bytes
    timeout_s: float


class KillActor(Question[Ack]):
    """Kill an actor. With `restart`, kill only its present incarnation."""

    actor: ObjectId
    restart: bool
    # How its health checks failed, if that is why. The actor then counts as failed.
    sickness: str = ""


class ClusterId(Answer):
    """The id under which the cluster's state is stored."""

    id: str


class GetClusterId(Question[ClusterId]):
    """Ask which cluster the home belongs to."""


class WatchActor(Question[Ack]):
    """Ask for an ActorChanged before the answer, and for another at each change."""

    actor: ObjectId


class ActorChanged(Message):
    """Tells a process the state of an actor that it watches, as the GCS names it."""

    actor: ObjectId
    state: str
    restarts: int
    preemptions: int = 0


class BlobTier(Answer):
    """Where a new blob must be written: to shared memory, or else to disk."""

    in_memory: bool


class AllocateBlob(Question[BlobTier]):
    """Ask for space in the object store, before writing a blob."""

    blob: ObjectId
    size_bytes: int


class WhyAnswer(Answer):
    """Why something waits, or None if it does not."""

    reason: Reason | None


class WhyObject(Question[WhyAnswer]):
    """Ask why an object has no value yet, for `roost.why`."""

    id: ObjectId


class WhyActor(Question[WhyAnswer]):
    """Ask why an actor is not running, for `roost.why`."""

    actor: ObjectId


class WhyGroup(Question[WhyAnswer]):
    """Ask why a group is not placed, for `roost.why`."""

    id: str


# The key-value store. A process asks its home, which asks the head.


class KvCount(Answer):
    """How many of the keys that a change concerns had a value before it."""

    count: int


class KvPut(Question[KvCount]):
    """Store an entry. Without `overwrite`, a key that has a value keeps it."""

    entry: KvEntry
    overwrite: bool


class KvDelete(Question[KvCount]):
    """Delete a key, or all the keys in its namespace that start with it."""

    key: KvKey
    by_prefix: bool


class KvValue(Answer):
    """A key's value, or None if it has none."""

    value: bytes | None


class KvGet(Question[KvValue]):
    """Ask for a key's value."""

    key: KvKey


class KvKeys(Answer):
    """Some keys of one namespace."""

    keys: list[bytes]


class KvList(Question[KvKeys]):
    """Ask whether a key has a value, or for all the keys in its namespace that start with it."""

    key: KvKey
    by_prefix: bool


KvQuestion = KvPut | KvDelete | KvGet | KvList


class KvEntries(Answer):
    """The entries of which a node keeps copies."""

    entries: list[KvEntry]


class ListKvCopies(Question[KvEntries]):
    """Ask a job's home for its copies, as a new head."""


# About objects, but for their values. A process asks its home, which may ask other raylets.


class ObjectPlace(Record):
    """An object's size, which is None until it has a value, and for a blob where it lies."""

    size_bytes: int | None
    node_ids: list[str] = field(default_factory=list)
    on_disk: bool = False


class ObjectPlaces(Answer):
    """The place of each object that could be described."""

    places: dict[ObjectId, ObjectPlace]


class DescribeObjects(Question[ObjectPlaces]):
    """Ask for objects' sizes and places. Without `ask_owners`, a node says only what it knows."""

    ids: list[ObjectId]
    ask_owners: bool


class FreeObjects(Question[Ack]):
    """Free objects' values, though references to them remain."""

    ids: list[ObjectId]


class AwaitFreed(Question[Ack]):
    """Wait until an object is freed."""

    id: ObjectId


class Rerun(Record):
    """Some alike tasks that run again to make lost results."""

    name: str
    labels: dict[str, str]
    # False while they wait for inputs or for a place to run.
    is_pushed: bool
    count: int


class Reruns(Answer):
    """The unfinished reruns of one job at one home."""

    reruns: list[Rerun]


class ListReruns(Question[Reruns]):
    """Ask which of the job's tasks are running again."""


class SpillTotals(Answer):
    """The size of all the blobs that have been written to disk, and the time that it took."""

    size_bytes: int
    duration_s: float


class MeasureSpill(Question[SpillTotals]):
    """Ask a node for its own totals, added to those of these nodes."""

    nodes: list[NodeRef]


# Between raylets: why work waits.


class WaitLocation(Answer):
    """Where a task or actor waits, as far as raylets can tell. The GCS adds the reason."""

    # A serialised reports_pb2.TaskWait.
    task_wait: bytes


class LocateObject(Question[WaitLocation]):
    """Ask an object's owner where the work that produces it waits."""

    id: ObjectId


class LocateActor(Question[WaitLocation]):
    """Ask an actor's owner where the actor waits."""

    actor: ObjectId


# The key in `Progress.reasons` that stands for every concurrency group. No real one has this name.
ANY_GROUP = " "


class Progress(Record):
    """Which of the tasks that were pushed under one grant have not begun, and why."""

    # By concurrency group, for each group that has tasks which wait.
    reasons: dict[str, Reason] = field(default_factory=dict)
    # The tasks of those groups that have begun.
    begun: set[ObjectId] = field(default_factory=set)
    # The lease's id, if its process is blocked on other work.
    blocked_lease: int = 0
    # The worker's process id, and under a task lease how long its oldest task has run.
    pid: int = 0
    running_s: float = 0.0


class GrantProgress(Answer):
    """The progress under each grant that was asked about, in the same order."""

    progress: tuple[Progress, ...]


class GetProgress(Question[GrantProgress]):
    """Ask a host which tasks have begun under some grants."""

    # Each is a demand's id with a grant, as in Push.
    grants: list[tuple[str, int]]


class Withdrawal(Answer):
    """Why a demand was withdrawn as impossible, or None if none of those asked about was."""

    reason: Reason | None


class FindWithdrawal(Question[Withdrawal]):
    """Ask a job's home whether it withdrew one of these demands under `fail_impossible`."""

    demands: tuple[str, ...]


class Trace(Record):
    """The demands and leases that have to make progress before some objects are ready."""

    demands: set[str] = field(default_factory=set)
    leases: set[int] = field(default_factory=set)
    # The objects that they need in turn, and that only other owners can trace.
    elsewhere: set[ObjectId] = field(default_factory=set)


class ObjectTraces(Answer):
    """One trace for each list of objects that was asked about, in the same order."""

    traces: tuple[Trace, ...]


class TraceObjects(Question[ObjectTraces]):
    """Ask an owner what has to run before the objects in each list are ready."""

    lists: list[list[ObjectId]]


# Between raylets: blobs, and what a leaving node hands over.


class BlobCopies(Answer):
    """The nodes that store a blob."""

    nodes: tuple[NodeRef, ...]
    # If a node's death took the last copy: that death, in words.
    loss: str = ""


class FindCopies(Question[BlobCopies | Refusal]):
    """Ask a blob's owner for its copies. A node that may have moved the blob away refuses."""

    blob: ObjectId


class BlobSize(Answer):
    """A blob's size, or 0 if the node that was asked has no copy."""

    size_bytes: int


class MeasureBlob(Question[BlobSize]):
    """Ask a node that stores a blob for its size."""

    blob: ObjectId


class TakePrimaryCopy(Question[Ack | Refusal]):
    """Ask a node to copy a blob from `source`, which is leaving, and to keep the primary copy."""

    blob: ObjectId
    source: NodeRef


class OwnerFound(Answer):
    """Which of some objects or blobs a node has taken over, and who it thinks owns the others."""

    owned: list[ObjectId]
    leads: list[NodeRef]


class FindOwner(Question[OwnerFound]):
    """Ask a node about objects or blobs that their creator does not own any more."""

    ids: list[ObjectId]


class NodeRole(Answer):
    """What a leaving node chooses among its borrowers by."""

    has_drivers: bool
    is_head: bool


class DescribeRole(Question[NodeRole]):
    """Ask a borrower how well it would do as an owner."""


class ConfirmMoves(Question[Ack]):
    """Ask a node to answer once it has acted on the sender's moves, so that the sender may go."""

    # The moved objects of which that node must keep a copy, in case their receiver crashes.
    to_copy: list[ObjectId]


class TakeOwnership(Question[Ack | Refusal]):
    """Ask a node to own some objects and actors from now on, in place of `node`, which leaves."""

    node: NodeRef
    values: dict[ObjectId, Value]
    # The nodes that store each of the values' blobs.
    copies: dict[ObjectId, list[NodeRef]]
    actors: list[TransferredActor]

    def refs(self) -> list[ObjectId]:
        """Return the objects that the values and actors refer to."""
        added: list[Value | TransferredActor] = [*self.values.values(), *self.actors]
        return [ref for each in added for ref in each.refs]


# The decoder needs the union of the concrete classes, so all of them are defined above this line.
_ANY_QUESTION: Any = reduce(or_, Question.__subclasses__())
_ANY_ANSWER: Any = reduce(or_, Answer.__subclasses__())


class AskQuestion(Message):
    """Carries a question. Numbers start at 1, so the reply to number 0 is dropped."""

    number: int
    question: _ANY_QUESTION


class Reply(Message):
    """Carries the answer to the question with the same number."""

    number: int
    answer: _ANY_ANSWER
