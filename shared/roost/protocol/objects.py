"""The messages that count references to objects, and keep track of the copies of blobs.

The questions on these subjects, which get a Reply, are in `questions`.
"""

from roost.protocol.messages import CreateActor
from roost.protocol.records import JobInfo, Message, NodeRef, ObjectId, Record

# Between a driver or worker and its home.


class AbandonBlob(Message):
    """Gives back the space from an AllocateBlob, as no message will name that blob."""

    blob: ObjectId


# Between an object's owner and other raylets.


class Borrow(Message):
    """Tells an owner that the sending node has references to its object."""

    id: ObjectId


class Unborrow(Message):
    """Tells an owner that the sending node has no reference to its object left."""

    id: ObjectId


class RequestValue(Message):
    """Asks an owner to send Ready once its object has a value."""

    id: ObjectId


class FreeValue(Message):
    """Asks an owner to free its object's value, though references to the object remain."""

    id: ObjectId


class Pinned(Message):
    """Follows a message that carries references. The sender keeps them until it gets Unpin."""

    number: int
    refs: tuple[ObjectId, ...]


class Unpin(Message):
    """Answers Pinned, once the owners know of the references that the receiver has added."""

    number: int


class BlobCopied(Message):
    """Tells a blob's owner that the sending node stores a copy."""

    blob: ObjectId


class MakePrimaryCopy(Message):
    """Tells a node that its copy is the primary one, which it must hand on if it leaves."""

    blob: ObjectId


class DropCopy(Message):
    """Tells a node to delete its copy of a blob."""

    blob: ObjectId


# Between a node that is leaving and others.


class TransferredActor(Record):
    """An actor in an ownership transfer: what the receiver needs to become its owner."""

    request: CreateActor
    job: JobInfo
    # The actor's constructor and inputs, unless it will never need them again.
    refs: tuple[ObjectId, ...]


class Moved(Message):
    """Tells a node that the sender does not own some of the objects or blobs that it has."""

    ids: list[ObjectId]
    # The node that the sender takes for their owner. Empty if it knows of none.
    owner: NodeRef


class NodeDied(Message):
    """Passes on a node's death, ahead of messages that make sense only to one who knows of it."""

    node: NodeRef
    cause: str
