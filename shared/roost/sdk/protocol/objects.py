"""Messages about room for large values, and about a node that hands its objects over."""

from roost.sdk.protocol.records import Job, Message, NodeRef, ObjectId, Record, Value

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


class WilledActor(Record):
    actor: ObjectId
    # A serialised ActorSpec.
    spec: bytes
    job: Job
    # Its constructor and then its inputs, unless it will never need them again.
    held: tuple[ObjectId, ...]


class Bequeath(Message):
    """A question to the heir: add these to what it takes over when `node` has gone."""

    node: NodeRef
    values: dict[ObjectId, Value]
    actors: list[WilledActor]


class Revoke(Message):
    """To the heir: these objects have been freed, and these actors have ended."""

    ids: list[ObjectId]
    actors: list[ObjectId]


class RevokeAll(Message):
    """To the heir: the sender is staying after all."""


class Departed(Message):
    """Goes ahead of anything that only makes sense to a receiver who knows of this death."""

    node: NodeRef
    cause: str
    heir: NodeRef
