"""Questions: from a driver or worker to its home, or from one raylet to another."""

from msgspec import field

from roost.protocol.objects import Reserve, TakeCopy, TransferUpdate
from roost.protocol.records import Message, NodeRef, ObjectId, Reason, Record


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
    """A process gets a `reason`. Another raylet gets a serialised TaskWait, as for WhyActor."""

    id: ObjectId


class WhyActor(Message):
    actor: ObjectId


class WhyGroup(Message):
    id: str


class WhyPushed(Message):
    """To a host: which tasks have begun under these grants? It gives `progress` for each."""

    # Each is a demand's id with a grant, as in Push.
    grants: list[tuple[str, int]]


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
    | TransferUpdate
    | AwaitRoom
    | TraceObjects
)


class Trace(Record):
    """As in the message Awaited, with the objects that only other owners can trace."""

    demands: set[str] = field(default_factory=set)
    leases: set[int] = field(default_factory=set)
    elsewhere: set[ObjectId] = field(default_factory=set)


# In `Progress.reasons`, it stands for every group. A real group has another name.
ANY_GROUP = " "


class Progress(Record):
    """Which of the tasks that were pushed under one grant have not begun, and why."""

    # By concurrency group, for each group that has tasks which wait.
    reasons: dict[str, Reason] = field(default_factory=dict)
    # The tasks of those groups that have begun.
    begun: set[ObjectId] = field(default_factory=set)
    # The lease's id, if its process is blocked on other work.
    blocked_lease: int = 0


class Answer(Record):
    data: bytes = b""
    reason: Reason | None = None
    nodes: tuple[NodeRef, ...] = ()
    # Why the question was refused, if it was.
    refusal: str = ""
    count: int = 0
    traces: tuple[Trace, ...] = ()
    progress: tuple[Progress, ...] = ()
    # Set if the raylet that was asked raised an exception in place of an answer.
    fault: str = ""


class Ask(Message):
    number: int
    question: Question


class Reply(Message):
    number: int
    answer: Answer
