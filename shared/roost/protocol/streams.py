"""How the items of a streaming generator are named, and the messages that carry them.

The worker, the owner and the reader each work out an item's id from its task and its index.
"""

from roost.protocol.records import Message, ObjectId, Value, Yields

# A generator runs at most this far ahead of what its owner has received.
WINDOW_ITEMS = 256
# The value of the object after a stream's last item.
END_OF_STREAM = Value()


def stream_id(task: ObjectId) -> ObjectId:
    """Return the id of a valueless object that the reader refers to while it may still read."""
    return f"{task}{0:012x}"


def item_id(task: ObjectId, index: int) -> ObjectId:
    return f"{task}{index + 1:012x}"


def task_of(item: ObjectId) -> ObjectId:
    """Return the id of the task that yields an item."""
    return item[:-12]


def index_of(item: ObjectId) -> int:
    """Return an item's position among those that its task yields."""
    return int(item[-12:], 16) - 1


def first_allowance(yields: Yields) -> int:
    """Return how many items a generator may yield before it sends AwaitStreamCapacity."""
    return min(yields.max_unread or WINDOW_ITEMS, WINDOW_ITEMS)


class Yielded(Message):
    """Carries an item from a worker, through its host, to the owner. A retry starts again at 0."""

    task: ObjectId
    index: int
    value: Value


class ItemsRead(Message):
    """Tells the reader's home how many items it has read in all, so that they can be freed."""

    task: ObjectId
    count: int
