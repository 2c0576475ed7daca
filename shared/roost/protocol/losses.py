"""The messages about large values that have lost their last copy, and about making them again."""

from roost.protocol.records import Message, ObjectId


class ValuesLost(Message):
    """Takes back the values of some objects: from an owner to a borrower, and on to a process.

    A Ready follows for each, with the value that was made again or with a failure.
    """

    ids: list[ObjectId]


class CopyLost(Message):
    """Tells a blob's owner that the sending node's copy has been removed or damaged."""

    blob: ObjectId
    # True in answer to a CheckCopy. The copy may then also have been dropped for want of an owner.
    was_checked: bool = False


class CheckCopy(Message):
    """Has a node that is thought to store a blob send CopyLost back if it does not."""

    blob: ObjectId


class WorkEnded(Message):
    """Says that a leaving node begins no more tasks, and has reported on all that it began."""


class BlobUnreadable(Message):
    """Tells a process's home that it could not read a blob's file there."""

    blob: ObjectId


class InputLost(Message):
    """Gives a task back to its host unstarted, as one of its inputs has to be made again."""

    task: ObjectId
