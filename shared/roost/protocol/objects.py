"""Messages about room for large values, and about a node that hands its objects over."""

from msgspec import field

from roost.protocol.messages import CreateActor
from roost.protocol.records import JobInfo, Message, NodeRef, ObjectId, Record, Value

# Between a driver or worker and its home.


class Reserve(Message):
    """A question, before a blob is written. The answer's `data` is empty if it must go to disk."""

    blob: ObjectId
    size_bytes: int


class Unreserve(Message):
    """The blob will be named in no message."""

    blob: ObjectId


# Between a node that is leaving and others.


class TakeCopy(Message):
    """A question: store this blob of `source`, and answer for it from now on."""

    blob: ObjectId
    source: NodeRef


class TransferredActor(Record):
    request: CreateActor
    job: JobInfo
    # Its constructor and inputs, unless it will never need them again.
    refs: tuple[ObjectId, ...]


class TransferUpdate(Message):
    """A question to the heir: change what it takes over when `node` has gone."""

    node: NodeRef
    # Forget all that came before.
    anew: bool
    freed: list[ObjectId] = field(default_factory=list)
    ended: list[ObjectId] = field(default_factory=list)
    values: dict[ObjectId, Value] = field(default_factory=dict)
    actors: list[TransferredActor] = field(default_factory=list)

    def refs(self) -> list[ObjectId]:
        holders: list[Value | TransferredActor] = [*self.values.values(), *self.actors]
        return [ref for holder in holders for ref in holder.refs]


class Departed(Message):
    """Goes ahead of anything that only makes sense to a receiver who knows of this death."""

    node: NodeRef
    cause: str
    heir: NodeRef
