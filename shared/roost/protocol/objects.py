"""Messages about room for large values, and about a node that hands its objects over."""

from roost.protocol.messages import CreateActor
from roost.protocol.records import JobInfo, Message, NodeRef, ObjectId, Record

# Between a driver or worker and its home.


class AbandonBlob(Message):
    """The blob will be named in no message."""

    blob: ObjectId


# Between a node that is leaving and others.


class TransferredActor(Record):
    request: CreateActor
    job: JobInfo
    # Its constructor and inputs, unless it will never need them again.
    refs: tuple[ObjectId, ...]


class NodeDied(Message):
    """Goes ahead of anything that only makes sense to a receiver who knows of this death."""

    node: NodeRef
    cause: str
    receiver: NodeRef
