"""A generator's stream: how its items are named, and how they get to their owner."""

from roost.protocol.records import Message, ObjectId, Value, Yields

# A generator runs at most this far ahead of what its owner has received.
WINDOW_ITEMS = 256
# The value of the object after a stream's last item.
END_OF_STREAM = Value()


def stream_id(task: ObjectId) -> ObjectId:
    """Names an object with no value, which the reader holds for as long as it may read."""
    return f"{task}{0:012x}"


def item_id(task: ObjectId, index: int) -> ObjectId:
    return f"{task}{index + 1:012x}"


def task_of(item: ObjectId) -> ObjectId:
    return item[:-12]


def first_allowance(yields: Yields) -> int:
    """How many items a generator may yield before it has to ask for room."""
    return min(yields.max_unread or WINDOW_ITEMS, WINDOW_ITEMS)


class Yielded(Message):
    """From a worker to its host, and on to the owner. A retry starts again from index 0."""

    task: ObjectId
    index: int
    value: Value


class ItemsRead(Message):
    """From the reader to its home, which lets go of that many items."""

    task: ObjectId
    count: int
