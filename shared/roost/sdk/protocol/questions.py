"""Questions: from a driver or worker to its home, or from one raylet to another."""

from msgspec import field

from roost.sdk.protocol.objects import Bequeath, Reserve, TakeCopy
from roost.sdk.protocol.records import Message, NodeRef, ObjectId, Reason, Record


class Ping(Message):
    """Its reply shows that every earlier message was handled."""


class CallGcs(Message):
    """Takes a serialised Call, and replies with its Answer as `data`."""

    call: bytes


class KillActor(Message):
    actor: ObjectId
    restart: bool


class ForceCancel(Message):
    """Cancel, with force. It is a question, as the owner refuses it for a method's call."""

    id: ObjectId
    recursive: bool


class WhyObject(Message):
    id: ObjectId


class WhyActor(Message):
    actor: ObjectId


class WhyGroup(Message):
    id: str


class WhyPushed(Message):
    """To a host: has this task begun?"""

    demand: str
    grant: int
    task: ObjectId


class FindWithdrawal(Message):
    """To a job's home: did it withdraw one of these demands as impossible, and why?"""

    demands: tuple[str, ...]


class FindCopies(Message):
    blob: ObjectId


class MeasureBlob(Message):
    """`count` is its size in bytes, or 0 if that node has no copy."""

    blob: ObjectId


class AwaitRoom(Message):
    """To a stream's owner. Once this item may be yielded, `count` says how many may be in all."""

    task: ObjectId
    index: int
    # For its host, to say what the worker waits for. If it blocks, nothing else runs there.
    task_name: str = ""
    blocks_worker: bool = False


class TraceObjects(Message):
    """To their owner: what has to run before these are ready? It gives one trace for each list."""

    lists: list[list[ObjectId]]


class FindStall(Message):
    """To a host. If this runner is stalled: the trace of that, with its task's name as `data`."""

    runner: str


Question = (
    Ping
    | CallGcs
    | KillActor
    | ForceCancel
    | WhyObject
    | WhyActor
    | WhyGroup
    | WhyPushed
    | FindWithdrawal
    | FindCopies
    | MeasureBlob
    | Reserve
    | TakeCopy
    | Bequeath
    | AwaitRoom
    | TraceObjects
    | FindStall
)


class Trace(Record):
    """As in the message Awaited, with the objects that only other owners can trace."""

    demands: set[str] = field(default_factory=set)
    leases: set[int] = field(default_factory=set)
    # Where the tasks among them have been pushed, by runner: an actor's id, or a lease's.
    runners: dict[str, NodeRef] = field(default_factory=dict)
    elsewhere: set[ObjectId] = field(default_factory=set)


class Answer(Record):
    data: bytes = b""
    reason: Reason | None = None
    nodes: tuple[NodeRef, ...] = ()
    # Why the question was refused, if it was.
    refusal: str = ""
    count: int = 0
    traces: tuple[Trace, ...] = ()


class Ask(Message):
    number: int
    question: Question


class Reply(Message):
    number: int
    answer: Answer
